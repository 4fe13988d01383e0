"""`metal-plugin doctor`. It imports MLX and vLLM late, so that it can report them broken."""

import json
import os
import platform
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import cast

from metal_plugin.backend import VARIABLE, Backend, is_active, selected_backend
from metal_plugin.cli.report import DeviceFacts, Report, as_text
from metal_plugin.platform.install import check_install

_PACKAGES = ("metal-plugin", "vllm", "mlx", "mlx-lm", "torch", "transformers")


def run(model: str | None, mac: int | None, as_json: bool, tuning: str | None = None) -> int:
    """Print the report, and return the exit code.

    `mac` is another Mac's memory in gigabytes. `tuning` is "redo" or "skip", for the tuner.
    """
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    report: Report = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "versions": {name: _version(name) for name in _PACKAGES},
        "notes": [],
        "checks": {},
    }
    if not is_active():
        os.environ[VARIABLE] = "portable"
        report["notes"].append(f"The plugin is off. To serve, set {VARIABLE}=portable, as here.")

    def check(name: str, run_check: Callable[[], str]) -> bool:
        try:
            with redirect_stdout(sys.stderr):
                report["checks"][name] = {"ok": True, "detail": run_check()}
        except Exception as error:  # The doctor's job is to report whatever is wrong.
            # pydantic wraps the errors of vLLM's config hooks.
            detail = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
            report["checks"][name] = {"ok": False, "detail": detail.removeprefix("Value error, ")}
        return report["checks"][name]["ok"]

    if check("install", _install):
        check("shaders", _shaders)
        if model:
            check("plan", lambda: _plan(model, mac, report, tuning))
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

    register_config_parser()  # This fails if vLLM chose another platform.
    return f"the {selected_backend()} backend, on {read_device().name}"


def _shaders() -> str:
    from metal_plugin.kernels.selfcheck.every_shader import check_every_shader

    backend = selected_backend()
    if backend == "portable":
        return "not used by this backend"
    check_every_shader(backend)
    return "they match their plain-MLX twins"


def _plan(model: str, mac: int | None, report: Report, tuning_action: str | None = None) -> str:
    """Make the plan that the server would, from sketches in place of the loaded weights."""
    from vllm import EngineArgs

    from metal_plugin.cache.defaults import fit_block_size
    from metal_plugin.cache.specs import LAYOUT
    from metal_plugin.cli.tuning import report_tuning
    from metal_plugin.features import enabled_features, model_loader
    from metal_plugin.kernels.tuning import UNTUNED
    from metal_plugin.memory.claims import MemoryClaim
    from metal_plugin.memory.device import read_device, typical_mac
    from metal_plugin.memory.plan import AGENT_CONTEXT
    from metal_plugin.options import PLAN_ONLY
    from metal_plugin.platform.auto_draft import choose_drafts
    from metal_plugin.worker.draft_room import has_draft_room
    from metal_plugin.worker.planning import (
        apply_plan,
        plan_warnings,
        plan_without_cache,
        sketch_profile,
    )

    device = typical_mac(mac) if mac else MemoryClaim().beside_others(read_device())
    report["device"] = cast(DeviceFacts, asdict(device))
    vllm_config = EngineArgs(model, additional_config={PLAN_ONLY: True}).create_engine_config()
    backend = Backend.METAL if mac else selected_backend()
    choice = choose_drafts(vllm_config, device, backend)
    report["notes"] += filter(None, [choice.warning])
    features = enabled_features(vllm_config)
    loader = model_loader(features, vllm_config)
    profile = sketch_profile(features, loader)
    if profile.layers:
        vllm_config.cache_config.kv_cache_layout = LAYOUT
        fit_block_size(profile.layers, vllm_config)
        tuning = UNTUNED if mac else report_tuning(loader, tuning_action, report)
        plan, _ = apply_plan(profile, backend, device, vllm_config, tuning=tuning)
    else:
        plan = plan_without_cache(profile, device, vllm_config)
    if tuning_action and "tuning" not in report:
        report["notes"].append(
            "--tuning has no effect, since this model and backend have no choices."
        )
    report["plan"] = asdict(plan)
    report["drafting"] = {"method": choice.method, "model": choice.model, "detail": choice.detail}
    if choice.method and not has_draft_room(vllm_config):
        why = "the context needs their memory"
        why = why if profile.draft_rows else "the model's recurrent state cannot be rewound"
        report["drafting"] = {"method": None, "model": None, "detail": f"off, since {why}"}
    report["notes"] += plan_warnings(plan, device)
    model_config = vllm_config.model_config
    can_chat = model_config.runner_type == "generate" and not model_config.is_encoder_decoder
    if can_chat and plan.context < AGENT_CONTEXT:
        fix = "a smaller model, or pass --kv-cache-dtype int8_affine"
        if plan.context == model_config.max_model_len:
            fix = "a model with a longer one"
        report["notes"].append(
            f"A context of {plan.context:,} tokens is too short for a coding agent, whose first "
            f"prompt alone has 14,000. It needs {AGENT_CONTEXT:,}. For that, choose {fix}."
        )
    return f"{model} fits {device.name}"
