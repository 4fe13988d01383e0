"""The platform class. It imports no MLX, so that a broken install is reported by a hook."""

import os
import sys
from typing import TYPE_CHECKING

import psutil
from vllm.platforms.interface import Platform, PlatformEnum

from metal_plugin import upstream

if TYPE_CHECKING:
    from argparse import ArgumentParser

    import torch
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams

_IS_MAC = sys.platform == "darwin"


class MetalPlatform(Platform):
    _enum = PlatformEnum.OOT
    # vLLM passes both to torch. Whatever it makes with torch lives on the CPU.
    device_name = "cpu"
    device_type = "cpu"

    @classmethod
    def pre_register_and_update(cls, parser: "ArgumentParser | None" = None) -> None:
        """vLLM calls this with its parser, and again without as it starts to build the config."""
        if parser is None:
            from metal_plugin.platform.arguments import read_arguments

            read_arguments(upstream.engine_args())
        else:
            from metal_plugin.platform.serving import configure_parser

            configure_parser(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from metal_plugin.platform.install import check_install

        check_install()
        if vllm_config.model_config is not None:
            from metal_plugin.platform.config import check_and_update_model_config

            check_and_update_model_config(vllm_config)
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
    def validate_request(
        cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams"
    ) -> None:
        from metal_plugin.platform.requests import validate_request

        validate_request(processed_inputs, params, upstream.request_origin())

    @property
    def supported_dtypes(self) -> list["torch.dtype"]:
        """Under `--dtype auto`, a float32 checkpoint gets the first of these.

        That is a 16-bit type on a Mac, and float32 on a CPU, where 16 bits are far slower.
        """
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
        """Do nothing, since none of vLLM's compiled kernels is used."""

    @classmethod
    def set_device(cls, device: "torch.device") -> None:
        """Do nothing, since there is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing, since sampling keeps no random state on the device."""
