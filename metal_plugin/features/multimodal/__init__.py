"""Images in prompts: a vision tower encodes them, and its embeddings replace their tokens."""
