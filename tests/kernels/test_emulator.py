"""The emulator runs kernels that are known to work on Apple GPUs, and rejects invalid Metal."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta

from metal_plugin.backend import Backend
from metal_plugin.kernels import shaders
from metal_plugin.kernels.emulator.compiler import ShaderError
from metal_plugin.kernels.emulator.kernel import EmulatedKernel
from metal_plugin.kernels.interface import AttentionParams, DeltaRule, PageFormat, StateFormat
from metal_plugin.kernels.jobs import PARTITION
from metal_plugin.kernels.moe import ExpertFormat, MatrixFormat
from metal_plugin.kernels.selfcheck.compare import KernelMismatch
from metal_plugin.kernels.selfcheck.fused import check_delta_layer, check_experts
from tests.support.backends import needs_emulator
from tests.support.pages import TOLERANCE, Contexts, attention, numpy_of

pytestmark = needs_emulator
MLX_KERNELS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
DTYPES = [mx.float32, mx.float16, mx.bfloat16]


def normal(seed, *shape):
    return mx.random.normal(shape, key=mx.random.key(seed))


def run(source, inputs=(), header="", threads=64, size=64, dtype=mx.float32):
    """Emulate a kernel whose inputs are named `a`, `b` and `c`, and return its output `out`."""
    names = list("abc"[: len(inputs)])
    kernel = EmulatedKernel(
        name="test",
        input_names=[*names, "unused"],
        output_names=["out"],
        source=source,
        header=header,
    )
    return kernel(
        inputs=[*inputs, mx.zeros(8)],
        grid=(threads, 1, 1),
        threadgroup=(64, 1, 1),
        output_shapes=[(size,)],
        output_dtypes=[dtype],
    )[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reproduces_mlx_sdpa_vector(dtype):
    text = (MLX_KERNELS / "sdpa_vector.h").read_text()
    text = text[: text.index("\ntemplate", text.index("void sdpa_vector("))]
    text = re.sub(r"\[\[function_constant\(\d+\)\]\];", "= 0;", text)
    limits = """#define METAL_FUNC inline
    template <typename U> struct Limits { static constexpr constant float finite_min = -3e38f; };
    """
    kernel = EmulatedKernel(
        name="sdpa",
        input_names=["q", "k", "v", "group", "n", "head_step", "key_step", "scale"],
        output_names=["out"],
        header=limits + text + "\n",
        source="""sdpa_vector<T, 64>(q, k, v, out, group, n, head_step, key_step, head_step,
            key_step, scale, nullptr, nullptr, n, n, n, nullptr, n, threadgroup_position_in_grid,
            threadgroups_per_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);""",
    )
    q, k, v = (normal(i, *s).astype(dtype) for i, s in enumerate([(6, 64), *[(2, 77, 64)] * 2]))
    (out,) = kernel(
        inputs=[q, k, v, 3, 77, mx.array(77 * 64, mx.uint64), mx.array(64, mx.uint64), 0.125],
        template=[("T", dtype)],
        grid=(1024 * 6, 1, 1),
        threadgroup=(1024, 1, 1),
        output_shapes=[(6, 64)],
        output_dtypes=[dtype],
    )
    keys, values = (numpy_of(x).swapaxes(0, 1) for x in (k, v))
    expected = attention(numpy_of(q)[None], keys, values, 76, AttentionParams(6, 0.125), None)[0]
    np.testing.assert_allclose(numpy_of(out), expected, atol=TOLERANCE[dtype] / 10)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_reproduces_mlx_lm_gated_delta(monkeypatch, dtype, packed):
    with monkeypatch.context() as patch:
        patch.setattr(mx.metal, "is_available", lambda: True)
        patch.setattr(mx.fast, "metal_kernel", EmulatedKernel)
        plain = gated_delta._make_gated_delta_kernel()
        fast = gated_delta._make_gated_delta_packed_kernel()
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel", None if packed else plain)
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel_packed", fast if packed else None)
    q, k = ((normal(i, 2, 5, 2, 128) / 11).astype(dtype) for i in range(2))
    v, beta = normal(2, 2, 5, 4, 32).astype(dtype), mx.sigmoid(normal(3, 2, 5, 4)).astype(dtype)
    inputs = (q, k, v, mx.sigmoid(normal(4, 2, 5, 4)), beta, normal(5, 2, 4, 32, 128))
    actual = gated_delta._gated_delta_kernel_impl(*inputs, None, allow_packed=packed)
    expected = gated_delta.gated_delta_ops(*(x.astype(mx.float32) for x in inputs))
    for emulated, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            numpy_of(emulated), numpy_of(reference), atol=TOLERANCE[dtype] / 3
        )


def test_matrix_lanes_are_laid_out_as_in_mlx():
    """The shaders and the emulator assign 8x8 matrix elements to lanes as MLX's `get_coord` does.

    MLX's attention relies on that layout on real GPUs, which is the evidence that it is right.
    """
    text = (MLX_KERNELS / "steel/attn/mma.h").read_text()
    coordinates = re.search(r"const short qid = .*?const short fn = .*?;", text, re.DOTALL)[0]
    source = f"""const int simd_lane_id = int(thread_index_in_simdgroup);
        {coordinates}
        const int at = fm * 8 + fn;
        const float2 d = multiply_add(
            float2(a[at], a[at + 1]), float2(b[at], b[at + 1]), float2(c[at], c[at + 1]));
        const int ours = fragment_row(simd_lane_id) * 8 + fragment_column(simd_lane_id);
        out[ours] = d.x;
        out[ours + 1] = d.y;"""
    a, b, c = (normal(seed, 8, 8) for seed in range(3))
    out = run(source, [a, b, c], shaders.source("common"), threads=32)
    np.testing.assert_allclose(np.array(out).reshape(8, 8), np.array(a @ b + c), atol=1e-5)


def test_a_partial_simd_group_sums_only_its_own_lanes():
    out = run("out[thread_position_in_grid.x] = simd_sum(1.0f);", threads=104, size=104)
    assert out.tolist() == [32] * 96 + [8] * 8


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
INDEX = "int i = int(thread_position_in_grid.x);"
# Each case is the body of an invalid kernel and a pattern that its error message must match.
INVALID = {
    "pointer without a space": ("const float* p = a; out[0] = p[0];", "no address space"),
    "local pointer without one": ("float x[2] = {}; float* p = x; out[0] = p[0];", "no address"),
    "device as threadgroup": ("threadgroup float* p = out; p[0] = 1;", "__local.*__global"),
    "cast between spaces": ("out[0] = *(const thread float*)a;", "not allowed|address space"),
    "small input as device": ("const device float* p = b; out[0] = p[0];", "__global.*__constant"),
    "float to bfloat": ("bfloat x = a[0]; out[0] = x;", "no viable conversion"),
    "bfloat to half": ("half x = bfloat(a[0]); out[0] = x;", "deleted"),
    "half4 to float4": ("float4 x = half4(half(1)); out[0] = x.x;", "no viable conversion"),
    "mixed max": ("out[0] = max(1, 2u);", "no matching function"),
    "double": ("double x = 1; out[0] = x;", "no `double`"),
    "long long": ("long long x = 1; out[0] = x;", "no `long long`"),
    "libm": ("out[0] = expf(1.0f);", "undeclared"),
    "variable length": ("float x[int(a[0])]; out[0] = 1;", "not a constant"),
    "reserved name": ("int kernel = 1; out[0] = kernel;", "expected"),
    "threadgroup memory": ("threadgroup float x[4097]; x[0] = 1; out[0] = x[0];", "16 KB"),
    "barrier for one group": (f"{INDEX} if (i < 32) {BARRIER}", "only some threads"),
    "barrier for some lanes": (f"{INDEX} if (i % 2) {BARRIER}", "only some threads"),
    "array overrun": (f"{INDEX} threadgroup float x[8]; x[i] = 1;", "out of bounds"),
    "output overrun": (f"{INDEX} out[i + 1] = 1;", "past the end"),
    "overflow": (f"{INDEX} out[i] = i * 2000000000;", "overflows"),
    "misaligned": (f"{INDEX} out[i] = ((const device float4*)(a + i % 2))->x;", "misaligned"),
}


@pytest.mark.parametrize("case", INVALID)
def test_rejects_invalid_metal(case):
    source, message = INVALID[case]
    with pytest.raises(ShaderError, match=message):
        run(source, [mx.ones(8), mx.ones(7)])


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("float helper() { threadgroup float x[4]; return x[0]; }\n", "only a kernel"),
        ("float helper(float& x) { return x; }\n", "no address space"),
        ("int counter = 0;\n", "must be `constant`"),
    ],
)
def test_rejects_invalid_helpers(header, message):
    with pytest.raises(ShaderError, match=message):
        run("out[0] = 1;", header=header)


def test_accepts_the_valid_neighbours():
    """The valid counterparts of the cases in `INVALID` compile and run."""
    source = f"""{INDEX} threadgroup float x[4096];
        const device float* p = a; const constant float* q = b;
        x[i] = p[0] + q[0] + i; {BARRIER} out[i] = bfloat(x[63 - i]);"""
    out = run(source, [mx.ones(8), mx.ones(7)], dtype=mx.bfloat16)
    assert out.tolist() == list(range(65, 1, -1))


BARRIERS = [
    (path.stem, match.start())
    for path in sorted(Path(shaders.__file__).parent.glob("*.metal"))
    for match in re.finditer(r"\w+_barrier\(", shaders.source(path.stem))
]


_STATE = StateFormat(
    ((3, 128), (2, 32, 32)), (mx.float32,) * 2, DeltaRule(1, 1, 1, (mx.float32,) * 5)
)
_MATRIX = MatrixFormat(4, 32, "affine", has_bias=False)
_EXPERTS = ExpertFormat(64, 32, 2, mx.float32, _MATRIX, _MATRIX, None, has_shared=False)
FUSED_CHECKS = {
    "delta_layer": lambda backend: check_delta_layer(backend, _STATE),
    "experts_down": lambda backend: check_experts(backend, _EXPERTS, num_rows=[1]),
}


@pytest.mark.parametrize(("name", "offset"), BARRIERS)
def test_removing_any_barrier_gives_a_wrong_answer(monkeypatch, name, offset):
    def error():
        shaders._kernel.cache_clear()
        if name in FUSED_CHECKS:
            try:
                return FUSED_CHECKS[name](Backend.EMULATED)
            except KernelMismatch:
                return np.nan
        layout, extent = PageFormat(3, 64, 64, mx.float32), (2 * PARTITION + 5, 1)
        if name == "attend_rows":  # Two SIMD groups divide a head of this size.
            layout, extent = PageFormat(1, 256, 256, mx.float32), (40, 2)
        contexts = Contexts(Backend.EMULATED, layout, 16, [extent], 0)
        return contexts.attention_error(AttentionParams(9, 0.125))

    original = shaders.source
    text = original(name)
    without = text[:offset] + text[text.index(";", offset) + 1 :]
    with monkeypatch.context() as patch:
        patch.setattr(shaders, "source", lambda n: without if n == name else original(n))
        broken = error()
    assert error() <= TOLERANCE[mx.float32]
    assert not broken <= 0.01  # The negation also accepts an error of NaN.
