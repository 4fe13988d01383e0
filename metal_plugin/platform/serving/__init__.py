"""Defaults for `vllm serve` that let a coding agent connect with no flags."""

from metal_plugin.platform.serving.arguments import configure_parser

__all__ = ["configure_parser"]
