"""Converts Qwen's MoE experts from the layouts that transformers 5 saves.

mlx-lm expects the layouts of the published checkpoints, which differ from those.
"""

from functools import partial
from typing import Any

from metal_plugin.hooks import Conversion, Weights, hookimpl


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    if config.get("quantization") or config.get("quantization_config"):
        return None
    if config.get("model_type") == "qwen3_vl_moe":
        return Conversion({}, partial(_inputs_first, config["text_config"]["hidden_size"]))
    # Qwen3.5's experts are saved one by one. The loader stacks such experts after any conversion,
    # so a conversion that only copies the weights is enough.
    return Conversion({}, dict) if config.get("model_type") == "qwen3_5_moe" else None


def _inputs_first(hidden_size: int, weights: Weights) -> Weights:
    """Transpose the fused experts to [experts, inputs, outputs], unless they already are so."""
    fused = [name for name in weights if name.endswith((".gate_up_proj", ".down_proj"))]
    if any(weights[name].shape[-1] != hidden_size for name in fused if name.endswith(".down_proj")):
        return weights | {name: weights[name].swapaxes(-1, -2) for name in fused}
    return weights
