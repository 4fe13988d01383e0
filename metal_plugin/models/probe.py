"""The probe: it picks a model's tier at load, by comparing the seam with the model's own caches."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.forward_context import ForwardContext
from metal_plugin.kernels.attention import shaders_support
from metal_plugin.layers.attention import PagedCache
from metal_plugin.log import logger
from metal_plugin.models.comparison import DummyRun, Reference, dummy_token_ids
from metal_plugin.models.findings import Findings
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.models.sources import VlmText
from metal_plugin.models.tracing import SavedTrace, UnsupportedModel, trace_model
from metal_plugin.options import AUTO_TIER, TIER

# The lengths of each prompt's chunks. The three steps are ragged prefills, a decode beside a
# prefill, and two decodes.
_CHUNK_LENS = ((3, 1, 1), (2, 3, 1))
# Many models have one algorithm for a prompt and another for a single token, so the check for
# causality allows this many times the usual error.
_STEPWISE_FACTOR = 5


def whole_model(module: nn.Module) -> DecoderModel:
    """Trace all of a module's layers, and put the seam into it."""
    return DecoderModel(module, trace_model(module))


def probe_once(
    module: nn.Module, findings: Findings, probe: Callable[[nn.Module], DecoderModel]
) -> DecoderModel:
    """Return what `probe` makes of a whole model, which runs only if `findings` do not say."""
    if "probe" in findings:
        saved, tier, layers = findings["probe"]
        # A compiled function would compute a lazy constant, such as a RoPE's, in each of its calls.
        mx.eval(module)
        model = DecoderModel(module, saved.restore(module))
        model.tier, model.layers = tier, list(layers)
    else:
        model = probe(module)
        findings["probe"] = SavedTrace(model.trace, module), model.tier, list(model.layers)
    model.findings = findings
    return model


def probe_model(
    module: nn.Module,
    name: str,
    dtype: mx.Dtype,
    make_model: Callable[[nn.Module], DecoderModel] = whole_model,
    max_over_ranks: Callable[[float], float] = float,
    tier_option: str | None = None,
) -> DecoderModel:
    """Return the model on the fastest tier that reproduces it, or raise if none does.

    Errors go through `max_over_ranks`, so that all the workers of one model choose the same tier.
    `tier_option` is the user's `model_tier`, or None for a model to which that does not apply. A
    tier that it names is taken whatever its logits are, provided that the model runs on it.
    """
    try:
        model = make_model(module)
        reference = Reference(model.trace.backbone, partial(_reference_logits, module), dtype=dtype)
        if not mx.isfinite(reference.logits).all():
            raise UnsupportedModel(
                "its logits are not finite, even on its own caches; try another --dtype"
            )
    except Exception as error:
        raise UnsupportedModel(f"Cannot serve {name}: {str(error).rstrip('.')}.") from error

    forced = None if tier_option in (None, AUTO_TIER) else Tier(tier_option)
    failures, advice = [], ""
    for model.tier in [forced] if forced else Tier:
        layers = list(model.trace.layers)
        try:
            local_error = reference.error(partial(_seam_logits, model, layers))
            reason = f"its logits differ from those on its own caches by {local_error:.2g}"
        except Exception as error:  # An unmodified model can trip on a stand-in in any way.
            logger.debug("The %s tier failed", model.tier, exc_info=True)
            local_error, reason = math.inf, str(error).partition("\n")[0]
        worst = max_over_ranks(local_error)
        if worst <= reference.tolerance or (forced and worst < math.inf):
            model.layers = [_on_tier(layer, model.tier) for layer in layers]
            break
        failures.append(f"{model.tier}: {'on another rank' if worst > local_error else reason}")
        if tier_option and worst < math.inf:
            advice = advice or how_to_force(model.tier)
    else:
        if forced:
            raise UnsupportedModel(
                f"Cannot serve {name} on the tier that {TIER} names ({failures[0]}). Take {TIER} "
                "out of --additional-config."
            )
        raise UnsupportedModel(
            f"Cannot serve {name}: no tier reproduces it ({'; '.join(failures)}).{advice}"
        )
    if worst > reference.tolerance:
        logger.warning(
            "Serving %s on the %s tier because %s says so, and its answers may be wrong. The "
            "probe's error is %.2g, where it accepts up to %.2g.",
            *(name, forced, TIER, worst, reference.tolerance),
        )
        return model
    logger.info("%s passed the probe on the %s tier", name, model.tier)
    if failures:
        logger.warning("That is the slower tier. The other failed (%s).%s", failures[0], advice)
    return model


