"""The hooks that vLLM's front end calls: configuration, defaults and refusals."""
