"""Loading mlx-lm's models, and fitting them to the packed step. Every model's name is here."""
