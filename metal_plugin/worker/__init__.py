"""The worker that vLLM's executor drives, and the model runner that takes its steps."""
