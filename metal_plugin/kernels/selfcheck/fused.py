"""The start-up check of the fused kernels, which run only where the tuner has chosen them."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.kernels.delta_layer import max_fused_len, projected_width
from metal_plugin.kernels.interface import DeltaWeights, StateFormat, States
from metal_plugin.kernels.metadata import DeltaSpan, DeltaSpans, StateIndices
from metal_plugin.kernels.moe import ExpertFormat, Experts, Matrix, MatrixFormat, Moe, Routing
from metal_plugin.kernels.selfcheck.compare import Step, compare_steps, random_array, require_close
from metal_plugin.kernels.selfcheck.states import StateSteps, make_states
from metal_plugin.kernels.storage import make_storage

# MLX compiles a kernel anew when an input reaches 8 elements, so these rows cover every variant.
_NUM_ROWS = (1, 2, 8)


def check_delta_layer(backend: Backend, layout: StateFormat, page_bytes: int = 0) -> float:
    """Check delta_layer.metal. Return its largest relative error, or raise `KernelMismatch`."""
    make, rng = StateSteps(layout), np.random.default_rng(1)
    (num_held, num_channels), (num_heads, value_size, _) = layout.shapes
    # Decays are well away from 0 and 1, and the norm's eps is large enough to matter.
    a_log, dt_bias = rng.uniform(-1.5, 0, num_heads), rng.uniform(-1, 1, num_heads)
    constants = np.concatenate([a_log, dt_bias, rng.uniform(0.5, 1.5, value_size), [1e-3]])
    taps = random_array(rng, (num_channels, num_held + 1), mx.float32)
    weights = DeltaWeights(taps, mx.array(constants.astype(np.float32)))

    width, longest = projected_width(layout), max_fused_len(layout)
    tape = random_array(rng, (longest + 2, 1, width), layout.dtypes[0])

    def run(state_indices: StateIndices, *spans: DeltaSpan) -> Step[States]:
        num_rows = sum(span.query_len for span in spans)
        inputs = (DeltaSpans(spans), random_array(rng, (num_rows, 1, width), tape.dtype), tape)
        return Step(
            "the fused gated delta layer",
            lambda cache: [cache.store.delta_layer(state_indices, *inputs, weights)],
        )

    short, most = min(2, longest), longest - 1
    steps = [
        make.write([0, 1, 3, 5, 6]),
        run(StateIndices([1], [1]), DeltaSpan(0, 1)),
        run(
            StateIndices([-1, 3, 1, 5, 6], [2, 4, -1, 5, 6]),
            # These sequences start from zeros, move to another block, and discard their state.
            *(DeltaSpan(index * short, short) for index in range(3)),
            # These fold rows of the tape: one before a decode, and the most before the most drafts.
            DeltaSpan(3 * short, 1, 0, tape_row=1, num_folded=min(1, most)),
            DeltaSpan(3 * short + 1, longest, most, tape_row=3, num_folded=most),
        ),
        make.read([0, 1, 3, 4, 5], [0, 1]),
        make.read([2, 6], [0, 1]),  # These states are far smaller than the others.
    ]
    cache, twin = (make_states(name, layout, 7, page_bytes) for name in (backend, Backend.PORTABLE))
    return compare_steps(backend, steps, cache, twin, str(layout))


def check_router(backend: Backend, routing: Routing) -> float:
    """Check route.metal. Return its largest relative error, or raise `KernelMismatch`."""
    moe, rng, errors = make_storage(backend, 0).moe, np.random.default_rng(0), []
    for num_rows in _NUM_ROWS:
        # The logits come in equal pairs but for the largest, so there is a tie for the last place
        # if `top_k` is even. They would overflow if the largest were not subtracted.
        levels = 100 - 0.5 * (np.arange(1, routing.num_experts + 1) // 2)
        rows = [rng.permutation(levels) for _ in range(num_rows)]
        rows[0] = levels[::-1]  # This row chooses the last experts.
        logits = mx.array(np.array(rows, np.float32)[:, None]).astype(routing.dtype)
        results, expected = (_dense(side, routing, logits) for side in (moe, Moe()))
        errors.append(require_close([results], [expected], f"routing {num_rows} rows by {routing}"))
    return max(errors)


def _dense(moe: Moe, routing: Routing, logits: mx.array) -> mx.array:
    """Return each row's weight for every expert, which is 0 unless the expert is chosen."""
    expert_ids, weights = moe.route(routing, logits)
    is_chosen = expert_ids[..., None] == mx.arange(routing.num_experts)
    return (is_chosen * weights[..., None].astype(mx.float32)).sum(axis=-2)


def check_experts(
    backend: Backend, layout: ExpertFormat, num_rows: Iterable[int] = _NUM_ROWS
) -> float:
    """Check the experts' two shaders. Return their largest error, or raise `KernelMismatch`."""
    moe, rng, errors = make_storage(backend, 0).moe, np.random.default_rng(0), []
    hidden_size, intermediate_size, top_k, dtype = layout[:4]
    # The gate and up projections' outputs are of about this size, so that many pass the clamp.
    size = layout.clamp[1] if layout.clamp else 2.0
    shape = (top_k + 1, intermediate_size, hidden_size)
    gate, up = (_random_matrix(rng, shape, layout.up, dtype, size, size) for _ in range(2))
    down_shape = (top_k + 1, hidden_size, intermediate_size)
    down = _random_matrix(rng, down_shape, layout.down, dtype, 2 / size**2, 1.0)
    experts = Experts(layout, gate, up, down)
    for count in num_rows:
        x, shared = (random_array(rng, (count, 1, hidden_size), dtype) for _ in range(2))
        choices = [rng.permutation(top_k + 1)[:top_k] for _ in range(count)]
        expert_ids = mx.array(np.array(choices, np.uint32)[:, None])
        weights = mx.softmax(0.5 * random_array(rng, (count, 1, top_k), dtype), axis=-1)
        shared_gate = mx.linspace(-0.5, 2, count).reshape(count, 1, 1).astype(dtype)
        inputs = (x, expert_ids, weights, [shared, shared_gate] if layout.has_shared else [])
        results, expected = (side.run_experts(experts, *inputs) for side in (moe, Moe()))
        errors.append(require_close([results], [expected], f"{count} rows of {layout}"))
    return max(errors)


def _random_matrix(
    rng: np.random.Generator,
    shape: tuple[int, int, int],
    layout: MatrixFormat,
    dtype: mx.Dtype,
    gain: float,
    bias_size: float,
) -> Matrix:
    """Return random codes, with scales that multiply an input's size by about `gain`."""
    *rows, size = shape
    key = mx.random.key(int(rng.integers(2**31)))
    halves = mx.random.randint(0, 2**16, (*rows, size * layout.bits // 16), mx.uint16, key=key)
    spread = rng.uniform(0.5, 1.5, (*rows, size // layout.group_size)) * gain / size**0.5
    if layout.mode == "mxfp4":  # Random codes have a root mean square of about 3.
        scales = biases = mx.array(np.rint(127 + np.log2(spread / 3)).astype(np.uint8))
    else:
        max_code = 2**layout.bits - 1
        scales = mx.array((spread * 12**0.5 / max_code).astype(np.float32)).astype(dtype)
        biases = -max_code / 2 * scales
    bias = bias_size * random_array(rng, rows, dtype) if layout.has_bias else scales
    return Matrix(halves.view(mx.uint32), scales, biases, bias)
