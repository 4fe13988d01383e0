"""Removes the `transformer.` prefix from GPT-2's weights, since mlx-lm does not expect it."""

from typing import Any

from metal_plugin.hooks import Conversion, Weights, hookimpl


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    return Conversion({}, _remove_prefix) if config.get("model_type") == "gpt2" else None


def _remove_prefix(weights: Weights) -> Weights:
    return {name.removeprefix("transformer."): weight for name, weight in weights.items()}
