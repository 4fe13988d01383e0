"""Measures the loaded model, and turns the memory plan into vLLM's settings."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
from vllm.config import VllmConfig

from metal_plugin.backend import Backend
from metal_plugin.batch import Batch, Span
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_prefix_caching
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.needs import needs_of
from metal_plugin.kernels.pieces import score_bytes
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import Flags, Plan, plan_memory
from metal_plugin.models.loading import weight_bytes
from metal_plugin.models.probe import probe_pool
from metal_plugin.models.seam import ServedModel
from metal_plugin.options import GIVEN

_MARGIN = 2  # over the measured activations, since two steps can be in flight


def apply_plan(
    model: ServedModel, backend: Backend, device: Device, config: VllmConfig
) -> tuple[Plan, int]:
    """The plan, and the memory behind one block id."""
    groups = specs.cache_groups(model.layers, config)
    block_bytes = specs.block_bytes(groups, overlaid=backend is not Backend.PORTABLE)
    context = config.model_config.max_model_len
    scorings = [s for x in model.layers if isinstance(x, AttentionLayer) for s in x.scorings]
    needs = needs_of(
        model.layers,
        weights=weight_bytes(model.module),
        max_context=context,
        step_token=_MARGIN * measure_step_token(model),
        num_logits=model.trace.num_logits,
        block_size=config.cache_config.block_size,
        scratch=0 if backend is Backend.METAL else score_bytes(scorings, context),
    )
    # What vLLM's padding and the portable storage add to the bytes that the layers need.
    waste = block_bytes * len(groups) / sum(group.page_size_bytes for group in groups)
    needs = replace(
        needs,
        full_token=round(waste * needs.full_token),
        windows=tuple((window, round(waste * size)) for window, size in needs.windows),
        fixed=round(waste * needs.fixed),
        checkpoint_token=round(waste * needs.checkpoint_token),
    )
    flags = _flags(config)
    if blocks := config.cache_config.num_gpu_blocks_override:
        flags = replace(flags, pool=blocks * block_bytes)
    plan = plan_memory(device, needs, flags)

    scheduler = config.scheduler_config
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = plan.concurrency, plan.step
    if scheduler.max_num_scheduled_tokens:
        scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, plan.step)
    fit_prefix_caching(groups, config)
    largest_page = max(s.page_size_bytes for g in groups for s in g.kv_cache_specs.values())
    num_blocks = min(plan.pool // block_bytes, device.max_buffer // largest_page)
    return replace(plan, pool=num_blocks * block_bytes), block_bytes


def measure_step_token(model: ServedModel) -> int:
    """The peak memory that each token of a step adds."""

    def peak(length: int) -> int:
        pool = probe_pool(model, num_blocks=length + 1)
        span = Span(0, length, [np.arange(1, length + 1, dtype=np.int32)], 0)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(model.backbone(Batch.pack([span], mx.ones(length, mx.int32), [0]), pool))
        return mx.get_peak_memory() - before

    # On a CPU, a real model takes up to a fifth of a second for each token.
    short, long = (16, 80) if mx.default_device() == mx.gpu else (2, 10)
    return max(peak(long) - peak(short), 0) // (long - short)


def _flags(config: VllmConfig) -> Flags:
    cache, scheduler, model = config.cache_config, config.scheduler_config, config.model_config
    given = config.additional_config.get(GIVEN, ("max_num_seqs", "max_num_batched_tokens"))
    whole_prompts = not scheduler.enable_chunked_prefill
    return Flags(
        utilization=cache.gpu_memory_utilization,
        pool=cache.kv_cache_memory_bytes,
        context=None if model.original_max_model_len in (None, -1) else model.max_model_len,
        concurrency=scheduler.max_num_seqs if "max_num_seqs" in given else None,
        step=scheduler.max_num_batched_tokens
        if whole_prompts or "max_num_batched_tokens" in given
        else None,
    )
