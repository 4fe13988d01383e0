"""Engines and servers with a disk cache."""

import json
import time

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
