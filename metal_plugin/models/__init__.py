"""Loading mlx-lm's models, and fitting them to the packed step."""
