"""The front of `metal-plugin serve`, which puts many `vllm serve` children behind one port.

It must start at once and stay small, so this package imports neither vLLM, torch nor MLX.
"""
