"""The storage behind the KV cache and the operations on it.

Each operation exists as a Metal shader and as a twin in plain MLX operations, which is both the
shader's reference and its fallback. `interface.py` describes what the two have in common.
"""
