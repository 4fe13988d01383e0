"""Turns logits into tokens in MLX, for a batch in which each row has its own parameters."""
