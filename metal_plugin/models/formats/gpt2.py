"""transformers saves GPT-2 under a `transformer.` prefix, which mlx-lm does not expect."""

from typing import Any

from metal_plugin.hooks import Conversion, Weights, hookimpl


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    return Conversion({}, _unprefixed) if config.get("model_type") == "gpt2" else None


def _unprefixed(weights: Weights) -> Weights:
    return {name.removeprefix("transformer."): weight for name, weight in weights.items()}
