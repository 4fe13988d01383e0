"""Finds what is wrong with the flags or the model before the engine starts, and sets defaults."""

import os

from vllm.config import VllmConfig

from metal_plugin.arrays import weight_bytes
from metal_plugin.backend import Backend, selected_backend
from metal_plugin.features import enabled_features, model_loader
from metal_plugin.layers.submission import COMMAND_BUFFER_LIMITS
from metal_plugin.loader import ModelLoader
from metal_plugin.log import logger
from metal_plugin.memory.device import read_device
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import local_checkpoint
from metal_plugin.options import PLAN_ONLY
from metal_plugin.parallel.config import configure_parallel
from metal_plugin.platform.auto_draft import draft_if_asked
from metal_plugin.platform.eos import add_eos_ids
from metal_plugin.platform.flags import refuse_unsupported_flags
from metal_plugin.platform.folders import check_generation_config, check_vocabulary
from metal_plugin.platform.process import explain_engine_start


def check_and_update_model_config(vllm_config: VllmConfig) -> None:
    """vLLM runs this in the front end, and again in the engine's process after the plan is made."""
    model_config = vllm_config.model_config
    refuse_unsupported_flags(vllm_config)
    features = enabled_features(vllm_config)
    for feature in features:
        feature.check_and_update_config()
    check_model(model_loader(features, vllm_config), vllm_config)
    configure_parallel(vllm_config)
    add_eos_ids(model_config)
    _enlarge_command_buffers(vllm_config)
    draft_if_asked(vllm_config)
    # Unless the user chose a length, have vLLM fit it to the pool instead of failing to start.
    if model_config.original_max_model_len is None:
        model_config.original_max_model_len = -1
    explain_engine_start()


def _enlarge_command_buffers(vllm_config: VllmConfig) -> None:
    """Raise MLX's limits for the engine's process, which reads them when it first uses the GPU.

    By default a mixture of experts ends a command buffer at almost every matrix, since all its
    experts count towards the limit. Larger buffers hold more arrays, so they are only for models
    whose steps `layers/submission.py` divides.
    """
    model_config = vllm_config.model_config
    is_decoder = model_config.runner_type == "generate" and not model_config.is_encoder_decoder
    for name, value in COMMAND_BUFFER_LIMITS.items():
        if is_decoder and selected_backend() is Backend.METAL:
            os.environ.setdefault(name, str(value))
        elif os.environ.get(name) == str(value):  # An earlier engine of this process has set it.
            del os.environ[name]


def check_model(loader: ModelLoader, vllm_config: VllmConfig) -> None:
    """Refuse a model that is not supported, does not fit, or has damaged files."""
    loader.check_config()
    check_generation_config(vllm_config.model_config)
    if vllm_config.additional_config.get(PLAN_ONLY):
        return
    if vllm_config.parallel_config.nnodes_within_dp == 1:  # Otherwise each rank checks its shard.
        _check_size(loader)
    if checkpoint := local_checkpoint(vllm_config, vllm_config.model_config):
        checkpoint.check()
    check_vocabulary(vllm_config.model_config)


def _check_size(loader: ModelLoader) -> None:
    try:
        module = loader.sketch()
    except Exception:  # The worker checks the real weights, and names what is wrong with a config.
        logger.debug("Cannot size the model from its config", exc_info=True)
    else:
        check_weights_fit(read_device(), weight_bytes(module))
