"""transformers 5 saves Qwen's experts otherwise than they were published."""

from functools import partial
from typing import Any

from metal_plugin.hooks import Conversion, Weights, hookimpl


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    if config.get("quantization") or config.get("quantization_config"):
        return None
    if config.get("model_type") == "qwen3_vl_moe":
        return Conversion({}, partial(_inputs_first, config["text_config"]["hidden_size"]))
    # One by one, and any conversion ends by stacking those.
    return Conversion({}, dict) if config.get("model_type") == "qwen3_5_moe" else None


def _inputs_first(hidden: int, weights: Weights) -> Weights:
    fused = {k: x for k, x in weights.items() if k.endswith((".gate_up_proj", ".down_proj"))}
    if any(x.shape[-1] != hidden for name, x in fused.items() if name.endswith(".down_proj")):
        return weights | {name: x.swapaxes(-1, -2) for name, x in fused.items()}
    return weights
