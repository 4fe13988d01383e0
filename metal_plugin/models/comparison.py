"""Short runs of a model at load, and the comparison of their logits with a reference.

The probe, the speed-ups, prompt embeddings, rewinding and the check for causality each change how
a model is run. Each proves here that the logits stay the same.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeGuard, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from metal_plugin.arrays import named_parameters
from metal_plugin.backend import Backend
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, InputsEmbeds, Span
from metal_plugin.interception import ModuleCall, watching
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.models.interface import Model

_MIN_VOCAB_SIZE = 16
TOKEN_IDS = (3, 11, 5, 14, 7, 10, 2, 15, 6, 13, 9)  # They are distinct, and fit that vocabulary.
_MAX_TOKEN_STRIDE = 1000  # This keeps spread ids among a large vocabulary's common tokens.
_BLOCK_SIZE = 4
# How far rounding in each type can move one row of a projection's output, relative to its norm.
_ROUNDING = {mx.bfloat16: 3e-2, mx.float16: 1e-2, mx.float32: 1e-3}
# The largest `logits_error` that is accepted in each type. The coarsest type comes first.
_TOLERANCE = {mx.bfloat16: 5e-2, mx.float16: 2e-2, mx.float32: 2e-3}


class _OutputKey(NamedTuple):
    projection: int  # Its index among a reference's projections.
    size: int  # The length of a row. MLA multiplies by one matrix from either side.


_OnOutput = Callable[[_OutputKey, mx.array], mx.array]


class DummyRun:
    """A few short sequences that a model takes step by step, in a small pool of their own."""

    def __init__(
        self, model: Model, num_seqs: int = 1, max_len: int = 16, tuning: Tuning = UNTUNED
    ) -> None:
        self._model = model
        num_blocks = num_seqs * math.ceil(max_len / _BLOCK_SIZE)
        placements = [Placement(0, slab, 0) for slab in range(len(model.layers))]
        self.pool = KVPool(
            Backend.PORTABLE, 1 + num_blocks, [_BLOCK_SIZE], model.layers, placements, tuning
        )
        # The blocks descend and interleave, so that taking them for contiguous gives an error.
        self._block_tables = np.arange(num_blocks, 0, -1, dtype=np.int32).reshape(-1, num_seqs).T
        self.num_computed_tokens = [0] * num_seqs

    def next_batch(
        self,
        *chunks: Sequence[int],
        all_logits: bool = False,
        inputs_embeds: InputsEmbeds | None = None,
    ) -> InputBatch:
        """Return the batch that adds a chunk of tokens to each sequence.

        It asks for the logits of each chunk's last token, or with `all_logits` of every token.
        A span's `schedule_order` is the index of its sequence.
        """
        spans = [
            Span(self.num_computed_tokens[seq], len(chunk), [self._block_tables[seq]], seq)
            for seq, chunk in enumerate(chunks)
        ]
        spans.sort(key=lambda span: span.query_len)
        for span in spans:
            self.num_computed_tokens[span.schedule_order] += span.query_len
        token_ids = mx.array([token for span in spans for token in chunks[span.schedule_order]])
        num_logits = [span.query_len if all_logits else 1 for span in spans]
        return InputBatch.pack(spans, token_ids, num_logits, inputs_embeds)

    def logits(self, batch: InputBatch, context: ForwardContext | None = None) -> mx.array:
        """Run one step, and return its logits."""
        logits = self._model.logits(batch, self.pool, context)
        self.pool.storage.submit(logits)
        return logits

    def step(self, token_ids: Sequence[int], context: ForwardContext | None = None) -> mx.array:
        """Add tokens to the only sequence, and return the last one's logits in float32."""
        return self.logits(self.next_batch(token_ids), context).astype(mx.float32)


