"""Engines and servers with a disk cache."""

import json
import os
import time

import mlx.core as mx
from mlx.utils import tree_flatten
from vllm.config import KVTransferConfig

from tests.support.engine import engine

# A state of 19 KiB against 256 bytes a token makes blocks of 80 tokens, with hits every 16.
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2}
OPTIONS = {"block_size": 16, "max_model_len": 1024, "enable_sleep_mode": True}


def options(folder, gib=1):
    config = KVTransferConfig(kv_connector_extra_config={"root_dir": str(folder)})
    return {"kv_offloading_size": gib, "kv_transfer_config": config}


def flags(folder, gib=1):
    config = json.dumps({"kv_connector_extra_config": {"root_dir": str(folder)}})
    return ["--kv-offloading-size", str(gib), "--kv-transfer-config", config]


def caching(model, folder, backend="portable", gib=1, **more):
    return engine(model, backend, **OPTIONS | options(folder, gib) | more)


def entries(folder):
    return sorted(folder.rglob("*.kv"))


def totals(running):
    """The figures that /metrics would show."""
    return running.runner.kv_transfer._totals()


def drain(core):
    """Take the empty steps that a server's engine would take, until all is written."""
    while core.scheduler.has_requests() or core.batch_queue:
        core.step_fn()
        time.sleep(0.001)


def release(running):
    """Free the pool and get a new one, as idle release does."""
    running.llm.sleep(reset_connector=False)
    running.llm.wake_up()


def crash(running):
    """Lose the pool with no last writes, as after a kill."""
    drain(running.core)
    running.runner.kv_transfer.cache.saver.forget_all()
    release(running)


def flip_a_bit_in_place(file):
    """Change one weight's last bit, and keep the file's size, inode and time of change."""
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(status.st_size - 4 * 3001)
        (byte,) = stream.read(1)
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace_weights_in_place(folder, model):
    file = folder / "model.safetensors"
    status = file.stat()
    mx.save_safetensors(str(file), dict(tree_flatten(model.parameters())), {"format": "mlx"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def _cut(files, rng):
    file = rng.choice(files)
    os.truncate(file, rng.integers(file.stat().st_size))


def _corrupt(files, rng):
    file = rng.choice(files)
    data = bytearray(file.read_bytes() or b"\0")
    data[rng.integers(len(data))] ^= 0x40
    file.write_bytes(data)


def _swap(files, rng):
    one, other = rng.choice(files, 2, replace=False)
    data = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(data)


def _delete(files, rng):
    rng.choice(files).unlink()


DAMAGES = (_cut, _corrupt, _swap, _delete)
