"""Times the model's whole step by its rows and its context, for the pacing of drafts."""

import hashlib
import math
from functools import partial

import mlx.core as mx
import numpy as np
from vllm.config import VllmConfig

from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.log import logger
from metal_plugin.models.hf_config import checkpoint_config
from metal_plugin.models.interface import Model
from metal_plugin.step import LONG_CONTEXT, MAX_ROWS, StepTimes
from metal_plugin.tuning import store, timing

# These are estimates for a GPU that is bound by memory bandwidth. Each row after the first adds
# this share to a step, and each token of a span after the first adds this share to its attention.
_ROW_COST, _QUERY_COST = 0.1, 0.15
_MAX_QUERY_LEN, _SHORT_CONTEXT = 16, 64
# The steps to time, as (rows, whether the context is long). The most useful come first.
_STEPS = (
    *((rows, is_long) for rows in (1, 8, 16) for is_long in (False, True)),
    *((rows, False) for rows in (4, 2, 3, 6, 12, 24, 32, 40, MAX_ROWS)),
    (4, True),
)
_NUM_RUNS = 3  # The least counts, since the first compiles kernels.
_MIN_SECONDS, _MAX_SECONDS = 3, 8  # With less time than the first, the next start does the timing.


def step_times(model: Model, pool: KVPool, vllm_config: VllmConfig, seconds: float) -> StepTimes:
    """Return this Mac's stored times, or else measure them within `seconds`, or else estimate.

    Measuring writes to `pool`, so no request may have used it yet.
    """
    name = result_name(vllm_config)
    result = store.load(name)
    if result is None and seconds >= _MIN_SECONDS:
        logger.info("Tuning for this Mac, once: %s", name)
        deadline = timing.now() + min(seconds, _MAX_SECONDS)
        result = store.Result(mac=store.this_mac(), contest=name, choice="timed")
        try:
            result.milliseconds = _measure(model, pool, vllm_config, deadline)
        except (RuntimeError, ValueError) as error:
            logger.warning("Estimating the times of steps, since their timing failed: %s", error)
            result.choice, result.note = "estimated", f"the timing failed: {error}"
        store.save(result)
    return _from_milliseconds(result.milliseconds if result else {}, _estimate(model))


def result_name(vllm_config: VllmConfig) -> str:
    """Return the name of the stored times, which checkpoints with equal configs share."""
    config, dtype = checkpoint_config(vllm_config.model_config), vllm_config.model_config.dtype
    shapes = (config, dtype, vllm_config.cache_config.cache_dtype)
    digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]
    return f"Steps with drafts ({config.get('model_type')}, config {digest})"


def skip(vllm_config: VllmConfig) -> None:
    """Store a result with no times, so that no start measures them."""
    name = result_name(vllm_config)
    store.save(store.Result(mac=store.this_mac(), contest=name, choice="estimated", note="skipped"))


def _estimate(model: Model) -> StepTimes:
    token_bytes = sum(
        layer.layout.token_bytes
        for layer in model.layers
        if isinstance(layer, AttentionLayer) and not layer.first_needed(LONG_CONTEXT - 1)
    )
    attention = LONG_CONTEXT * token_bytes / weight_bytes(model.module)
    return StepTimes(
        {1: 1.0, MAX_ROWS: 1 + _ROW_COST * (MAX_ROWS - 1)},
        {1: attention, _MAX_QUERY_LEN: attention * (1 + _QUERY_COST * (_MAX_QUERY_LEN - 1))},
    )


def _label(rows: int, is_long: bool) -> str:
    return f"{rows} row{'s' * (rows > 1)}{f' at {LONG_CONTEXT} tokens' * is_long}"


def _from_milliseconds(milliseconds: dict[str, float], estimate: StepTimes) -> StepTimes:
    """Return the table of the steps that were timed, with `estimate` for a part that has none."""
    found = {step: ms for step in sorted(_STEPS) if (ms := milliseconds.get(_label(*step), 0)) > 0}
    if (1, False) not in found or (8, False) not in found:
        return estimate
    unit = found[1, False]
    by_rows = {rows: ms / unit for (rows, is_long), ms in found.items() if not is_long}
    by_query_len = {
        rows: max(0, ms / unit - by_rows[rows])
        for (rows, is_long), ms in found.items()
        if is_long and rows in by_rows
    }
    has_attention = 1 in by_query_len and len(by_query_len) > 1
    return StepTimes(by_rows, by_query_len if has_attention else estimate.by_query_len, True)


def _measure(
    model: Model, pool: KVPool, vllm_config: VllmConfig, deadline: float
) -> dict[str, float]:
    """Return the milliseconds of as many of `_STEPS` as fit before `deadline`."""
    # Groups share slabs, so each gets its own blocks. Block 0 is vLLM's null block.
    blocks_each = (vllm_config.cache_config.num_gpu_blocks - 1) // len(pool.block_sizes)
    capacity = min(blocks_each * min(pool.block_sizes), vllm_config.model_config.max_model_len)
    long_context = min(LONG_CONTEXT, capacity - _MAX_QUERY_LEN)
    seconds: dict[tuple[int, bool], float] = {}
    for rows, is_long in _STEPS:
        query_len = rows if rows <= _MAX_QUERY_LEN else 8
        context, num_spans = long_context if is_long else _SHORT_CONTEXT, rows // query_len
        counts = [math.ceil((context + query_len) / size) for size in pool.block_sizes]
        # A context that is too short would show too little to scale up.
        if num_spans * max(counts) > blocks_each or (is_long and context < LONG_CONTEXT // 8):
            continue
        if (is_long and (rows, False) not in seconds) or rows > _max_rows(vllm_config):
            continue
        spans = []
        for span in range(num_spans):
            tables = [
                1 + group * blocks_each + span * count + np.arange(count, dtype=np.int32)
                for group, count in enumerate(counts)
            ]
            spans.append(Span(context, query_len, tables, span))
        run = partial(_step, model, pool, spans, vllm_config.model_config.get_vocab_size())
        times: list[float] = []
        while len(times) < _NUM_RUNS and timing.now() + min(times, default=0) < deadline:
            times.append(timing.run_once(_label(rows, is_long), run))
        if len(times) < _NUM_RUNS:
            break
        seconds[rows, is_long] = min(times)
        if is_long:
            short = seconds[rows, False]
            seconds[rows, True] = short + (min(times) - short) * LONG_CONTEXT / context
    return {_label(*step): round(1000 * seconds[step], 3) for step in sorted(seconds)}


def _max_rows(vllm_config: VllmConfig) -> int:
    return min(MAX_ROWS, vllm_config.scheduler_config.max_num_batched_tokens)


def _step(model: Model, pool: KVPool, spans: list[Span], vocab_size: int) -> list[mx.array]:
    """Submit a step. Its tokens differ, so that they choose different experts, as drafts do."""
    query_lens = [span.query_len for span in spans]
    token_ids = np.random.default_rng(0).integers(vocab_size // 2, size=sum(query_lens))
    batch = InputBatch.pack(spans, mx.array(token_ids, mx.int32), query_lens, has_new=False)
    sampled = mx.argmax(model.logits(batch, pool), axis=-1)
    return [sampled, pool.storage.submit(sampled)]
