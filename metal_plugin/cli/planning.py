"""Makes the plan that a server would, from sketches in place of the loaded weights."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import NoReturn, cast

from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.common.cli_args import FrontendArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache.defaults import fit_block_size
from metal_plugin.cache.specs import LAYOUT
from metal_plugin.cli.report import DeviceFacts, Report
from metal_plugin.cli.tuning import report_tuning
from metal_plugin.features import enabled_features, model_loader
from metal_plugin.kernels.tuning import UNTUNED
from metal_plugin.memory.claims import MemoryClaim
from metal_plugin.memory.device import Device, read_device
from metal_plugin.memory.plan import AGENT_CONTEXT
from metal_plugin.options import AUTO_DRAFT, PLAN_ONLY
from metal_plugin.platform.auto_draft import Choice, choose_drafts
from metal_plugin.worker.draft_room import has_draft_room
from metal_plugin.worker.planning import (
    apply_plan,
    plan_warnings,
    plan_without_cache,
    sketch_profile,
)


def report_plan(
    arguments: EngineArgs,
    device: Device,
    report: Report,
    tuning_action: str | None = None,
    is_other_mac: bool = False,
) -> None:
    """Add the device, the plan, the choice of drafts and any warnings to a report."""
    report["device"] = cast(DeviceFacts, asdict(device))
    arguments.additional_config = arguments.additional_config | {PLAN_ONLY: True}
    vllm_config = arguments.create_engine_config()
    backend = Backend.METAL if is_other_mac else selected_backend()
    if vllm_config.speculative_config or not vllm_config.additional_config.get(AUTO_DRAFT, True):
        choice = Choice(None, None, "as the flags say")
    else:
        choice = choose_drafts(vllm_config, device, backend)
    report["notes"] += filter(None, [choice.warning])
    features = enabled_features(vllm_config)
    loader = model_loader(features, vllm_config)
    profile = sketch_profile(features, loader)
    if profile.layers:
        vllm_config.cache_config.kv_cache_layout = LAYOUT
        fit_block_size(profile.layers, vllm_config)
        tuning = UNTUNED if is_other_mac else report_tuning(loader, tuning_action, report)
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


def context_alone(folder: Path, flags: Sequence[str]) -> int:
    """Return the context that a model would get with these flags, if no other engine ran."""
    parsed = _serve_parser().parse_args([f"--model={folder}", *flags])
    parsed.kv_offloading_size = parsed.kv_offloading_size or None  # To the front, 0 means off.
    device = MemoryClaim().beside_others(read_device())
    free = min(device.free + device.claimed, device.ram or device.working_set)
    report = Report(system="", versions={}, notes=[], checks={})
    report_plan(
        AsyncEngineArgs.from_cli_args(parsed), replace(device, free=free, claimed=0), report
    )
    return report["plan"]["context"]


class _RaisingParser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"vLLM refuses its flags ({message}). Correct them in the config file.")


@cache
def _serve_parser() -> FlexibleArgumentParser:
    """Return a parser of the flags of `vllm serve`, which does not prepare a server.

    Our hook on the engine's flags leaves alone a parser that has no HTTP flags yet.
    """
    return FrontendArgs.add_cli_args(AsyncEngineArgs.add_cli_args(_RaisingParser()))