def dummy_token_ids(module: nn.Module) -> list[int]:
    """Return `TOKEN_IDS`, spread over the module's vocabulary.

    A real vocabulary starts with reserved tokens. Their embeddings are often untrained and all
    alike, and a model that mixed up such tokens would still give the right logits.
    """
    sizes = [
        inner.weight.shape[0]
        for inner in module.modules()
        if isinstance(inner, nn.Embedding | nn.QuantizedEmbedding)
    ]
    # The smallest table bounds the ids, whichever of them the tokens index.
    size = min((size for size in sizes if size >= _MIN_VOCAB_SIZE), default=_MIN_VOCAB_SIZE)
    stride = min(size // _MIN_VOCAB_SIZE, _MAX_TOKEN_STRIDE)
    return [token_id * stride for token_id in TOKEN_IDS]


class Reference:
    """The logits of one run of a model, with which other ways of running it are compared.

    Two correct runs differ, because a GPU picks its kernels, and so its order of summation, by the
    shape of the batch. In 16 bits the difference grows with each layer and sends tokens to other
    experts, until the logits are as far apart as a fault would put them.

    So the reference keeps each projection's output. In a compared run, a row of that output which
    is within rounding of a kept row is replaced by that row. Rounding errors then never add up,
    while a fault, which changes a row by more, goes on to the logits.
    """

    def __init__(
        self,
        backbone: nn.Module,
        run: Callable[[], mx.array],
        compiled: Iterable[nn.Module] = (),
        dtype: mx.Dtype | None = None,
    ) -> None:
        """Call `run`, which returns logits of shape [num_rows, vocab_size].

        `compiled` are the modules that a compared run will compile. Each counts as one projection,
        because an interceptor inside it would become part of its graph for good. `dtype` is the
        type that the model computes in, by default the coarsest among its weights.
        """
        dtypes = {weight.dtype for weight in named_parameters(backbone).values()}
        self._dtype = dtype or next(filter(dtypes.__contains__, _TOLERANCE), mx.float32)
        if self._dtype == mx.float32 and not _multiplies_in_full_float32():
            self._dtype = mx.float16  # Its mantissa is as long as that of such products.
        self.tolerance = _TOLERANCE[self._dtype]  # The largest `error` of a correct run.
        self._projections = _projections(backbone, list(compiled))
        outputs: defaultdict[_OutputKey, list[mx.array]] = defaultdict(list)

        def keep(key: _OutputKey, output: mx.array) -> mx.array:
            outputs[key].append(output.reshape(-1, key.size))
            return output

        self.logits = self._run(run, keep).astype(mx.float32)
        mx.eval(self.logits)
        self._kept_rows: dict[_OutputKey, mx.array] = {}
        while outputs:
            key, parts = outputs.popitem()
            # This fails for a projection that the model calls inside a compiled function.
            with suppress(RuntimeError, ValueError):
                mx.eval(rows := mx.concatenate(parts))
                self._kept_rows[key] = rows

    def error(self, run: Callable[[], mx.array]) -> float:
        """Return the `logits_error` of another run, without the part that rounding explains."""
        return logits_error(self._run(run, self._undo_rounding), self.logits, self._dtype)

    def _run(self, run: Callable[[], mx.array], on_output: _OnOutput) -> mx.array:
        with watching(
            (module, partial(_watch_projection, on_output, index, "weight" in module))
            for index, module in enumerate(self._projections)
        ):
            return run()

    def _undo_rounding(self, key: _OutputKey, output: mx.array) -> mx.array:
        """Replace each row of `output` by the nearest kept row, if only rounding separates them.

        Rows are matched by value, since each run lays out and orders its tokens in its own way.
        """
        if (kept := self._kept_rows.get(key)) is None:
            return output
        rows, kept = output.reshape(-1, key.size).astype(mx.float32), kept.astype(mx.float32)
        squared_norms = mx.square(kept).sum(axis=-1)
        indices = mx.argmin(squared_norms - 2 * rows @ kept.T, axis=-1)
        squared_distances = mx.square(rows - kept[indices]).sum(axis=-1)
        is_near = squared_distances <= _ROUNDING[self._dtype] ** 2 * squared_norms[indices]
        rows = mx.where(is_near[:, None], kept[indices], rows)
        return rows.astype(output.dtype).reshape(output.shape)


def _multiplies_in_full_float32() -> bool:
    """Return whether a product of float32 matrices keeps the whole mantissas of its inputs.

    From the M5 on, MLX keeps only 10 bits unless MLX_ENABLE_TF32 is 0. It still multiplies a
    single row exactly, so runs with different batches differ by far more than float32's rounding.
    """
    matrix = mx.full((128, 128), 1 + 2**-14, mx.float32)
    return bool(mx.array_equal(mx.matmul(matrix, mx.eye(128)), matrix))


def _projections(backbone: nn.Module, compiled: list[nn.Module]) -> list[nn.Module]:
    """Return the `compiled` modules, and the modules outside them that hold a weight matrix."""
    inside = {id(inner) for outer in compiled for inner in outer.modules() if inner is not outer}
    with_matrix = [
        module
        for module in backbone.modules()
        if isinstance(weight := module.get("weight"), mx.array) and weight.ndim > 1
    ]
    modules = {id(module): module for module in (*with_matrix, *compiled) if callable(module)}
    return [module for key, module in modules.items() if key not in inside]


def _watch_projection(
    on_output: _OnOutput,
    index: int,
    has_weight: bool,
    original: ModuleCall,
    *args: object,
    **kwargs: object,
) -> object:
    """Call a projection, and pass its output through `on_output`."""
    output = original(*args, **kwargs)
    if _is_float(output) and output.ndim and output.size:
        return on_output(_OutputKey(index, output.shape[-1]), output)
    if has_weight and isinstance(output, tuple) and args and _is_float(args[0]):
        # This is a router that returns its choice of experts, and not the scores behind it. With
        # scores in float32, rounding does not change that choice.
        precise = original(args[0].astype(mx.float32), *args[1:], **kwargs)
        return tree_map(lambda a, b: a.astype(b.dtype) if _is_float(b) else a, precise, output)
    return output


def _is_float(value: object) -> TypeGuard[mx.array]:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def logits_error(actual: mx.array, expected: mx.array, dtype: mx.Dtype = mx.float32) -> float:
    """Return the worst row's root-mean-square error, relative to the spread of that row's logits.

    `dtype` is the type that the model computes in, and a logit may be off by its last bit. In 16
    bits the second worst row is taken, in case rounding has sent one token to another expert. The
    result is infinite if a logit is not finite.
    """
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    excess = mx.maximum(mx.abs(actual - expected) - mx.finfo(dtype).eps * mx.abs(expected), 0)
    errors = mx.sqrt(mx.square(excess).mean(axis=-1)) / (expected.std(axis=-1) + 1e-9)
    if not (mx.isfinite(actual).all() and mx.isfinite(expected).all()):
        return math.inf
    return cast(float, mx.sort(errors)[-2 if dtype.size == 2 and len(errors) > 2 else -1].item())
