"""Imports from mlx-vlm, which is an optional extra."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from transformers import AutoProcessor

from metal_plugin.interception import function_replaced

INSTALL = "Run: pip install 'metal-plugin[vlm]'"


def has_vlm() -> bool:
    return find_spec("mlx_vlm") is not None


def import_vlm(name: str) -> ModuleType:
    """Import a module of mlx-vlm, and undo its replacement of transformers' processor loader.

    vLLM needs transformers' own processors.
    """
    original = vars(AutoProcessor)["from_pretrained"]
    with function_replaced(AutoProcessor, "from_pretrained", original):
        return import_module(f"mlx_vlm.{name}")