def check_causal(model: DecoderModel, name: str, tier_option: str = AUTO_TIER) -> None:
    """Refuse a model from mlx-vlm whose tokens look ahead, unless the user has named a tier.

    The probe cannot see that fault, because it cuts a prompt into the same chunks on both sides.
    """
    if not isinstance(module := model.module, VlmText):
        return
    token_ids, run = dummy_token_ids(module)[:6], DummyRun(model)
    reference = Reference(
        model.trace.backbone, lambda: module(mx.array([token_ids]), cache=module.make_cache())[0]
    )
    error = reference.error(lambda: mx.concatenate([run.step([token]) for token in token_ids]))
    if error <= _STEPWISE_FACTOR * reference.tolerance:
        return
    fault = (
        f"its logits change by {error:.2g} when a prompt comes token by token, and vLLM may split "
        "one anywhere"
    )
    if tier_option == AUTO_TIER:
        raise UnsupportedModel(
            f"Cannot serve {name}: {fault}. Choose another model.{how_to_force(model.tier)}"
        )
    logger.warning("Serving %s because %s is set, although %s.", name, TIER, fault)


def how_to_force(tier: Tier) -> str:
    """Return the sentence, with a space before it, that tells a user how to overrule the probe."""
    return (
        f" To use the {tier} tier anyway, at the risk of wrong answers, pass "
        f"--additional-config '{json.dumps({TIER: tier})}'."
    )


def _prompt_chunks(module: nn.Module) -> list[list[list[int]]]:
    """Return the token ids of each chunk of each prompt."""
    token_ids = iter(dummy_token_ids(module))
    return [[list(islice(token_ids, length)) for length in lengths] for lengths in _CHUNK_LENS]


def _reference_logits(module: nn.Module) -> mx.array:
    """Run one prompt after the other on the model's own caches. Each chunk gives a row."""
    logits = []
    for chunks in _prompt_chunks(module):
        cache = make_prompt_cache(module)
        logits += [module(mx.array([chunk]), cache=cache)[0, -1] for chunk in chunks]
    return mx.stack(logits)


def _seam_logits(model: DecoderModel, layers: list[Layer]) -> mx.array:
    """Return the logits that `_reference_logits` does, but from packed steps on the model's tier.

    It also completes each of the model's `layers` with how the model attended to it.
    """
    run = DummyRun(model, num_seqs=len(_CHUNK_LENS), max_len=8)
    logits = {}
    for step, chunks in enumerate(zip(*_prompt_chunks(model.module), strict=True)):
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
        layers[index] = _as_attended(layer, cache)
    return mx.stack([logits[key] for key in sorted(logits)])


def assume_paged(model: DecoderModel) -> None:
    """Complete a sketch's layers as the probe would on the paged tier. Nothing is evaluated."""
    run = DummyRun(model)
    caches = model.stand_ins(batch := run.next_batch([1, 2]), run.pool)
    model.run_backbone(batch.input_ids, caches, ForwardContext())
    model.layers = [
        _as_attended(layer, cache) for layer, cache in zip(model.layers, caches, strict=True)
    ]


def _on_tier(layer: Layer, tier: Tier) -> Layer:
    if isinstance(layer, AttentionLayer) or tier is Tier.PAGED:
        return layer
    return replace(layer, saves_checkpoints=False)


def _as_attended(layer: Layer, cache: object) -> Layer:
    """Return the layer with the window and the attention variants that the model used on it."""
    if not (isinstance(layer, AttentionLayer) and isinstance(cache, PagedCache)):
        return layer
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
