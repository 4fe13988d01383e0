"""Takes a language model from its checkpoint to a `Model` that is ready for steps."""

import time
from functools import cached_property, partial

import mlx.core as mx
import mlx.nn as nn
from vllm.config import VllmConfig

import shim_torch
from metal_plugin.arrays import weight_bytes
from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.interception import ModuleCall, watching
from metal_plugin.log import logger
from metal_plugin.memory.device import Device, gib
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.comparison import DummyRun
from metal_plugin.models.hf_config import checkpoint_config, saved_config
from metal_plugin.models.interface import Model
from metal_plugin.models.loading import build_module, check_config, read_weights
from metal_plugin.models.probe import (
    assume_paged,
    check_causal,
    probe_model,
    probe_once,
    whole_model,
)
from metal_plugin.models.prompt_embeds import enable_prompt_embeds
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.models.sketch import sketch_module
from metal_plugin.models.speedups import fuse_layers, speed_up_if_exact
from metal_plugin.models.tracing import Trace
from metal_plugin.options import AUTO_TIER, TIER
from metal_plugin.parallel.shard import Shard


class ModelLoader:
    """Loads a text generator. A feature that serves another kind of model has a subclass."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.vllm_config, self.model_config = vllm_config, vllm_config.model_config
        self.config = checkpoint_config(self.model_config)
        self.dtype = shim_torch.mlx_dtype(self.model_config.dtype)
        self.max_model_len = self.model_config.max_model_len  # The plan may shorten it later.

    def check_config(self) -> None:
        """Refuse a model that cannot be loaded, before its weights are downloaded."""
        check_config(self.config, self.model_config.trust_remote_code)

    def sketch(self) -> nn.Module:
        """Return the module with lazy random weights, to learn its size from the config alone."""
        return sketch_module(self.config, self.dtype)

    def build(self, checkpoint: Checkpoint) -> nn.Module:
        """Return the module with the checkpoint's weights, which are not read yet."""
        overrides, trusted = self.model_config.hf_overrides, self.model_config.trust_remote_code
        return build_module(checkpoint, self.dtype, overrides, trusted, None, self.max_model_len)

    def load(self, checkpoint: Checkpoint, device: Device, shard: Shard) -> Model:
        """Read this worker's shard of the weights, probe the model, and speed it up.

        When a lone worker wakes, the checkpoint's findings take the place of every trace and check.
        """
        started = time.perf_counter()
        module = self.build(checkpoint)
        shard.drop_other_weights(module)
        check_weights_fit(device, size := weight_bytes(module))
        read_weights(module, self.vllm_config.load_config.use_tqdm_on_load)
        logger.info("Loaded %s of weights in %.1f s", gib(size), time.perf_counter() - started)

        # Wait for slower ranks on the host, since macOS ends a long wait on the GPU.
        shard.ranks.barrier()
        probe = partial(self._probe, shard)
        is_whole = shard.ranks.size == 1
        model = probe_once(module, checkpoint.findings, probe) if is_whole else probe(module)
        if self.model_config.enable_prompt_embeds:
            enable_prompt_embeds(model)
        has_shaders = selected_backend() is not Backend.PORTABLE
        speed_up_if_exact(model, has_shaders, self.vllm_config.speculative_config is not None)
        shard.connect()
        model.layers = with_cache_dtype(model.layers, self.vllm_config.cache_config.cache_dtype)
        return model

    def _probe(self, shard: Shard, module: nn.Module) -> DecoderModel:
        name = saved_config(self.model_config)["model_type"]
        tier = self.vllm_config.additional_config.get(TIER, AUTO_TIER)
        model = probe_model(module, name, self.dtype, shard.make_model, shard.ranks.largest, tier)
        check_causal(model, name, tier)
        shard.finish_probe()
        self.check_output(model)
        return model

    def check_output(self, model: DecoderModel) -> None:
        """Refuse a probed model whose output is not what vLLM's config says."""
        actual, declared = model.trace.num_logits, self.model_config.get_vocab_size()
        if not 0 < declared <= actual:
            raise ValueError(
                f"The model has {actual} tokens, and vLLM reads {declared} from its config. "
                "Pass --hf-overrides with the right vocab_size."
            )

    @cached_property
    def sketched_model(self) -> DecoderModel:
        """The model as `load` would return it, as far as that can be known without its weights."""
        model = whole_model(self.sketch())
        try:
            assume_paged(model)
        except Exception:  # An unmodified model can trip on a stand-in in any way.
            model.tier = Tier.PER_SEQUENCE
        fuse_layers(model, joined=())
        return model

    def estimate_memory(self) -> MemoryProfile:
        """Return the model's needs from its sketch, for a plan that is made without weights."""
        model = self.sketched_model
        return _traced_profile(model.module, model.trace)._replace(layers=model.layers)

    def measure_memory(self, model: Model) -> MemoryProfile:
        """Return the loaded model's needs: the estimate, or more if a block is seen to need it."""
        assert isinstance(model, DecoderModel)
        profile = _traced_profile(model.module, model.trace)
        # On a CPU, a real model takes up to a fifth of a second for each token.
        short, long = (16, 80) if mx.default_device() == mx.gpu else (2, 10)
        growth = (_block_peak(model, long) - _block_peak(model, short)) // (long - short)
        score_pair = 0
        has_attention = any(isinstance(layer, AttentionLayer) for layer in model.layers)
        if has_attention and model.tier is Tier.PER_SEQUENCE:
            # The model's own attention may hold two copies of every score.
            num_heads = self.model_config.model_arch_config.total_num_attention_heads or 64
            score_pair = 2 * num_heads * self.dtype.size
        # Two blocks are in flight, and they are not both at their peaks.
        step_token = max(profile.step_token, 3 * growth // 2)
        return profile._replace(layers=model.layers, step_token=step_token, score_pair=score_pair)


def _traced_profile(module: nn.Module, trace: Trace) -> MemoryProfile:
    # Two layers are in flight. In a small step there are more, and at most all those of two steps.
    step_token = 2 * trace.block_token_bytes
    return MemoryProfile(
        trace.layers,
        weight_bytes(module),
        trace.num_logits,
        step_token=step_token,
        held_token=step_token * (len(module.layers) - 1),
    )


def _block_peak(model: Model, num_tokens: int) -> int:
    """Return the peak memory of a prefill that waits for the device after each block.

    Without those waits, the command buffers in flight would hold many blocks of so short a
    prefill, and its peak would say nothing about a long one.
    """

    def finish(original: ModuleCall, *args: object, **kwargs: object) -> object:
        output = original(*args, **kwargs)
        mx.eval(output[0] if isinstance(output, tuple) else output)
        mx.synchronize()  # A command buffer releases its inputs a little after they are ready.
        return output

    run = DummyRun(model, max_len=num_tokens)
    batch = run.next_batch([1] * num_tokens)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with watching((block, finish) for block in model.module.layers):
        mx.eval(model.forward(batch, run.pool))
    return mx.get_peak_memory() - before
