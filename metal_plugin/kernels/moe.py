"""The router and the experts of a mixture of experts, for the few rows of a decode step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.shaders import Launch, Launcher, Template
from metal_plugin.kernels.tuning import ROW_CLASSES

MAX_EXPERTS = 1024  # route.metal holds a row's scores in registers.
MAX_TOP_K = 16  # experts_down.metal has a SIMD group for each chosen expert in a threadgroup.
_ROWS = 4  # This is ROWS in matvec.metal.
ROWS_PER_LOAD = 4  # Up to this many rows that chose an expert share one load of its weights.


class Routing(NamedTuple):
    """How a router's logits choose experts. route.metal describes the last two fields."""

    num_experts: int
    top_k: int
    dtype: mx.Dtype
    softmax_first: bool
    normalize: bool


class MatrixFormat(NamedTuple):
    """The quantization of one projection of all the experts."""

    bits: int
    group_size: int
    mode: str
    has_bias: bool

    @property
    def is_supported(self) -> bool:
        return (self.mode, self.bits) in (("affine", 4), ("affine", 8), ("mxfp4", 4))


class ExpertFormat(NamedTuple):
    """The shapes and formats of a block's experts."""

    hidden_size: int
    intermediate_size: int
    top_k: int
    dtype: mx.Dtype
    up: MatrixFormat  # The gate projection has this format too.
    down: MatrixFormat
    # The (alpha, limit) of a clamped SwiGLU, or None for plain SwiGLU.
    clamp: tuple[float, float] | None
    has_shared: bool


class Matrix(NamedTuple):
    """One projection of all the experts, in the order in which the shaders take its arrays.

    Where a projection has no `biases` or no `bias`, its `scales` stand in, and are not read.
    """

    words: mx.array
    scales: mx.array
    biases: mx.array
    bias: mx.array


class Experts(NamedTuple):
    layout: ExpertFormat
    gate: Matrix
    up: Matrix
    down: Matrix


class Moe:
    """The twins of route.metal, experts_up.metal and experts_down.metal."""

    def route(self, routing: Routing, logits: mx.array) -> Sequence[mx.array]:
        """Return the ids and the weights of each row's experts, best first, as [rows, 1, top_k]."""
        scores = mx.softmax(logits, axis=-1, precise=True) if routing.softmax_first else logits
        expert_ids = mx.argsort(scores, axis=-1)[..., ::-1][..., : routing.top_k]
        weights = mx.take_along_axis(scores, expert_ids, axis=-1).astype(mx.float32)
        if not routing.softmax_first:
            weights = mx.softmax(weights, axis=-1)
        elif routing.normalize:
            weights /= weights.sum(axis=-1, keepdims=True)
        return expert_ids, weights.astype(routing.dtype)

    def run_experts(
        self,
        experts: Experts,
        x: mx.array,
        expert_ids: mx.array,
        weights: mx.array,
        shared: Sequence[mx.array] = (),
    ) -> mx.array:
        """Return the weighted sum of the chosen experts' outputs for `x`, [rows, 1, hidden_size].

        `shared` has a shared expert's output and its gate, if the layout has such an expert.
        """
        layout, inputs = experts.layout, x.astype(mx.float32)[..., None, None, :]
        gate = _project(experts.gate, layout.up, inputs, expert_ids)
        up = _project(experts.up, layout.up, inputs, expert_ids)
        alpha = 1.0
        if layout.clamp:
            alpha, limit = layout.clamp
            gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit) + 1
        activated = up * gate * mx.sigmoid(alpha * gate)
        outputs = _project(experts.down, layout.down, activated, expert_ids).squeeze(-2)
        output = (outputs * weights[..., None]).sum(axis=-2)
        if layout.has_shared:
            output += shared[0] * mx.sigmoid(shared[1].astype(mx.float32))
        return output.astype(layout.dtype)


def _project(matrix: Matrix, layout: MatrixFormat, x: mx.array, expert_ids: mx.array) -> mx.array:
    """Multiply `x` by the chosen experts' matrices, in float32."""
    # Only the chosen experts are taken, since MLX would widen the scales of all it is given.
    words, scales, biases, bias = (array[expert_ids] for array in matrix)
    output = mx.quantized_matmul(
        x,
        words,
        scales,
        biases if layout.mode == "affine" else None,
        group_size=layout.group_size,
        bits=layout.bits,
        mode=layout.mode,
    )
    return output + bias[..., None, :] if layout.has_bias else output


class ShaderMoe(Moe):
    """Routes in one launch, and runs the experts in two."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def route(self, routing: Routing, logits: mx.array) -> Sequence[mx.array]:
        return self._launcher.off_slab(_route_launch(routing, logits.shape[0]), logits)

    def run_experts(
        self,
        experts: Experts,
        x: mx.array,
        expert_ids: mx.array,
        weights: mx.array,
        shared: Sequence[mx.array] = (),
    ) -> mx.array:
        up, down, clamp_params, num_rows = _expert_launches(experts.layout, x.shape[0])
        launch = self._launcher.off_slab
        (activated,) = launch(up, x, expert_ids, clamp_params, *experts.gate, *experts.up, num_rows)
        inputs = (activated, expert_ids, weights, *(shared or (x, x)), *experts.down, num_rows)
        return launch(down, *inputs)[0]


@functools.cache
def _route_launch(routing: Routing, num_rows: int) -> Launch:
    template: Template = [
        ("T", routing.dtype),
        ("EXPERTS", routing.num_experts),
        ("TOP_K", routing.top_k),
        ("SOFTMAX_FIRST", routing.softmax_first),
        ("NORMALIZE", routing.normalize or not routing.softmax_first),
    ]
    shape = (num_rows, 1, routing.top_k)
    outputs = [(shape, mx.uint32), (shape, routing.dtype)]
    return Launch("route", None, template, (32, num_rows, 1), outputs)


@functools.cache
def _expert_launches(
    layout: ExpertFormat, num_rows: int
) -> tuple[Launch, Launch, mx.array, mx.array]:
    """Return the launches of experts_up.metal and experts_down.metal, and two of their inputs."""
    assert num_rows <= ROW_CLASSES[-1]
    hidden_size, intermediate_size, top_k = layout[:3]

    def template(matrix: MatrixFormat) -> Template:
        return [
            ("T", layout.dtype),
            ("HIDDEN", hidden_size),
            ("INTERMEDIATE", intermediate_size),
            ("TOP_K", top_k),
            ("BITS", matrix.bits),
            ("GROUP", matrix.group_size),
            ("MXFP4", matrix.mode == "mxfp4"),
            ("HAS_BIAS", matrix.has_bias),
            ("MAX_ROWS", ROW_CLASSES[-1] if num_rows > 1 else 1),
            ("INPUTS", ROWS_PER_LOAD if num_rows > 1 else 1),
        ]

    up = Launch(
        "experts_up",
        None,
        [*template(layout.up), ("CLAMPED", layout.clamp is not None)],
        grid=(32, intermediate_size // _ROWS, num_rows * top_k),
        outputs=[((num_rows, top_k, intermediate_size), layout.dtype)],
        threadgroup=(32, 2, 1),
    )
    down = Launch(
        "experts_down",
        None,
        [*template(layout.down), ("HAS_SHARED", layout.has_shared)],
        grid=(32 * top_k, hidden_size // _ROWS, 1),
        outputs=[((num_rows, 1, hidden_size), layout.dtype)],
        threadgroup=(32 * top_k, 1, 1),
    )
    return up, down, mx.array(layout.clamp or (1.0, 0.0)), mx.array([num_rows])
