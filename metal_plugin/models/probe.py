"""The probe: it picks a model's tier at load, by comparing the seam with mlx-lm's own caches."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.forward_context import ForwardContext
from metal_plugin.kernels.attention import shaders_support
from metal_plugin.layers.attention import PagedCache
from metal_plugin.log import logger
from metal_plugin.models.comparison import TOKEN_IDS, DummyRun, logits_error
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.models.sources import VlmText
from metal_plugin.models.tracing import UnsupportedModel, trace_model

_PROMPTS = (TOKEN_IDS[:5], TOKEN_IDS[5:])
# The lengths of each prompt's chunks. The three steps are ragged prefills, a decode beside a
# prefill, and two decodes.
_CHUNK_LENS = ((3, 1, 1), (2, 3, 1))
# The error in the logits, relative to their spread, that rounding in each type explains.
_ROUNDING = {mx.float32: 2e-3, mx.float16: 2e-2, mx.bfloat16: 5e-2}
# The same for a prompt that is taken token by token, by the bytes of a number.
_STEPWISE_ROUNDING = {4: 0.01, 2: 0.25}


def whole_model(module: nn.Module) -> DecoderModel:
    """Trace all of a module's layers, and put the seam into it."""
    return DecoderModel(module, trace_model(module))


def probe_model(
    module: nn.Module,
    name: str,
    dtype: mx.Dtype,
    make_model: Callable[[nn.Module], DecoderModel] = whole_model,
    max_over_ranks: Callable[[float], float] = float,
) -> DecoderModel:
    """Return the model on the fastest tier that reproduces it, or raise if none does.

    Errors go through `max_over_ranks`, so that all the workers of one model choose the same tier.
    """
    try:
        model = make_model(module)
        expected = _reference_logits(module, _CHUNK_LENS)
        if not mx.isfinite(expected).all():
            raise UnsupportedModel(
                "its logits are not finite in mlx-lm itself; try another --dtype"
            )
    except Exception as error:
        raise UnsupportedModel(f"Cannot serve {name}: {str(error).rstrip('.')}.") from error

    @functools.cache
    def rounding_noise() -> float:
        """Return how far mlx-lm is from itself when it takes the prompts token by token."""
        again = _reference_logits(module, [[1] * len(prompt) for prompt in _PROMPTS])
        return max_over_ranks(logits_error(again, expected))

    failures = []
    for model.tier in Tier:
        try:
            logits, layers = _seam_logits(model)
            local_error = logits_error(logits, expected)
            reason = f"its logits differ from mlx-lm's by {local_error:.2g}"
        except Exception as error:  # An unmodified model can trip on a stand-in in any way.
            logger.debug("The %s tier failed", model.tier, exc_info=True)
            local_error, reason = math.inf, str(error).partition("\n")[0]
        worst = max_over_ranks(local_error)
        if worst > _ROUNDING[dtype] and not (
            worst <= 0.25 and worst <= 3 * rounding_noise() < math.inf
        ):
            failures.append(f"{model.tier}: {'on another rank' if worst > local_error else reason}")
            continue
        model.layers = layers
        logger.info("%s matches mlx-lm on the %s tier", name, model.tier)
        if failures:
            logger.warning("That is the slower tier. The other failed (%s).", failures[0])
        return model
    raise UnsupportedModel(f"Cannot serve {name}: no tier reproduces it ({'; '.join(failures)}).")


def check_causal(model: DecoderModel, name: str) -> None:
    """Refuse a model from mlx-vlm whose tokens look ahead, as some there do.

    The probe cannot see that, because it cuts a prompt into the same chunks on both sides.
    """
    if not isinstance(module := model.module, VlmText):
        return
    token_ids, run = list(TOKEN_IDS[:6]), DummyRun(model)
    expected = module(mx.array([token_ids]), cache=module.make_cache())[0]
    actual = mx.concatenate([run.logits(run.next_batch([token])) for token in token_ids])
    error = logits_error(actual, expected.astype(mx.float32))
    if error > _STEPWISE_ROUNDING[expected.itemsize]:
        raise UnsupportedModel(
            f"Cannot serve {name}: its logits change by {error:.2g} when a prompt comes token by "
            "token, and vLLM may split one anywhere. Choose another model."
        )


def _chunks(prompt: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
    return [chunk.tolist() for chunk in np.split(np.array(prompt), np.cumsum(lengths)[:-1])]


def _reference_logits(module: nn.Module, chunk_lens: Sequence[Sequence[int]]) -> mx.array:
    """Run the prompts in chunks of these lengths, on mlx-lm's own caches.

    Returns the logits at the end of each of `_CHUNK_LENS`, one prompt after the other.
    """
    logits = []
    for prompt, lengths, wanted in zip(_PROMPTS, chunk_lens, _CHUNK_LENS, strict=True):
        cache = make_prompt_cache(module)
        rows = [module(mx.array([chunk]), cache=cache)[0] for chunk in _chunks(prompt, lengths)]
        logits.append(mx.concatenate(rows)[mx.array(np.cumsum(wanted) - 1)])
    return mx.concatenate(logits).astype(mx.float32)


def _seam_logits(model: DecoderModel) -> tuple[mx.array, list[Layer]]:
    """Return the logits that `_reference_logits` does, but from packed steps on the model's tier.

    Also returns the model's layers, completed with how the model attended to each.
    """
    run, layers = DummyRun(model, num_seqs=len(_PROMPTS), max_len=8), list(model.trace.layers)
    logits = {}
    for step, chunks in enumerate(zip(*map(_chunks, _PROMPTS, _CHUNK_LENS), strict=True)):
        batch = run.next_batch(*chunks)
        if model.tier is Tier.PAGED:
            caches = model.stand_ins(batch, run.pool)
            hidden_states = model.run_backbone(batch.input_ids, caches, ForwardContext())
            run.pool.storage.submit(
                rows := model.compute_logits(hidden_states, batch.logits_indices)
            )
        else:
            caches, rows = [], run.logits(batch)
        for row, span in enumerate(batch.spans):
            logits[span.schedule_order, step] = rows[row]
    for index, (layer, cache) in enumerate(zip(layers, caches, strict=False)):
        if isinstance(layer, AttentionLayer) and isinstance(cache, PagedCache):
            layers[index] = _as_attended(layer, cache)
    return mx.stack([logits[key] for key in sorted(logits)]), layers


def _as_attended(layer: AttentionLayer, cache: PagedCache) -> AttentionLayer:
    """Return the layer with the window and the attention variants that the model used on it."""
    # The probe is too short to show these three faults as a difference in the logits.
    if not cache.attn_variants:
        raise UnsupportedModel("it caches keys for something other than attention")
    if layer.attention_chunk_size:
        raise UnsupportedModel("it attends in chunks")
    if not shaders_support(layer.layout):
        raise UnsupportedModel(f"the shaders do not take heads of {layer.layout}")
    # A model may cache every token and apply its window only through the mask.
    windows = [attn_params.sliding_window for attn_params in cache.attn_variants]
    window = max(windows) if all(windows) else 0
    return replace(layer, sliding_window=window, attn_variants=frozenset(cache.attn_variants))
