"""Makes the memory plan for a model, and turns it into vLLM's settings and MLX's limits."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheGroup

from metal_plugin.backend import Backend
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_prefix_caching
from metal_plugin.cache.draft_window import DraftWindowManager
from metal_plugin.cache.layers import AttentionLayer, StateLayer
from metal_plugin.cache.needs import memory_needs
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.features.interface import Feature
from metal_plugin.kernels.pieces import score_bytes
from metal_plugin.kernels.prefill import ScoreBytes, gpu_score_bytes
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.layers.latent import expansion_bytes
from metal_plugin.layers.submission import MAX_HELD_BYTES
from metal_plugin.loader import ModelLoader
from metal_plugin.log import logger
from metal_plugin.memory import grants
from metal_plugin.memory.claims import MemoryClaim
from metal_plugin.memory.device import Device, gib, set_limits
from metal_plugin.memory.plan import AGENT_CONTEXT, HEADROOM, Flags, Needs, Plan, plan_memory
from metal_plugin.options import AUTO_DRAFTED, ENGINE_ID, GIVEN, WIRE
from metal_plugin.parallel.ranks import ALONE, Ranks
from metal_plugin.parallel.setup import num_local_workers
from metal_plugin.worker.draft_room import fit_draft_widths
from metal_plugin.worker.sharing import share_steps

_SHARED_POOLING_CONTEXT = 8192


def memory_claim(vllm_config: VllmConfig) -> MemoryClaim:
    """Return this worker's claim on the machine's memory, which is not published yet."""
    engine = vllm_config.additional_config.get(ENGINE_ID, vllm_config.instance_id)
    return MemoryClaim(engine, num_local_workers(vllm_config))


def sketch_profile(features: Sequence[Feature], loader: ModelLoader) -> MemoryProfile:
    """Return the needs of the model and its features, from sketches in place of their weights."""
    profile = loader.estimate_memory()
    if profile.layers:
        cache_dtype = loader.vllm_config.cache_config.cache_dtype
        profile = profile._replace(layers=with_cache_dtype(profile.layers, cache_dtype))
    for feature in features:
        profile = feature.add_memory_needs(profile.with_modules(feature.sketch_modules()))
    return profile


def wanted_context(vllm_config: VllmConfig) -> int:
    """Return the context of which the default drafts may take nothing: the user's or an agent's."""
    model_config = vllm_config.model_config
    is_given = model_config.original_max_model_len not in (None, -1)
    return min(
        model_config.max_model_len, model_config.max_model_len if is_given else AGENT_CONTEXT
    )


def longest_context(
    profile: MemoryProfile,
    backend: Backend,
    device: Device,
    vllm_config: VllmConfig,
    tuning: Tuning = UNTUNED,
) -> int:
    """Return the context that a plan would hold, or 0 if none fits. This changes no setting."""
    groups, stage_groups = _groups(profile, vllm_config)
    needs, flags = _needs_and_flags(profile, backend, groups, stage_groups, vllm_config, tuning)
    try:
        plan = _plan(device, needs, flags, profile.min_step_tokens)
    except ValueError:
        return 0
    # A pool whose size the user gave may not hold the context that they gave.
    lengths = range(1, plan.context + 1)
    return bisect_right(lengths, plan.pool, key=partial(needs.cache, step=plan.step))


def apply_plan(
    profile: MemoryProfile,
    backend: Backend,
    device: Device,
    vllm_config: VllmConfig,
    ranks: Ranks = ALONE,
    claim: MemoryClaim | None = None,
    tuning: Tuning = UNTUNED,
) -> tuple[Plan, int]:
    """Make the plan, and set the scheduler's limits from it.

    Returns the plan, and the number of bytes to offer vLLM so that it allocates the plan's pool.
    With a `claim`, the plan leaves room for those of other engines, and they for it.
    """
    if grants.has_front():
        _shorten_pooling(vllm_config.model_config)
    groups, stage_groups = _groups(profile, vllm_config)
    block_bytes = specs.block_bytes(stage_groups, overlaid=backend is not Backend.PORTABLE)
    is_auto_drafted = vllm_config.additional_config.get(AUTO_DRAFTED)
    # The front's children can wait long for their grants, and it keeps their plans apart itself.
    with claim.planning() if claim and not grants.has_front() else nullcontext():
        device = claim.to_plan_for(device, profile.weights) if claim else device
        if is_auto_drafted and profile.draft_rows:
            profile = _fit_draft_rows(profile, backend, device, vllm_config, tuning)
        needs, flags = _needs_and_flags(profile, backend, groups, stage_groups, vllm_config, tuning)
        plan = _plan(device, needs, flags, profile.min_step_tokens)
        if claim:
            plan = _as_granted(plan, needs, flags)
            claim.publish(plan.total, is_allocated=False)

    largest_page = max(s.page_size_bytes for g in groups for s in g.kv_cache_specs.values())
    num_blocks = min(plan.pool // block_bytes, device.max_buffer // largest_page)
    of_all_ranks = ranks.gather((num_blocks, plan.concurrency, plan.step, profile.draft_rows))
    num_blocks, concurrency, step, draft_rows = map(min, zip(*of_all_ranks, strict=True))
    scheduler = vllm_config.scheduler_config
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = concurrency, step
    if scheduler.max_num_scheduled_tokens:  # vLLM fills this in for speculation.
        is_given = "max_num_scheduled_tokens" in vllm_config.additional_config.get(GIVEN, ())
        limit = scheduler.max_num_scheduled_tokens if is_given else step
        scheduler.max_num_scheduled_tokens = min(limit, step)
    share_steps(vllm_config, profile.min_step_tokens)
    if is_auto_drafted:
        fit_draft_widths(vllm_config, profile._replace(draft_rows=draft_rows))
    fit_prefix_caching(groups, vllm_config)
    # vLLM divides the offer by the size that a block has when all the groups overlay each other.
    offered = num_blocks * specs.block_bytes(stage_groups, overlaid=True)
    return replace(plan, pool=num_blocks * block_bytes, concurrency=concurrency, step=step), offered


def plan_without_cache(profile: MemoryProfile, device: Device, vllm_config: VllmConfig) -> Plan:
    """Return the plan of a model that caches nothing, which keeps the limits that vLLM has set.

    For such a model, vLLM has already made a step as long as the longest input.
    """
    max_model_len, scheduler = vllm_config.model_config.max_model_len, vllm_config.scheduler_config
    flags = Flags(
        utilization=vllm_config.cache_config.gpu_memory_utilization,
        context=max_model_len,
        concurrency=scheduler.max_num_seqs,
        step=scheduler.max_num_batched_tokens,
    )
    needs = Needs(
        profile.weights, max_model_len, profile.step_token, 0, score_pair=profile.score_pair
    )
    plan = replace(plan_memory(device, needs, flags), pool=0)
    grants.wait_for_grant(plan.total, plan.total)
    return plan


def start_plan(
    plan: Plan, backend: Backend, device: Device, vllm_config: VllmConfig, foreign_bytes: int
) -> int:
    """Set MLX's limits, and log what will be served. Returns the bytes that are wired.

    `foreign_bytes` is what MLX holds in this process for anyone else, such as another engine.
    """
    # The whole working set is never wired, even if the flags or several servers fill it.
    wanted = max(0, min(plan.total, int(HEADROOM * device.working_set) - device.claimed))
    wanted = wanted if vllm_config.additional_config.get(WIRE, True) else 0
    wired = set_limits(wanted, plan.total + foreign_bytes, plan.activations)
    logger.info(
        "Serving on the %s backend (%s): weights %s, activations %s, KV pool %s, wired limit "
        "%s; contexts of %d tokens, %d requests at once, steps of %d tokens",
        *(backend, device.name),
        *map(gib, (plan.weights, plan.activations, plan.pool, wired)),
        *(vllm_config.model_config.max_model_len, plan.concurrency, plan.step),
    )
    for warning in plan_warnings(plan, device):
        logger.warning(warning)
    return wired


def plan_warnings(plan: Plan, device: Device) -> list[str]:
    """Return what the user should know about a plan that works, but strains the machine."""
    warnings = []
    if plan.total > (room := min(device.free, device.working_set - device.claimed)):
        warnings.append(
            f"The plan takes {gib(plan.total)}, which is more than the {gib(max(room, 0))} that "
            "was free, so other apps will be swapped out. Close some, or choose a smaller model or "
            "--max-model-len."
        )
    if device.claimed and not grants.has_front():  # The front divides the memory itself.
        warnings.append(
            f"Other vLLM engines on this machine have planned for {gib(device.claimed)}, which "
            "leaves less for this one. To divide the memory yourself, give each its "
            "--gpu-memory-utilization."
        )
    return warnings


def _shorten_pooling(model_config: ModelConfig) -> None:
    """Keep a decoder that pools from planning for a context that would crowd out a chat model."""
    if model_config.runner_type == "pooling" and model_config.original_max_model_len in (None, -1):
        model_config.max_model_len = min(model_config.max_model_len, _SHARED_POOLING_CONTEXT)


def _as_granted(plan: Plan, needs: Needs, flags: Flags) -> Plan:
    """Wait for the front to make room, if there is one. It may take back pool, but no context."""
    one_context = needs.cache(plan.context, plan.step) + plan.context * needs.checkpoint_token
    spare = 0 if flags.pool or flags.utilization else max(0, plan.pool - one_context)
    granted = grants.wait_for_grant(plan.total - spare, plan.total)
    return replace(plan, pool=plan.pool - (plan.total - granted))


def _fit_draft_rows(
    profile: MemoryProfile,
    backend: Backend,
    device: Device,
    vllm_config: VllmConfig,
    tuning: Tuning,
) -> MemoryProfile:
    """Give up the default drafts if sampling their rows takes memory that the context needs."""
    context = partial(
        longest_context, backend=backend, device=device, vllm_config=vllm_config, tuning=tuning
    )
    plain, wanted = profile._replace(draft_rows=0), wanted_context(vllm_config)
    if (left := context(profile)) >= wanted or left >= context(plain):
        return profile
    logger.warning(
        "Serving without drafts, whose memory would leave a context of under %d tokens. To make "
        "room, pass a lower --max-model-len, or --kv-cache-dtype int8_affine.",
        wanted,
    )
    return plain


def _plan(device: Device, needs: Needs, flags: Flags, min_step_tokens: int) -> Plan:
    plan = plan_memory(device, needs, flags)
    if flags.step is None and plan.step < min_step_tokens:
        return plan_memory(device, needs, replace(flags, step=min_step_tokens))
    return plan


def _groups(
    profile: MemoryProfile, vllm_config: VllmConfig
) -> tuple[Sequence[KVCacheGroup], Sequence[KVCacheGroup]]:
    """Return the cache groups of the whole model, and those of this worker's stage."""
    groups = specs.cache_groups(profile.layers, vllm_config)
    stage = profile.stage_layers or range(len(profile.layers))
    return groups, specs.groups_for_stage(groups, stage)


