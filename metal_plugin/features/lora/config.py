"""LoRA in the front end, which refuses unsupported flags and adapters that are not loaded."""

import atexit
import shutil
from uuid import uuid4

from vllm.config import VllmConfig
from vllm.config.lora import LoRAConfig
from vllm.exceptions import VLLMValidationError

from metal_plugin.features.lora.copies import copies_folder, copy_path
from metal_plugin.options import LORA_COPIES
from metal_plugin.upstream import RequestOrigin

# For each flag that must keep its default, its field in LoRAConfig.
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


def check_and_update_config(vllm_config: VllmConfig) -> None:
    model_config, given, default = vllm_config.model_config, vllm_config.lora_config, LoRAConfig()
    refused = {flag: getattr(given, key) != getattr(default, key) for flag, key in _REFUSED.items()}
    num_workers = vllm_config.parallel_config.world_size_across_dp
    refused |= {
        "--enable-lora with more than one worker": num_workers > 1,
        "--enable-lora with a pooling model": model_config.runner_type == "pooling",
        "--enable-lora with an encoder-decoder model": model_config.is_encoder_decoder,
    }
    for flag in filter(refused.get, refused):
        raise ValueError(f"metal-plugin does not support {flag}. Start without it.")
    # The front end names the folder for the copies. The engine then finds that name in its config.
    if LORA_COPIES not in vllm_config.additional_config:
        vllm_config.additional_config = vllm_config.additional_config | {LORA_COPIES: uuid4().hex}
        # A server that stops may kill its engine before the engine has deleted the folder.
        atexit.register(shutil.rmtree, copies_folder(vllm_config), ignore_errors=True)


def ensure_adapter_copy(origin: RequestOrigin) -> None:
    """Make sure that the engine has a checked copy of the request's adapter, if it names one.

    A copy outlives `remove_lora`. The server refuses an unloaded name itself, before this runs.
    """
    if (request := origin.lora_request) is None:
        return
    # Offline, a request may be the first to name an adapter, and this thread is free to wait.
    if origin.offline_engine is not None:
        try:
            origin.offline_engine.engine_core.add_lora(request)
        except Exception as error:  # From another process, it comes as a bare Exception.
            raise VLLMValidationError(str(error), parameter="lora_request") from error
    elif not copy_path(copies_folder(origin.vllm_config), request).exists():
        raise VLLMValidationError(
            f"The adapter {request.lora_name} is not loaded, or vLLM's cache folder was emptied. "
            "Load it with `add_lora` or /v1/load_lora_adapter, with load_inplace if it is listed.",
            parameter="model",
        )
