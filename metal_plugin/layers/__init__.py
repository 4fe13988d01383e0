"""The stand-ins that a model gets in place of mlx-lm's caches."""
