"""Checks every .metal file without a model, for the doctor and for reports."""

import mlx.core as mx

from metal_plugin.backend import Backend
from metal_plugin.kernels.interface import AttentionParams, DeltaRule, PageFormat, StateFormat
from metal_plugin.kernels.moe import ExpertFormat, MatrixFormat, Routing
from metal_plugin.kernels.selfcheck.fused import check_delta_layer, check_experts, check_router
from metal_plugin.kernels.selfcheck.pages import check_pages
from metal_plugin.kernels.selfcheck.states import check_states

_BLOCK_SIZE = 64
_ATTENTION = {
    "full attention": (PageFormat(2, 128, 128, mx.bfloat16), AttentionParams(8, 128**-0.5)),
    "sliding window, soft cap and sinks": (
        PageFormat(2, 256, 256, mx.bfloat16),
        AttentionParams(2, 256**-0.5, sliding_window=128, soft_cap=50.0, has_sinks=True),
    ),
    "quantized cache": (PageFormat(2, 128, 128, mx.bfloat16, 4), AttentionParams(2, 128**-0.5)),
}
_DELTA_RULE = DeltaRule(
    array=1, key_heads=1, gates=1, dtypes=(*[mx.bfloat16] * 3, mx.float32, mx.bfloat16)
)
_STATE = StateFormat(((3, 512), (2, 128, 128)), (mx.bfloat16, mx.float32), _DELTA_RULE)
_FOUR_BITS = MatrixFormat(4, 64, "affine", has_bias=False)
_EXPERTS = ExpertFormat(256, 128, 8, mx.bfloat16, _FOUR_BITS, _FOUR_BITS, None, has_shared=True)


def check_every_shader(backend: Backend) -> dict[str, float]:
    """Compile and check every shader at common head sizes, on the Metal or the emulated backend.

    Return the largest relative error for each kind of layer. Raise if a shader fails to compile,
    and raise `KernelMismatch` if one disagrees with its twin.
    """
    errors = {
        name: check_pages(backend, layout, _BLOCK_SIZE, [attn_params])
        for name, (layout, attn_params) in _ATTENTION.items()
    }
    return errors | {
        "recurrent state": check_states(backend, _STATE),
        "fused gated delta layer": check_delta_layer(backend, _STATE),
        "fused router": check_router(backend, Routing(256, 8, mx.bfloat16, True, True)),
        "fused experts": check_experts(backend, _EXPERTS, num_rows=[1]),
    }
