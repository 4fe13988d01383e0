"""Refuses a quantized checkpoint that no other format has claimed and that mlx-lm cannot read.

mlx-lm would load such a checkpoint as if it were not quantized.
"""

from typing import Any

from metal_plugin.hooks import hookimpl
from metal_plugin.models.formats.common import quantization_config, refuse

# mlx-lm reads these methods itself. Our own formats claim or refuse fp8 and compressed-tensors
# first, so only their mxfp8 and mxfp4 variants reach this hook.
_READ_BY_MLX_LM = ("bitnet", "mxfp4", "mxfp8", "fp8", "compressed-tensors")


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> None:
    quant_config = quantization_config(config)
    method = quant_config.get("quant_method")
    if "load_in_4bit" in quant_config or "load_in_8bit" in quant_config:
        method = "bitsandbytes"  # Early bitsandbytes checkpoints have no `quant_method`.
    if method == "modelopt":
        if (
            algorithm := quant_config.get("quantization", quant_config).get("quant_algo")
        ) != "NVFP4":
            refuse(f"modelopt {algorithm} checkpoints")
    elif quant_config and method not in _READ_BY_MLX_LM:
        refuse(f"{method} checkpoints" if method else "a quantization_config with no quant_method")
