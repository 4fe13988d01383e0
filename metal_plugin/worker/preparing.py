"""From a checkpoint's folder to a model that is ready for steps."""

import time
from pathlib import Path

from vllm.config import VllmConfig

import shim_torch
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.log import logger
from metal_plugin.memory.device import Device, gib
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.embeds import enable_embeds
from metal_plugin.models.loading import build_module, read_weights, weight_bytes
from metal_plugin.models.probe import fit_model
from metal_plugin.models.seam import ServedModel
from metal_plugin.models.stepwise import check_stepwise
from metal_plugin.models.tuning import tune
from metal_plugin.parallel.share import Share
from metal_plugin.tasks.pooling.decoders import headless
from metal_plugin.tasks.speech.whisper import is_whisper, load_whisper


def prepare_model(
    folder: Path, device: Device, share: Share, vllm_config: VllmConfig
) -> ServedModel:
    config, started = vllm_config.model_config, time.perf_counter()
    dtype = shim_torch.mlx_dtype(config.dtype)
    wrap = headless if config.runner_type == "pooling" else None
    if is_whisper(config):
        module = load_whisper(folder, config.hf_config.checkpoint | config.hf_overrides, dtype)
    else:
        module = build_module(folder, dtype, config.hf_overrides, config.trust_remote_code, wrap)
    share.take(module)
    check_weights_fit(device, size := weight_bytes(module))
    read_weights(module, vllm_config.load_config.use_tqdm_on_load)
    logger.info("Loaded %s of weights in %.1f s", gib(size), time.perf_counter() - started)

    share.ranks.gather(None)  # The host waits for a slower rank, since a GPU cannot for long.
    name = config.hf_config.checkpoint["model_type"]
    model = fit_model(module, name, dtype, share.serve, share.ranks.largest)
    check_stepwise(model, name)
    share.fitted()
    actual, declared = model.trace.num_logits, config.get_vocab_size()
    if wrap is None and not 0 < declared <= actual:
        raise ValueError(
            f"The model has {actual} tokens, and vLLM reads {declared} from its config. "
            "Pass --hf-overrides with the right vocab_size."
        )
    if config.enable_prompt_embeds:
        enable_embeds(model)
    tune(model)
    share.connect()
    model.layers = with_cache_dtype(model.layers, vllm_config.cache_config.cache_dtype)
    return model
