"""The engine's own copies of the adapters that it has checked.

An error in a step ends the engine, and not just one request. So a step reads only these copies,
and never the user's files. The front end also looks for a copy to learn that an adapter was added.
"""

import hashlib
from pathlib import Path
from uuid import UUID

import mlx.core as mx
from vllm import envs
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from metal_plugin.arrays import load_safetensors
from metal_plugin.features.lora.weights import Adapter, LoRAWeights
from metal_plugin.options import LORA_COPIES


def copies_folder(vllm_config: VllmConfig) -> Path:
    name = UUID(vllm_config.additional_config[LORA_COPIES]).hex
    return Path(envs.VLLM_CACHE_ROOT, "metal_lora", name)


def copy_path(folder: Path, request: LoRARequest) -> Path:
    """Return the file for a request's adapter.

    The name covers the adapter's path as well as its id, so that a waiting request keeps its
    adapter when the id is loaded again from another path.
    """
    digest = hashlib.sha256(repr((request.lora_name, request.lora_path)).encode()).hexdigest()
    return folder / f"{request.lora_int_id}-{digest[:32]}.safetensors"


def write_copy(file: Path, adapter: Adapter) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    arrays = {
        f"{path}.{name}": array
        for path, weights in adapter.layers.items()
        for name, array in weights._asdict().items()
    }
    unfinished = file.with_stem("unfinished")
    mx.save_safetensors(str(unfinished), arrays)
    unfinished.replace(file)


def read_copy(file: Path) -> Adapter:
    """Return the adapter with lazy weights, so that the host does not wait for the disk."""
    arrays = load_safetensors(file)
    paths = {name.rpartition(".")[0] for name in arrays}
    layers = {p: LoRAWeights(arrays[f"{p}.lora_a"], arrays[f"{p}.lora_b"]) for p in paths}
    return Adapter(layers)
