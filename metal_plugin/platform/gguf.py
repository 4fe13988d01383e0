"""Refuses GGUF by name. With no `config.json`, vLLM would fail before it asked our parser."""

import re
from pathlib import Path


def refuse_gguf(model: str) -> None:
    if _is_gguf(model):
        from metal_plugin.models.formats.common import refuse

        refuse(f"GGUF checkpoints, such as {model}")


def _is_gguf(model: str) -> bool:
    if (path := Path(model)).is_dir():
        files = (*path.glob("*.gguf"), *path.glob("*/*.gguf"))
        return bool(files) and not any(path.glob("*.safetensors"))
    return bool(re.search(r"([.-]gguf|:[\w.-]+)$", model, re.IGNORECASE))
