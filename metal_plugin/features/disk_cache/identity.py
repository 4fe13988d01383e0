"""Describes all that decides a page's bytes, but for its tokens, which vLLM's hashes cover."""

import functools
import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

import xxhash
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from metal_plugin import hooks
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.models import weight_files
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.options import TIER

_FORMAT = 1  # Raise this with any change to the layout of a page, or to the keys.
_LIBRARIES = ("metal-plugin", "vllm", "mlx", "mlx-lm", "mlx-vlm", "transformers", "pillow")
# The tokenizer, the defaults of sampling and the place of a GGUF file do not change what given
# tokens leave in the cache.
_UNRELATED = re.compile(r"\.|.*(token|vocab|chat_template|generation_config|gguf_source)")
# These rotary embeddings follow the longest context.
_FOLLOWS_LENGTH = re.compile(r"long_factor|longrope|dynamic")
_CHUNK_BYTES = 1 << 20

Facts = dict[str, object]


def settings(vllm_config: VllmConfig) -> Facts:
    """Describe the flags and the libraries. The plan must not have shortened the context yet."""
    model, images = vllm_config.model_config, vllm_config.model_config.multimodal_config
    follows_length = _FOLLOWS_LENGTH.search(str(model.hf_config.to_dict()))
    plugins = [
        point.dist.name for point in metadata.entry_points(group=hooks.PROJECT) if point.dist
    ]
    return {
        "format": _FORMAT,
        "libraries": {name: _version(name) for name in (*_LIBRARIES, *plugins)},
        "overrides": model.hf_overrides,
        "dtype": model.dtype,
        "tier": vllm_config.additional_config.get(TIER),
        "max_model_len": follows_length and model.max_model_len,
        "images": images and (images.mm_processor_kwargs, images.media_io_kwargs),
    }


def page_layout(pool: KVPool, layers: list[Layer], kv_cache_config: KVCacheConfig) -> Facts:
    """Describe what a block of each group holds. The size of the pool is left out."""
    return {
        "storage": type(pool.storage).__name__,
        "groups": pool.groups,
        "block_sizes": (pool.block_sizes, kv_cache_config.hash_block_size),
        "layers": [
            (layer.layout, layer.sliding_window, layer.attention_chunk_size, layer.latent)
            if isinstance(layer, AttentionLayer)
            else (layer.layout.shapes, layer.layout.dtypes)
            for layer in layers
        ],
    }


def encode(facts: Facts) -> bytes:
    return json.dumps(facts, sort_keys=True, default=str).encode()


def checkpoint_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """Return a digest of every byte of each of a checkpoint's weights, configs and code files."""
    files = checkpoint.files()
    others = (file for file in checkpoint.folder.iterdir() if file.suffix in (".json", ".py"))
    files += [file for file in others if file.is_file() and not _UNRELATED.match(file.name)]
    with ThreadPoolExecutor(4) as threads:
        return dict(zip((f.name for f in files), threads.map(_file_digest, files), strict=True))


def adapter_digest(file: Path) -> str | None:
    """Return a digest of the tensors in an adapter's file, or None if it cannot be read."""
    try:
        return _tensors_digest(file, _stamp(file.stat()))
    except (OSError, ValueError):
        return None


@functools.lru_cache(256)
def _tensors_digest(file: Path, stamp: str) -> str:
    """Digest the tensors by name, since their order in the file can change with each start."""
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        base = 8 + int.from_bytes(stream.read(8), "little")
        for name, tensor in sorted(weight_files.read_header(file).items()):
            start, stop = tensor["data_offsets"]
            stream.seek(base + start)
            digest.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode())
            _read_into(digest, stream, stop - start)
    return digest.hexdigest()


def _file_digest(file: Path) -> str:
    """Read the whole file, unless an earlier start has done so and nothing has written it since."""
    name = hashlib.sha256(bytes(file.resolve())).hexdigest()[:32]
    note = Path(envs.VLLM_CACHE_ROOT, "metal_digests", name)
    with file.open("rb") as stream:
        status = os.fstat(stream.fileno())
        heading = f"{_FORMAT} {_stamp(status)} "
        with suppress(OSError, ValueError):
            if known := re.fullmatch(heading + "([0-9a-f]{32})", note.read_text()):
                return known[1]
        digest = xxhash.xxh3_128()
        _read_into(digest, stream, status.st_size)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(heading + digest.hexdigest())
    return digest.hexdigest()


def _stamp(status: os.stat_result) -> str:
    """Return what any write changes. A program can put back a file's mtime, but not its ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_into(digest: xxhash.xxh3_128, stream: BinaryIO, size: int) -> None:
    for offset in range(0, size, _CHUNK_BYTES):
        digest.update(stream.read(min(_CHUNK_BYTES, size - offset)))


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
