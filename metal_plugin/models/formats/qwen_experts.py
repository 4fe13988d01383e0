"""transformers saves Qwen3.5's experts one by one. Any conversion ends by stacking those."""

from typing import Any

from metal_plugin.hooks import Conversion, hookimpl


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    is_plain = not (config.get("quantization") or config.get("quantization_config"))
    return Conversion({}, dict) if is_plain and config.get("model_type") == "qwen3_5_moe" else None