def _needs_and_flags(
    profile: MemoryProfile,
    backend: Backend,
    groups: Sequence[KVCacheGroup],
    stage_groups: Sequence[KVCacheGroup],
    vllm_config: VllmConfig,
    tuning: Tuning,
) -> tuple[Needs, Flags]:
    block_bytes = specs.block_bytes(stage_groups, overlaid=backend is not Backend.PORTABLE)
    # Padding and the portable storage make a block larger than its layers need. On a pipeline
    # stage it is smaller, since it holds only some of the layers.
    others = [group for group in groups if group.manager_cls is not DraftWindowManager]
    waste = block_bytes * len(others) / sum(group.page_size_bytes for group in others)
    needs = _needs(profile, backend, waste, vllm_config, tuning)
    # A drafter's few layers take whole blocks, but only for a window and the blocks at its ends.
    draft_windows = [
        (
            group.manager_config.params.tail_tokens + group.block_size,
            block_bytes // group.block_size,
        )
        for group in groups
        if group.manager_cls is DraftWindowManager
    ]
    needs = replace(needs, windows=(*needs.windows, *draft_windows))
    return needs, _flags(vllm_config, block_bytes)


def _needs(
    profile: MemoryProfile,
    backend: Backend,
    waste: float,
    vllm_config: VllmConfig,
    tuning: Tuning = UNTUNED,
) -> Needs:
    max_model_len = vllm_config.model_config.max_model_len
    needs = memory_needs(
        profile.layers,
        weights=profile.weights,
        max_context=max_model_len,
        step_token=profile.step_token,
        num_logits=profile.num_logits,
        draft_rows=profile.draft_rows,
        block_size=vllm_config.cache_config.block_size,
        waste=waste,
    )
    layers = {layer for layer in profile.layers if isinstance(layer, AttentionLayer)}
    extras = [x for layer in layers for x in _prefill_bytes(layer, backend, tuning, max_model_len)]
    scratch = needs.scratch + profile.scratch + profile.draft_rows * profile.draft_row_bytes
    scratch += max((extra.fixed for extra in extras), default=0)
    # Off Metal, our attention holds its scores, unless the model runs an attention of its own.
    if backend is not Backend.METAL and not profile.score_pair:
        scratch += score_bytes([v for layer in layers for v in layer.attn_variants], max_model_len)
    # With prefix caching, the scheduler ends a recurrent model's chunks at the ends of blocks.
    cache_config = vllm_config.cache_config
    is_recurrent = any(isinstance(layer, StateLayer) for layer in profile.layers)
    is_aligned = is_recurrent and cache_config.enable_prefix_caching
    return replace(
        needs,
        scratch=scratch,
        held_token=profile.held_token,
        max_held=MAX_HELD_BYTES,
        prefill_token=max((extra.per_token for extra in extras), default=0),
        step_unit=cache_config.block_size if is_aligned else 1,
        sequence=needs.sequence + profile.sequence,
        score_pair=profile.score_pair,
        in_flight=max(2, vllm_config.max_concurrent_batches),
    )


