"""Refuses a format that nothing has claimed. mlx-lm would load it as if it were unquantized."""

from typing import Any

from metal_plugin.hooks import hookimpl
from metal_plugin.models.formats.common import declared, refuse

# mlx-lm reads these itself. Of the last two, only the mx variants get this far.
_NATIVE = ("bitnet", "mxfp4", "mxfp8", "fp8", "compressed-tensors")


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> None:
    settings = declared(config)
    method = settings.get("quant_method")
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        method = "bitsandbytes"  # Its early checkpoints name no method.
    if method == "modelopt":
        if (algorithm := settings.get("quantization", settings).get("quant_algo")) != "NVFP4":
            refuse(f"modelopt {algorithm} checkpoints")
    elif settings and method not in _NATIVE:
        refuse(f"{method} checkpoints" if method else "a quantization_config with no quant_method")
