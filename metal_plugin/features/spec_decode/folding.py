"""Keeps the tapes of the fused gated delta layers from one step to the next.

Until its accepted drafts are folded, a request's state in the pool is behind by those tokens. The
next step's own launches fold them. Where that cannot be, a flush does, in one launch a layer.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import mlx.core as mx

from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache.layers import Layer, StateLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.delta_layer import projected_width
from metal_plugin.kernels.interface import States
from metal_plugin.kernels.metadata import DeltaSpan, DeltaSpans, StateIndices
from metal_plugin.kernels.selfcheck.fused import check_delta_layer
from metal_plugin.layers.folding import Folding, Tapes, can_fold
from metal_plugin.log import logger
from metal_plugin.models.comparison import DummyRun, Reference, dummy_token_ids
from metal_plugin.models.seam import DecoderModel

_TRIAL_LEN = 4  # The longest span of the trial at load.


class _Accepted(NamedTuple):
    """One request's accepted drafts, which its stored state does not have yet."""

    rows: range  # Their rows in the tapes.
    span: Span  # The span that they were part of. Drafts stay in the block of its first token.


class TapeKeeper:
    """Holds the latest step's tapes, for as long as a request has drafts to fold from them."""

    def __init__(self, max_len: int) -> None:
        self._max_len = max_len
        self._accepted: dict[str, _Accepted] = {}
        self._tapes: Tapes = {}
        # Sleep frees the pool, and with it the states that the tapes belong to.
        self._pool: Callable[[], KVPool | None] = lambda: None

    def begin_step(
        self, batch: InputBatch, req_ids: Sequence[str], num_drafts: Mapping[int, int]
    ) -> Folding | None:
        """Return the step's record, if it needs one. `req_ids` and `num_drafts` are by span."""
        if not (num_drafts or self._accepted):
            return None
        short = {
            req_id: index
            for index, req_id in enumerate(req_ids)
            if can_fold(batch.spans[index], self._max_len)
        }
        self.flush(self._accepted.keys() - short.keys())
        rows = {short[req_id]: accepted.rows for req_id, accepted in self._accepted.items()}
        tapes, self._tapes, self._accepted = self._tapes, {}, {}
        return (
            Folding(batch, self._max_len, num_drafts, rows, tapes) if num_drafts or rows else None
        )

    def end_step(
        self,
        folding: Folding,
        batch: InputBatch,
        req_ids: Sequence[str],
        num_accepted: Mapping[int, int],
        pool: KVPool,
    ) -> None:
        """Note how many drafts each span with drafts had accepted, and flush at a block's end."""
        self._accepted = {
            req_ids[index]: _Accepted(folding.draft_rows[index][:count], batch.spans[index])
            for index, count in num_accepted.items()
            if count
        }
        self._tapes, self._pool = folding.close(), weakref.ref(pool)
        # The prefix cache may take a full block's state as soon as the scheduler has the tokens.
        layers = zip(pool.stores, pool.groups, strict=True)
        block_sizes = {pool.block_sizes[group] for s, group in layers if id(s) in self._tapes}
        self.flush(
            req_id
            for req_id, (rows, span) in self._accepted.items()
            if any((span.num_computed_tokens + 1 + len(rows)) % size == 0 for size in block_sizes)
        )

    def flush(self, req_ids: Iterable[str]) -> None:
        """Bring the stored states of these requests up to date. Any of them may be unknown."""
        flushed = [self._accepted.pop(req_id) for req_id in [*req_ids] if req_id in self._accepted]
        if (pool := self._pool()) is None:
            self._accepted.clear()
        elif flushed:
            _flush(flushed, self._tapes, pool)
        if not self._accepted:
            self._tapes = {}

    def discard(self, req_id: str) -> None:
        """Forget the drafts of a request whose state nothing will read again."""
        self._accepted.pop(req_id, None)
        self.flush(())


def _flush(flushed: Sequence[_Accepted], tapes: Tapes, pool: KVPool) -> None:
    """Run the accepted rows of the tapes as new tokens, whose outputs nothing uses."""
    spans = DeltaSpans([DeltaSpan(rows.start, len(rows)) for rows, _ in flushed])
    state_indices = []
    for group, size in enumerate(pool.block_sizes):
        blocks = [s.block_tables[group].item(s.num_computed_tokens // size) for _, s in flushed]
        state_indices.append(StateIndices(blocks, blocks))
    for store, group in zip(pool.stores, pool.groups, strict=True):
        if id(store) in tapes:
            rows, weights = tapes[id(store)]
            cast(States, store).delta_layer(state_indices[group], spans, rows, rows, weights)
    pool.storage.submit()


def max_folded_len(layers: Sequence[Layer]) -> int:
    """Return the longest span with drafts that the layers which fold take, or 0 if none folds."""
    lengths = (layer.max_fused_len for layer in layers if isinstance(layer, StateLayer))
    return min(filter(None, lengths), default=0)


def tape_bytes(layers: Sequence[Layer]) -> int:
    """Return the bytes of tape for each row of a step with drafts. Two steps' tapes overlap."""
    folding = [x.layout for x in layers if isinstance(x, StateLayer) and x.max_fused_len]
    return 2 * sum(projected_width(layout) * layout.dtypes[0].size for layout in folding)


def check_folding(model: DecoderModel) -> bool:
    """Return whether all the model's recurrent layers fold drafts. If not, none stays fused."""
    if model.findings.once("folds", partial(_folds, model)):
        return True
    model.layers = [
        replace(layer, max_fused_len=0) if isinstance(layer, StateLayer) else layer
        for layer in model.layers
    ]
    return False


def _folds(model: DecoderModel) -> bool:
    layers = {layer for layer in model.layers if isinstance(layer, StateLayer)}
    try:
        if all(layer.max_fused_len >= _TRIAL_LEN for layer in layers):
            _check(model, layers)
            return True
    except (RuntimeError, ValueError) as error:
        logger.warning(
            "Drafts are slower, since the fused gated delta layer failed its check. "
            "Please report this: %s",
            error,
        )
    return False


def _check(model: DecoderModel, layers: Iterable[StateLayer]) -> None:
    if (backend := selected_backend()) is not Backend.PORTABLE:
        for layer in layers:
            check_delta_layer(backend, layer.layout)
    reference = Reference(model.trace.backbone, partial(_trial, model, has_drafts=False))
    if reference.error(partial(_trial, model, has_drafts=True)) > reference.tolerance:
        raise ValueError("folding drafts changes the logits")


def _trial(model: DecoderModel, has_drafts: bool) -> mx.array:
    """Return the logits after five tokens, of which the second and the fourth may be drafts.

    The first draft comes before two rejected ones, and is folded. The second ends a block.
    """
    run, keeper = DummyRun(model), TapeKeeper(_TRIAL_LEN)
    token_ids = dummy_token_ids(model.module)
    # The comparison intercepts each projection, which it cannot do inside a compiled module.
    new_context = partial(ForwardContext, skip_compiled=True)
    for kept, rejected in ((token_ids[:2], token_ids[5:7]), (token_ids[2:4], [])):
        if not has_drafts:
            run.step(kept, new_context())
            continue
        batch, context = run.next_batch(kept + rejected), new_context()
        folding = keeper.begin_step(batch, [""], {0: 1 + len(rejected)})
        assert folding is not None
        context.set_input(Folding, folding)
        run.logits(batch, context)
        keeper.end_step(folding, batch, [""], {0: 1}, run.pool)
        run.num_computed_tokens[0] -= len(rejected)
    return run.step(token_ids[4:5], new_context())
