"""Picks a model's tier at load, by comparing the seam with mlx-lm's own caches."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.input_batch import InputBatch, InputsEmbeds, Span
from metal_plugin.kernels.attention import shaders_attend
from metal_plugin.layers.attention import PagedCache
from metal_plugin.log import logger
from metal_plugin.models.seam import ServedModel, Tier
from metal_plugin.models.tracing import UnsupportedModel, trace_model

_PROMPTS = ([11, 29, 17, 43, 23], [31, 13, 47, 19, 37, 41])
# The chunks of each prompt, by step: ragged prefills, a decode beside a prefill, two decodes.
_CHUNKS = ((3, 1, 1), (2, 3, 1))
_BLOCK_SIZE = 4
# Error in the logits, relative to their spread, that rounding in each type explains.
_ROUNDING = {mx.float32: 2e-3, mx.float16: 2e-2, mx.bfloat16: 5e-2}


def whole_model(module: nn.Module) -> ServedModel:
    return ServedModel(module, trace_model(module))


def fit_model(
    module: nn.Module,
    name: str,
    dtype: mx.Dtype,
    serve: Callable[[nn.Module], ServedModel] = whole_model,
    worst: Callable[[float], float] = float,
) -> ServedModel:
    """The model on the fastest tier that reproduces it. Raises if none does.

    `worst` gives the largest of all the ranks' values, so that they choose alike.
    """
    try:
        model = serve(module)
        expected = _reference(module, _CHUNKS)
        if not mx.isfinite(expected).all():
            raise UnsupportedModel(
                "its logits are not finite in mlx-lm itself; try another --dtype"
            )
    except Exception as error:
        raise UnsupportedModel(f"Cannot serve {name}: {str(error).rstrip('.')}.") from error

    @functools.cache
    def own_noise() -> float:
        """How far mlx-lm is from itself when it takes the same prompts in other chunks."""
        again = _reference(module, [[1] * len(prompt) for prompt in _PROMPTS])
        return worst(distance(again, expected))

    failures = []
    for model.tier in Tier:
        try:
            logits, layers = _through_seam(model)
            error_size = distance(logits, expected)
            reason = f"its logits differ from mlx-lm's by {error_size:.2g}"
        except Exception as error:  # An unmodified model can trip on a stand-in in any way.
            logger.debug("The %s tier failed", model.tier, exc_info=True)
            error_size, reason = math.inf, str(error).partition("\n")[0]
        largest = worst(math.inf if math.isnan(error_size) else error_size)
        if not (largest <= _ROUNDING[dtype] or (largest <= 0.25 and largest <= 3 * own_noise())):
            failures.append(
                f"{model.tier}: {'on another rank' if largest > error_size else reason}"
            )
            continue
        model.layers = layers
        logger.info("%s matches mlx-lm on the %s tier", name, model.tier)
        if failures:
            logger.warning("That is the slower tier. The other failed (%s).", failures[0])
        return model
    raise UnsupportedModel(f"Cannot serve {name}: no tier reproduces it ({'; '.join(failures)}).")


def probe_pool(model: ServedModel, num_blocks: int = 5) -> KVPool:
    """A few small blocks, all in one group."""
    places = [Placement(0, slab, 0) for slab in range(len(model.layers))]
    return KVPool(Backend.PORTABLE, num_blocks, [_BLOCK_SIZE], model.layers, places)


def probe_batch(tokens: list[int], embeds: InputsEmbeds | None = None) -> InputBatch:
    """One short prompt in such a pool, with logits for every token."""
    span = Span(0, len(tokens), [np.arange(1, 5, dtype=np.int32)], 0)
    return InputBatch.pack([span], mx.array(tokens), [len(tokens)], embeds)


def _reference(module: nn.Module, chunks: Sequence[Sequence[int]]) -> mx.array:
    """The logits at the end of each of _CHUNKS, prompt by prompt."""
    logits = []
    for prompt, lengths, wanted in zip(_PROMPTS, chunks, _CHUNKS, strict=True):
        cache = make_prompt_cache(module)
        pieces = np.split(np.array(prompt, np.int32), np.cumsum(lengths)[:-1])
        every = mx.concatenate([module(mx.array(piece)[None], cache=cache)[0] for piece in pieces])
        logits.append(every[mx.array(np.cumsum(wanted) - 1)])
    return mx.concatenate(logits).astype(mx.float32)


def _through_seam(model: ServedModel) -> tuple[mx.array, list[Layer]]:
    """The same logits from a small pool, and the layers with what the run showed of them."""
    layers = model.trace.layers
    pool = probe_pool(model)
    block_tables = np.array([[3, 1], [2, 4]], np.int32)
    logits, caches = {}, []
    for step in range(len(_CHUNKS[0])):
        spans = [
            Span(sum(chunks[:step]), chunks[step], [block_tables[turn]], turn)
            for turn, chunks in enumerate(_CHUNKS)
        ]
        spans.sort(key=lambda span: span.query_len)
        tokens = [
            t
            for span in spans
            for t in _PROMPTS[span.schedule_order][span.num_computed_tokens :][: span.query_len]
        ]
        batch = InputBatch.pack(spans, mx.array(tokens), [1] * len(spans))
        if model.tier is Tier.PAGED:
            caches = model.stand_ins(batch, pool)
            rows = model.head(model.run(batch.input_ids, caches, None), batch.logits_indices)
        else:
            rows = model.forward(batch, pool)
        pool.storage.submit(rows)
        logits.update(
            {(span.schedule_order, step): row for span, row in zip(spans, rows, strict=True)}
        )
    if caches:
        layers = [
            _as_attended(layer, cache) if isinstance(layer, AttentionLayer) else layer
            for layer, cache in zip(layers, caches, strict=True)
        ]
    return mx.stack([logits[key] for key in sorted(logits)]), layers


def _as_attended(layer: AttentionLayer, cache: PagedCache) -> AttentionLayer:
    # The probe is too short to show these as a difference in the logits.
    if not cache.attn_variants:
        raise UnsupportedModel("it caches keys for something other than attention")
    if layer.attention_chunk_size:
        raise UnsupportedModel("it attends in chunks")
    if not shaders_attend(layer.layout):
        raise UnsupportedModel(f"the shaders do not take heads of {layer.layout}")
    # A model may keep everything and apply its window only through the mask.
    windows = [attn_params.sliding_window for attn_params in cache.attn_variants]
    window = max(windows) if all(windows) else 0
    return replace(layer, sliding_window=window, attn_variants=frozenset(cache.attn_variants))


def distance(actual: mx.array, expected: mx.array) -> float:
    """In 16 bits, rounding can send a token to another expert, so the worst row is let off."""
    errors = mx.sqrt(mx.square(actual - expected).mean(axis=-1)) / (expected.std(axis=-1) + 1e-9)
    if mx.isnan(errors).any():
        return float("nan")
    return mx.sort(errors)[-1 if actual.dtype == mx.float32 else -2].item()
