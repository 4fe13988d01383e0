"""What each layer caches, how vLLM accounts for it, and the pool that holds it."""
