"""Turns the memory plan into vLLM's settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.config import VllmConfig

from metal_plugin.backend import Backend
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_prefix_caching
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.needs import needs_of
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.pieces import score_bytes
from metal_plugin.log import logger
from metal_plugin.memory.device import Device, gib, set_limits
from metal_plugin.memory.plan import HEADROOM, Flags, Plan, plan_memory
from metal_plugin.memory.pressure import watch_pressure
from metal_plugin.models.loading import weight_bytes
from metal_plugin.models.probe import probe_pool
from metal_plugin.models.seam import ServedModel, Tier
from metal_plugin.options import GIVEN, WIRE
from metal_plugin.parallel.ranks import ALONE, Ranks
from metal_plugin.speculate.drafter import Drafter
from metal_plugin.speculate.pacing import MAX_ROWS


class MemoryProfile(NamedTuple):
    """What the plan needs to know of a model."""

    layers: Sequence[Layer]
    weights: int
    num_logits: int
    step_token: int  # bytes of activations
    tier: Tier = Tier.PAGED
    draft_rows: int = 0  # of logits, in a step
    scratch: int = 0  # bytes that a feature needs beside the model's
    least_step: int = 0
    sequence: int = 0  # bytes that a feature keeps for each running request
    own: range | None = None  # the layers that this rank holds, if not all


def measure(model: ServedModel) -> MemoryProfile:
    def peak(length: int) -> int:
        pool = probe_pool(model, num_blocks=length + 1)
        span = Span(0, length, [np.arange(1, length + 1, dtype=np.int32)], 0)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(model.backbone(InputBatch.pack([span], mx.ones(length, mx.int32), [0]), pool))
        return mx.get_peak_memory() - before

    # On a CPU, a real model takes up to a fifth of a second for each token.
    short, long = (16, 80) if mx.default_device() == mx.gpu else (2, 10)
    # Doubled, since two steps can be in flight.
    step_token = 2 * max(peak(long) - peak(short), 0) // (long - short)
    weights = weight_bytes(model.module)
    return MemoryProfile(model.layers, weights, model.trace.num_logits, step_token, model.tier)


def with_drafter(shape: MemoryProfile, drafter: Drafter) -> MemoryProfile:
    weights = 0 if drafter.module is None else weight_bytes(drafter.module)
    layers = [*shape.layers, *drafter.layers]
    return shape._replace(layers=layers, weights=shape.weights + weights, draft_rows=MAX_ROWS)


def apply_plan(
    shape: MemoryProfile, backend: Backend, device: Device, config: VllmConfig, ranks: Ranks = ALONE
) -> tuple[Plan, int]:
    """The plan, and the number of bytes to offer vLLM so that it allocates the plan's pool."""
    groups = specs.cache_groups(shape.layers, config)
    held = specs.narrowed(groups, shape.own or range(len(shape.layers)))
    block_bytes = specs.block_bytes(held, overlaid=backend is not Backend.PORTABLE)
    model = config.model_config
    needs = needs_of(
        shape.layers,
        weights=shape.weights,
        max_context=model.max_model_len,
        step_token=shape.step_token,
        num_logits=shape.num_logits,
        draft_rows=shape.draft_rows,
        block_size=config.cache_config.block_size,
        # Padding and the portable storage add to what the layers need. A stage has only a part.
        waste=block_bytes * len(groups) / sum(group.page_size_bytes for group in groups),
    )
    attention = [layer for layer in shape.layers if isinstance(layer, AttentionLayer)]
    if attention and shape.tier is Tier.PER_SEQUENCE:
        # The model's own attention may hold two copies of every score.
        heads = model.model_arch_config.total_num_attention_heads or 64
        needs = replace(needs, score_pair=2 * heads * model.dtype.itemsize)
    elif backend is not Backend.METAL:
        scores = score_bytes([s for x in attention for s in x.attn_variants], model.max_model_len)
        needs = replace(needs, scratch=needs.scratch + scores)
    needs, flags = (
        replace(
            needs, scratch=needs.scratch + shape.scratch, sequence=needs.sequence + shape.sequence
        ),
        _flags(config, block_bytes),
    )
    needs = replace(needs, in_flight=max(2, config.max_concurrent_batches))
    plan = plan_memory(device, needs, flags)
    if flags.step is None and plan.step < shape.least_step:
        plan = plan_memory(device, needs, replace(flags, step=shape.least_step))

    largest_page = max(s.page_size_bytes for g in groups for s in g.kv_cache_specs.values())
    num_blocks = min(plan.pool // block_bytes, device.max_buffer // largest_page)
    every = ranks.gather((num_blocks, plan.concurrency, plan.step))
    num_blocks, concurrency, step = map(min, zip(*every, strict=True))
    scheduler = config.scheduler_config
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = concurrency, step
    if scheduler.max_num_scheduled_tokens:  # which vLLM fills in for speculation
        scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, step)
    fit_prefix_caching(groups, config)
    # vLLM divides by the size that a block has when all the groups overlay each other.
    offered = num_blocks * specs.block_bytes(held, overlaid=True)
    return replace(plan, pool=num_blocks * block_bytes, concurrency=concurrency, step=step), offered


def start_plan(plan: Plan, backend: Backend, device: Device, config: VllmConfig) -> int:
    """Sets MLX's limits, and says what will be served. Returns the bytes that are wired."""
    # Never the whole working set, even if the flags fill it.
    wanted = min(plan.total, int(HEADROOM * device.working_set))
    wanted = wanted if config.additional_config.get(WIRE, True) else 0
    wired = set_limits(wanted, plan.total, plan.activations)
    logger.info(
        "Serving on the %s backend (%s): weights %s, activations %s, KV pool %s, wired limit "
        "%s; contexts of %d tokens, %d requests at once, steps of %d tokens",
        *(backend, device.name),
        *map(gib, (plan.weights, plan.activations, plan.pool, wired)),
        *(config.model_config.max_model_len, plan.concurrency, plan.step),
    )
    if plan.total > device.free:
        logger.warning(
            "That is more than the %s that was free, so other apps will be swapped out. "
            "Close some, or choose a smaller model or pool.",
            gib(device.free),
        )
    watch_pressure(plan.pool)
    return wired


def _flags(config: VllmConfig, block_bytes: int) -> Flags:
    cache, scheduler, model = config.cache_config, config.scheduler_config, config.model_config
    given = config.additional_config.get(GIVEN, ("max_num_seqs", "max_num_batched_tokens"))
    step = scheduler.max_num_scheduled_tokens if "max_num_scheduled_tokens" in given else None
    if "max_num_batched_tokens" in given or not scheduler.enable_chunked_prefill:
        step = scheduler.max_num_batched_tokens
    blocks = cache.num_gpu_blocks_override
    return Flags(
        utilization=cache.gpu_memory_utilization,
        pool=blocks * block_bytes if blocks else cache.kv_cache_memory_bytes,
        context=None if model.original_max_model_len in (None, -1) else model.max_model_len,
        concurrency=scheduler.max_num_seqs
        if "max_num_seqs" in given
        else scheduler.max_num_active_seqs,
        step=step,
    )
