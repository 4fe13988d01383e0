"""`metal-plugin doctor`. It imports MLX and vLLM late, so that it can report them broken."""

import json
import os
import platform
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from metal_plugin.backend import VARIABLE, Backend, is_active, selected_backend
from metal_plugin.cli.report import as_text
from metal_plugin.platform.checks import check_install

_PACKAGES = ("metal-plugin", "vllm", "mlx", "mlx-lm", "torch", "transformers")
_HIDDEN_COPIES = 64  # for each token of a step. The server measures this instead.


def run(model: str | None, mac: int | None, as_json: bool) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    report: dict[str, Any] = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "versions": {name: _version(name) for name in _PACKAGES},
        "notes": [],
        "checks": {},
    }
    if not is_active():
        os.environ[VARIABLE] = "portable"
        report["notes"].append(f"The plugin is off. To serve, set {VARIABLE}=portable, as here.")

    def check(name: str, step: Callable[[], str]) -> bool:
        try:
            with redirect_stdout(sys.stderr):
                report["checks"][name] = {"ok": True, "detail": step()}
        except Exception as error:  # Reporting whatever is wrong is the job.
            # pydantic wraps the errors of vLLM's config hooks.
            detail = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
            report["checks"][name] = {"ok": False, "detail": detail.removeprefix("Value error, ")}
        return report["checks"][name]["ok"]

    if check("install", _install):
        check("shaders", _shaders)
        if model:
            check("plan", lambda: _plan(model, mac, report))
    print(json.dumps(report, indent=2) if as_json else as_text(report))
    return 0 if all(result["ok"] for result in report["checks"].values()) else 1


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _install() -> str:
    check_install()
    from metal_plugin.memory.device import read_device
    from metal_plugin.platform.registry import register_config_parser

    register_config_parser()  # which fails if vLLM chose another platform
    return f"the {selected_backend()} backend, on {read_device().name}"


def _shaders() -> str:
    import mlx.core as mx

    from metal_plugin.kernels.interface import AttentionParams, PageFormat, StateFormat
    from metal_plugin.kernels.selfcheck import check_pages, check_states

    backend = selected_backend()
    if backend == "portable":
        return "not used by this backend"
    for size in (128, 256):
        check_pages(
            backend, PageFormat(2, size, size, mx.bfloat16), 64, [AttentionParams(8, size**-0.5)]
        )
    check_states(backend, StateFormat(((3, 64), (2, 32, 32)), (mx.bfloat16, mx.float32)))
    return "they match their plain-MLX twins"


def _plan(name: str, mac: int | None, report: dict[str, Any]) -> str:
    from vllm import EngineArgs

    import shim_torch
    from metal_plugin.cache.defaults import fit_block_size
    from metal_plugin.cache.specs import LAYOUT
    from metal_plugin.memory.device import read_device, typical_mac
    from metal_plugin.models.loading import weight_bytes
    from metal_plugin.models.sketch import sketch_module
    from metal_plugin.models.tracing import trace_model
    from metal_plugin.options import PLAN_ONLY
    from metal_plugin.platform.checks import checkpoint_config
    from metal_plugin.tasks.pooling.encoders import build_encoder, is_encoder
    from metal_plugin.tasks.speech.whisper import is_whisper, sketch_whisper
    from metal_plugin.tasks.vision.towers import sketch_tower
    from metal_plugin.worker.planning import MemoryProfile, apply_plan
    from metal_plugin.worker.pooling import plan_encoder
    from metal_plugin.worker.speech import with_audio
    from metal_plugin.worker.vision import tower_config, with_images

    device = typical_mac(mac) if mac else read_device()
    report["device"] = asdict(device)
    config = EngineArgs(name, additional_config={PLAN_ONLY: True}).create_engine_config()
    model = config.model_config
    saved, dtype = checkpoint_config(model), shim_torch.mlx_dtype(model.dtype)
    if is_encoder(saved):
        (module := build_encoder(saved)).set_dtype(dtype)
        report["plan"] = asdict(plan_encoder(weight_bytes(module), device, config))
        return f"{name} fits {device.name}"
    module = (sketch_whisper if is_whisper(model) else sketch_module)(saved, dtype)
    trace = trace_model(module)
    step_token = _HIDDEN_COPIES * model.get_hidden_size() * model.dtype.itemsize
    shape = MemoryProfile(trace.layers, weight_bytes(module), trace.num_logits, step_token)
    shape = with_audio(shape, model) if is_whisper(model) else shape
    if vision := tower_config(model):
        shape = with_images(shape, sketch_tower(vision, dtype), config)
    config.cache_config.kv_cache_layout = LAYOUT
    fit_block_size(trace.layers, config)
    plan, _ = apply_plan(shape, Backend.METAL if mac else selected_backend(), device, config)
    report["plan"] = asdict(plan)
    return f"{name} fits {device.name}"
