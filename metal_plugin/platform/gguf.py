"""Refuses GGUF by name. It has no `config.json`, so vLLM would fail before asking our parser."""

import inspect
import re
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs


def refuse_gguf() -> None:
    """For `pre_register_and_update`: the one hook that is early enough is not told the model."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not EngineArgs.create_engine_config.__code__:
        frame = frame.f_back
    if frame and _is_gguf(model := str(frame.f_locals["self"].model)):
        from metal_plugin.models.formats.common import refuse

        refuse(f"GGUF checkpoints, such as {model}")


def _is_gguf(model: str) -> bool:
    if (path := Path(model)).is_dir():
        files = (*path.glob("*.gguf"), *path.glob("*/*.gguf"))
        return bool(files) and not any(path.glob("*.safetensors"))
    return bool(re.search(r"([.-]gguf|:[\w.-]+)$", model, re.IGNORECASE))
