"""Loads the .metal files as MLX custom kernels, and orders the launches that touch a slab."""

import functools
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, Protocol, TypedDict, Unpack

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.interface import PageFormat

# The compile-time arguments of a kernel, as (name, value) pairs.
Template = list[tuple[str, int | bool | mx.Dtype]]


class KernelDefinition(TypedDict):
    """The arguments of `mx.fast.metal_kernel` that define a kernel."""

    name: str
    input_names: Sequence[str]
    output_names: Sequence[str]
    source: str
    header: NotRequired[str]


class LaunchOptions(TypedDict):
    """The arguments of a call of an MLX custom kernel, apart from its inputs."""

    template: NotRequired[Template]
    grid: tuple[int, int, int]  # The grid is counted in threads, not in threadgroups.
    threadgroup: tuple[int, int, int]
    output_shapes: list[tuple[int, ...]]
    output_dtypes: list[mx.Dtype]


class Kernel(Protocol):
    """A custom kernel, as `mx.fast.metal_kernel` returns it."""

    def __call__(
        self, *, inputs: Sequence[mx.array], **options: Unpack[LaunchOptions]
    ) -> list[mx.array]: ...


class Compiler(Hashable, Protocol):
    """Turns shader source into a kernel. It is `mx.fast.metal_kernel` or `EmulatedKernel`."""

    def __call__(self, **definition: Unpack[KernelDefinition]) -> Kernel: ...


class _Signature(NamedTuple):
    """The names of a shader's inputs and of its outputs, each separated by spaces."""

    inputs: str
    outputs: str = ""
    header: str = "common"  # The stem of the .metal file that is compiled in front of it.


# A kernel takes at most this much threadgroup memory. Metal allows twice as much, but its shader
# validation can double what a kernel takes.
THREADGROUP_BYTES = 16 * 1024
_FENCE = ((8,), mx.uint32)  # The shape and the dtype of a fence.
# The signature of each kernel. One that touches a slab also gets the inputs `slab` and `fence` and
# the output `next_fence`, ahead of those listed here.
_SIGNATURES = {
    "write": _Signature("keys values slot_mapping"),
    "quantize": _Signature("keys values slot_mapping"),
    "gather": _Signature("block_tables key_range", "keys values"),
    "attend": _Signature("queries keys values block_tables jobs attn_params sinks", "outputs lse"),
    "attend_rows": _Signature("queries block_tables jobs attn_params sinks", "outputs lse"),
    "merge": _Signature("partials lse merge_table", "outputs"),
    "read_state": _Signature("state_indices", "state"),
    "write_state": _Signature("state_indices state"),
    "delta": _Signature("state_indices query_len queries keys values gates betas", "outputs"),
    "delta_layer": _Signature(
        "state_indices spans projected tape taps constants", "outputs values"
    ),
    "copy": _Signature("pairs"),
    "route": _Signature("logits", "expert_ids weights", "matvec"),
    "experts_up": _Signature(
        "x expert_ids clamp_params gate_words gate_scales gate_biases gate_bias "
        "up_words up_scales up_biases up_bias num_rows",
        "outputs",
        "matvec",
    ),
    "experts_down": _Signature(
        "activated expert_ids weights shared shared_gate words scales biases bias num_rows",
        "outputs",
        "matvec",
    ),
}


def page_template(layout: PageFormat, block_size: int) -> Template:
    """Return the template arguments with which common.metal finds and decodes keys and values."""
    key_group_size, value_group_size = layout.quant_group_sizes
    return [
        ("T", layout.dtype),
        ("BLOCK", block_size),
        ("KV_HEADS", layout.num_kv_heads),
        ("KEY_SIZE", layout.head_size),
        ("VALUE_SIZE", layout.head_size_v),
        ("BITS", layout.bits),
        ("KEY_GROUP", key_group_size),
        ("VALUE_GROUP", value_group_size),
        ("ROW_BYTES", layout.row_bytes),
    ]


