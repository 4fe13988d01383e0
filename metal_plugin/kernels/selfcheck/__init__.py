"""The start-up check, which compares the shaders with their plain-MLX twins.

It uses the shapes of the model that is about to be served, so it also compiles the kernels before
the first request. Its inputs are built so that a fault is far larger than rounding.
"""