def _prefill_bytes(
    layer: AttentionLayer, backend: Backend, tuning: Tuning, max_model_len: int
) -> Iterator[ScoreBytes]:
    """Yield what each of a layer's prefills takes, beside the copy of its context."""
    for attn_params in layer.attn_variants:
        scores = gpu_score_bytes(layer.layout, attn_params, tuning, max_model_len)
        scores = scores if backend is Backend.METAL else ScoreBytes()
        if attn_params.latent:
            expanded = expansion_bytes(layer.layout, attn_params.num_heads, max_model_len)
            scores = ScoreBytes(*map(sum, zip(scores, expanded, strict=True)))
        yield scores


def _flags(vllm_config: VllmConfig, block_bytes: int) -> Flags:
    """Return the limits that the user has set, as opposed to those that vLLM filled in."""
    cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
    model_config = vllm_config.model_config
    given = vllm_config.additional_config.get(GIVEN, ("max_num_seqs", "max_num_batched_tokens"))
    step = scheduler.max_num_scheduled_tokens if "max_num_scheduled_tokens" in given else None
    if "max_num_batched_tokens" in given or not scheduler.enable_chunked_prefill:
        step = scheduler.max_num_batched_tokens
    concurrency = (
        scheduler.max_num_seqs if "max_num_seqs" in given else scheduler.max_num_active_seqs
    )
    num_blocks = cache.num_gpu_blocks_override
    fits_context_to_pool = model_config.original_max_model_len in (None, -1)
    return Flags(
        utilization=cache.gpu_memory_utilization,
        pool=num_blocks * block_bytes if num_blocks else cache.kv_cache_memory_bytes,
        context=None if fits_context_to_pool else model_config.max_model_len,
        concurrency=concurrency,
        step=step,
    )
