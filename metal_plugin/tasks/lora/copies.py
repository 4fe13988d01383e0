"""The engine's own copies of the adapters that it has checked.

A step cannot fail one request, so it reads only these, and never the user's files. The front
end learns from them what has been loaded.
"""

import hashlib
from pathlib import Path
from uuid import UUID

import mlx.core as mx
from vllm import envs
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from metal_plugin.options import LORA_COPIES
from metal_plugin.tasks.lora.rows import Adapter, Factors


def copies_folder(config: VllmConfig) -> Path:
    return Path(envs.VLLM_CACHE_ROOT, "metal_lora", UUID(config.additional_config[LORA_COPIES]).hex)


def copy_path(folder: Path, request: LoRARequest) -> Path:
    """Not by the id alone: a request keeps its adapter when the name is given another path."""
    digest = hashlib.sha256(repr((request.lora_name, request.lora_path)).encode()).hexdigest()
    return folder / f"{request.lora_int_id}-{digest[:32]}.safetensors"


def write_copy(file: Path, adapter: Adapter) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    arrays = {
        f"{path}.{name}": array
        for path, factors in adapter.factors.items()
        for name, array in factors._asdict().items()
    }
    unfinished = file.with_stem("unfinished")
    mx.save_safetensors(str(unfinished), arrays)
    unfinished.replace(file)


def read_copy(file: Path) -> Adapter:
    """Lazily, so the step does not wait for it."""
    arrays = mx.load(str(file))
    paths = {name.rpartition(".")[0] for name in arrays}
    return Adapter({path: Factors(arrays[f"{path}.a"], arrays[f"{path}.b"]) for path in paths})
