"""Tells vLLM's registry which method a drafter's checkpoint is for."""

import functools
from itertools import product

from vllm.model_executor.models import ModelRegistry
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig

from metal_plugin.features.interface import ParsedConfig
from metal_plugin.models.families.aux_drafters import method_of
from metal_plugin.models.families.registry import drafter_architectures

_CONFIGS = {
    config.base_method: config
    for config in (DFlashSpeculatorConfig, DSparkSpeculatorConfig, Eagle3SpeculatorConfig)
}


def register_drafter(parsed: ParsedConfig, text_model: type) -> None:
    """With this, vLLM detects the method, and refuses any other for the checkpoint."""
    saved_names = parsed.hf_config.architectures or []
    if method := method_of(parsed.saved):
        for architecture in drafter_architectures(method, saved_names):
            ModelRegistry.register_model(architecture, _drafter_class(text_model, method))
        return
    # If this model is given as a drafter, `check_drafter` then gets to say that it is none.
    ModelRegistry.register_model("DSparkDraftModel", text_model)
    for prefix, name in product(("DFlash", "Eagle3"), saved_names):
        ModelRegistry.register_model(prefix + name, text_model)


@functools.cache
def _drafter_class(text_model: type, method: str) -> type:
    return type("DraftModel", (text_model,), {"speculator_config_class": _CONFIGS[method]})
