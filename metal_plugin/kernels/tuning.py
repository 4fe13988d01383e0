"""The choices among kernels whose speed depends on the chip. The defaults need no timing."""

from dataclasses import dataclass

from metal_plugin.kernels.jobs import MAX_TAIL_TOKENS

# A fused layer is chosen separately for steps of up to each of these numbers of rows.
ROW_CLASSES = (1, 8, 40)


def rows_of_class(row_class: int) -> range:
    """Return the numbers of rows that belong to one of `ROW_CLASSES`."""
    below = max((limit for limit in ROW_CLASSES if limit < row_class), default=0)
    return range(below + 1, row_class + 1)


@dataclass(frozen=True)
class Tuning:
    """Which kernels a pool's layers run. Every choice gives the same result but for rounding."""

    # A piece of MLX's fused attention may be this many times as large as on the slowest Mac.
    piece_scale: int = 1
    # The head sizes whose prefill leaves the choice of kernel to MLX, though it has a fused one.
    unfused_head_sizes: frozenset[int] = frozenset()
    # A span of up to this many tokens attends in the pages, and a longer one gathers its context.
    max_paged_len: int = MAX_TAIL_TOKENS
    # A lane of attend_rows.metal holds its queries and outputs in at most this many 32-bit
    # registers, of the 128 that an M1 has. With 0, attend.metal takes that kernel's spans.
    row_registers: int = 96
    # Whether a span with drafts gathers a long context, for MLX's attention.
    gathers_drafts: bool = False
    # From this many tokens on, an MLA span expands its context into keys and values for each head.
    # At the usual sizes, that takes fewer multiplications from 171 tokens on.
    min_expanded_len: int = 256
    # A step with one of these numbers of rows runs each gated delta layer as one kernel.
    fused_delta_rows: frozenset[int] = frozenset()
    # A step with one of these numbers of rows chooses its experts in one kernel.
    fused_router_rows: frozenset[int] = frozenset()
    # With one of these, which are among the former, it also runs the experts in two kernels.
    fused_expert_rows: frozenset[int] = frozenset()


UNTUNED = Tuning()
_ALL_ROWS = frozenset(range(1, ROW_CLASSES[-1] + 1))
ALL_FUSED = Tuning(
    fused_delta_rows=_ALL_ROWS, fused_router_rows=_ALL_ROWS, fused_expert_rows=_ALL_ROWS
)
