"""Refuses the LoRA flags that the worker would ignore, and adapters that a step could not use."""

import atexit
import inspect
import shutil
from typing import Any
from uuid import uuid4

from vllm.config import VllmConfig
from vllm.config.lora import LoRAConfig
from vllm.exceptions import VLLMValidationError

from metal_plugin.options import LORA_COPIES
from metal_plugin.tasks.lora.copies import copies_folder, copy_path

# These must keep their defaults.
_REFUSED = {
    "--enable-lora-embedding-modules": "enable_embedding_modules",
    "--enable-tower-connector-lora": "enable_tower_connector_lora",
    "--default-mm-loras": "default_mm_loras",
    "--enable-mixed-moe-lora-format": "enable_mixed_moe_lora_format",
    "--enable-moe-shared-loras": "enable_moe_shared_loras",
    "--max-lora-cls-labels": "max_lora_cls_labels",
    "--fully-sharded-loras": "fully_sharded_loras",
    "--specialize-active-lora": "specialize_active_lora",
    "--lora-split-k-reduction": "split_k_reduction",
}


def configure_lora(config: VllmConfig) -> None:
    if (limits := config.lora_config) is None:
        return
    model, usual = config.model_config, LoRAConfig()
    refused = {flag: getattr(limits, key) != getattr(usual, key) for flag, key in _REFUSED.items()}
    refused |= {
        "--enable-lora with more than one worker": config.parallel_config.world_size_across_dp > 1,
        "--enable-lora with a pooling model": model.runner_type == "pooling",
        "--enable-lora with an encoder-decoder model": model.is_encoder_decoder,
    }
    for flag in filter(refused.get, refused):
        raise ValueError(f"metal-plugin does not support {flag}. Start without it.")
    if LORA_COPIES not in config.additional_config:  # The engine checks its config a second time.
        config.additional_config = config.additional_config | {LORA_COPIES: uuid4().hex}
        # A server that stops may kill its engine before that has tidied up.
        atexit.register(shutil.rmtree, copies_folder(config), ignore_errors=True)


def require_adapter() -> None:
    """For `validate_request`, which is not told the request's adapter."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "process_inputs":
        frame = frame.f_back
    if frame is None or (request := frame.f_locals["lora_request"]) is None:
        return
    caller: Any = frame.f_back.f_locals.get("self") if frame.f_back else None
    # Offline, a request may be the first to name an adapter, and this thread is free to wait.
    if hasattr(caller, "add_lora") and not inspect.iscoroutinefunction(caller.add_lora):
        try:
            caller.engine_core.add_lora(request)
        except Exception as error:  # From another process, it comes as a bare Exception.
            raise VLLMValidationError(str(error), parameter="lora_request") from error
    elif not copy_path(copies_folder(frame.f_locals["self"].vllm_config), request).exists():
        raise VLLMValidationError(
            f"The adapter {request.lora_name} is not loaded. Load it first, with `add_lora` or "
            "/v1/load_lora_adapter.",
            parameter="model",
        )
