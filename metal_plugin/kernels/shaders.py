"""Loads the .metal files and launches them, in order wherever they touch a slab."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from metal_plugin.kernels.interface import PageFormat

Template = list[tuple[str, Any]]
Compiler = Callable[..., Callable[..., list[mx.array]]]  # mx.fast.metal_kernel, or the emulator

_FENCE = ((8,), mx.uint32)
# Each file's inputs and outputs. All but `merge` also take `slab` and `fence`.
_SIGNATURES = {
    "write": ("keys values slots", ""),
    "quantize": ("keys values slots", ""),
    "gather": ("tables run", "keys values"),
    "attend": ("queries keys values tables jobs scoring sinks", "outputs weights"),
    "merge": ("partials weights parts", "outputs"),
    "read_state": ("moves", "state"),
    "write_state": ("moves state", ""),
    "delta": ("moves length queries keys values gates betas", "outputs"),
    "copy": ("pairs", ""),
}


def page_template(layout: PageFormat, block_size: int) -> Template:
    """What common.metal needs to find a row and read it."""
    key_group, value_group = layout.groups
    return [
        ("T", layout.dtype),
        ("BLOCK", block_size),
        ("KV_HEADS", layout.num_kv_heads),
        ("KEY_SIZE", layout.head_size),
        ("VALUE_SIZE", layout.head_size_v),
        ("BITS", layout.bits),
        ("KEY_GROUP", key_group),
        ("VALUE_GROUP", value_group),
        ("ROW_BYTES", layout.row_bytes),
    ]


def source(name: str) -> str:
    """Without comments or indentation, since MLX copies and compares the text at every launch."""
    text = Path(__file__).with_name(f"{name}.metal").read_text(encoding="utf-8")
    return re.sub(r"(?m)^ +|//.*", "", text)


@functools.cache
def _kernel(compiler: Compiler, name: str, touches_slab: bool) -> Callable[..., list[mx.array]]:
    inputs, outputs = (names.split() for names in _SIGNATURES[name])
    return compiler(
        name=f"paged_{name}",
        input_names=["slab", "fence", *inputs] if touches_slab else inputs,
        output_names=["next_fence", *outputs] if touches_slab else outputs,
        header=source("common"),
        source=source(name),
    )


class Slab:
    """Device memory for one page of every block id.

    Kernels get only `start`. MLX ends a command buffer once it has bound some 40 million
    elements, so binding all of a slab would end one at every kernel. No built-in operation
    may read a slab, since MLX cannot order it after the writes.
    """

    def __init__(self, num_blocks: int, page_bytes: int) -> None:
        self.page_words = -(-page_bytes // 16) * 4
        self.memory = mx.zeros((num_blocks, self.page_words), mx.uint32)
        # Contiguous, so that MLX binds the slab's own buffer and not a copy.
        self.start = mx.as_strided(self.memory, (min(16, self.memory.size),), (1,))
        mx.eval(self.memory, self.start)


class Launch:
    """All of a kernel's launch but its inputs, which the layers of a step can share."""

    def __init__(
        self,
        name: str,
        page_words: int | None,  # of its slab, if it touches one
        template: Template,
        grid: tuple[int, int, int],
        outputs: Sequence[tuple[tuple[int, ...], mx.Dtype]] = (),
        threadgroup: tuple[int, int, int] | None = None,
    ) -> None:
        if page_words is not None:
            template, outputs = [("PAGE_WORDS", page_words), *template], [_FENCE, *outputs]
        self.name = name
        self.options = {
            "template": template,
            "grid": grid,
            "threadgroup": threadgroup or (min(grid[0], 256), 1, 1),
            "output_shapes": [shape for shape, _ in outputs],
            "output_dtypes": [dtype for _, dtype in outputs],
        }


class Launcher:
    """Owns the fence.

    Kernels write to slabs behind MLX's back, so each one takes the latest fence as a real
    input and emits the next. A write happens only if the fence after it is evaluated.
    """

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.fence = mx.zeros(*_FENCE)

    def on_slab(self, slab: Slab, launch: Launch, *inputs: mx.array) -> list[mx.array]:
        kernel = _kernel(self._compiler, launch.name, True)
        self.fence, *results = kernel(inputs=[slab.start, self.fence, *inputs], **launch.options)
        return results

    def off_slab(self, launch: Launch, *inputs: mx.array) -> list[mx.array]:
        return _kernel(self._compiler, launch.name, False)(inputs=inputs, **launch.options)