def source(name: str) -> str:
    """Return the text of `name`.metal without its comments and indentation.

    They are stripped because MLX copies and compares the whole text at every launch.
    """
    text = Path(__file__).with_name(f"{name}.metal").read_text(encoding="utf-8")
    return re.sub(r"(?m)^ +|//.*", "", text)


@functools.cache
def _kernel(compiler: Compiler, name: str, touches_slab: bool) -> Kernel:
    """Return the kernel whose body is `name`.metal."""
    inputs, outputs = _SIGNATURES[name].inputs.split(), _SIGNATURES[name].outputs.split()
    return compiler(
        name=f"paged_{name}",
        input_names=["slab", "fence", *inputs] if touches_slab else inputs,
        output_names=["next_fence", *outputs] if touches_slab else outputs,
        header=source(_SIGNATURES[name].header),
        source=source(name),
    )


class Slab:
    """Device memory that holds one page for every block id, `page_words` 32-bit words apart.

    Kernels are given only `start`, a view of the first 16 words, and index past its end. MLX
    ends a command buffer once it has bound some 40 million elements, so binding all of `memory`
    would end one at every kernel.

    No built-in MLX operation may read a slab. MLX does not see the kernels' in-place writes, so
    it cannot order a read after them.
    """

    def __init__(self, num_blocks: int, page_bytes: int) -> None:
        self.page_words = -(-page_bytes // 16) * 4  # Pages are aligned to 16 bytes.
        self.memory = mx.zeros((num_blocks, self.page_words), mx.uint32)
        # The view must be contiguous, or MLX would bind a copy instead of the slab's buffer.
        self.start = mx.as_strided(self.memory, (min(16, self.memory.size),), (1,))
        mx.eval(self.memory, self.start)

    @functools.cached_property
    def host(self) -> np.ndarray:
        """The slab's own bytes, by block id. A page is the host's while no kernel uses it."""
        return np.array(self.memory, copy=False).view(np.uint8)


class Launch:
    """Everything about a kernel launch except its inputs, so that a step's layers can share it.

    `name` is the stem of a .metal file. `page_words` is that of the slab which the kernel touches,
    or None if it touches none. `outputs` has the shape and dtype of each output but the fence.
    """

    def __init__(
        self,
        name: str,
        page_words: int | None,
        template: Template,
        grid: tuple[int, int, int],
        outputs: Sequence[tuple[tuple[int, ...], mx.Dtype]] = (),
        threadgroup: tuple[int, int, int] | None = None,
    ) -> None:
        if page_words is not None:
            template, outputs = [("PAGE_WORDS", page_words), *template], [_FENCE, *outputs]
        self.name = name
        self.options: LaunchOptions = {
            "template": template,
            "grid": grid,
            "threadgroup": threadgroup or (min(grid[0], 256), 1, 1),
            "output_shapes": [shape for shape, _ in outputs],
            "output_dtypes": [dtype for _, dtype in outputs],
        }


class Launcher:
    """Launches kernels, and keeps those that touch a slab in order by means of a fence.

    Kernels write to slabs in place, which MLX cannot see. So each one takes a small array, the
    latest fence, as a real input and outputs the next fence, which chains them in MLX's graph.
    MLX is lazy, so a write happens only once the fence after it is evaluated.
    """

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.fence = mx.zeros(*_FENCE)

    def on_slab(self, slab: Slab, launch: Launch, *inputs: mx.array) -> list[mx.array]:
        """Launch a kernel that reads or writes `slab`, and return its outputs but the fence."""
        kernel = _kernel(self._compiler, launch.name, True)
        self.fence, *outputs = kernel(inputs=[slab.start, self.fence, *inputs], **launch.options)
        return outputs

    def off_slab(self, launch: Launch, *inputs: mx.array) -> list[mx.array]:
        """Launch a kernel that touches no slab, and so needs no fence, and return its outputs."""
        return _kernel(self._compiler, launch.name, False)(inputs=inputs, **launch.options)
