"""The platform class. It imports no MLX, so that a broken install is reported by a hook."""

import os
import sys
from typing import TYPE_CHECKING, Any

import psutil
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig

_IS_MAC = sys.platform == "darwin"


class MetalPlatform(Platform):
    _enum = PlatformEnum.OOT
    # vLLM passes both to torch. Whatever it makes with torch lives on the CPU.
    device_name = "cpu"
    device_type = "cpu"
    _vocabulary = sys.maxsize  # of the latest model to be configured in this process

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from metal_plugin.platform.arguments import read_arguments

        read_arguments()
        if parser is not None:
            from metal_plugin.platform.serving import configure_parser

            configure_parser(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from metal_plugin.platform.checks import check_install, check_model

        check_install()
        if vllm_config.model_config is not None:
            from metal_plugin.platform.eos import add_eos_ids
            from metal_plugin.platform.flags import refuse_unsupported_flags
            from metal_plugin.platform.lora import configure_lora
            from metal_plugin.platform.parallel import configure_parallel
            from metal_plugin.platform.pooling import configure_pooling
            from metal_plugin.platform.speculation import check_speculation
            from metal_plugin.platform.speech import configure_speech
            from metal_plugin.platform.vision import configure_images

            configure_speech(vllm_config)
            refuse_unsupported_flags(vllm_config)
            configure_pooling(vllm_config)
            check_model(vllm_config)
            check_speculation(vllm_config)
            configure_images(vllm_config)
            configure_parallel(vllm_config)
            configure_lora(vllm_config)
            cls._vocabulary = vllm_config.model_config.get_vocab_size()
            add_eos_ids(vllm_config.model_config)
            # Unless the user chose a length, fit it to the pool instead of failing to start.
            if vllm_config.model_config.original_max_model_len is None:
                vllm_config.model_config.original_max_model_len = -1
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "metal_plugin.worker.worker.MetalWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        if vllm_config.profiler_config.profiler:
            os.environ["MTL_CAPTURE_ENABLED"] = "1"  # Metal reads this as the engine starts.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # Metal does not survive a fork.

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        raise ValueError(
            f"metal-plugin does not support --quantization {quant}. Leave it out: a checkpoint's "
            "own quantization is detected, and `mlx_lm.convert -q` quantizes one that has none."
        )

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from metal_plugin.platform.lora import require_adapter
        from metal_plugin.platform.requests import refuse_unsupported_request
        from metal_plugin.platform.speech import decoder_input

        refuse_unsupported_request(decoder_input(processed_inputs), params, cls._vocabulary)
        require_adapter()

    @property
    def supported_dtypes(self) -> list["torch.dtype"]:
        """`--dtype auto` gives a float32 checkpoint the first. On a CPU, 16 bits are far slower."""
        return sorted(super().supported_dtypes, key=lambda t: (t.itemsize == 4) == _IS_MAC)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "Metal"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's compiled kernels is used."""

    @classmethod
    def set_device(cls, device: "torch.device") -> None:
        """There is one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Sampling keeps no random state on the device."""
