"""The stand-ins: objects that a model gets in place of mlx-lm's caches, and that use the pool."""
