"""The worker that vLLM drives, and its step."""
