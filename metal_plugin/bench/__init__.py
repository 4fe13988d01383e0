"""The benchmark, which times the plugin against mlx-lm and other servers.

Its entry point is `rounds.run_bench`.
"""
