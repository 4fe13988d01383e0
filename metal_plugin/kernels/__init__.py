"""Storage for pages and the operations on it: Metal shaders, and their plain-MLX twins."""
