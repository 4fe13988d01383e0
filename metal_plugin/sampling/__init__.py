"""Turns logits into tokens, in MLX, for rows with different settings."""
