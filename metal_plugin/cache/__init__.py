"""Describes what each layer caches, reports that to vLLM, and allocates the pool that holds it."""
