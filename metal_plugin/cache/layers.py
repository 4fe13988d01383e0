"""What one of a model's caches holds."""

from dataclasses import dataclass

from metal_plugin.kernels.interface import AttentionParams, PageFormat, StateFormat


@dataclass(frozen=True)
class AttentionLayer:
    layout: PageFormat
    sliding_window: int = 0  # only this many of the latest tokens are needed
    attention_chunk_size: int = 0  # only the tokens since the last multiple of this are needed
    latent: bool = False  # see Scoring
    attn_variants: frozenset[AttentionParams] = (
        frozenset()
    )  # every way that the model attends to it

    def check_mask(self, window: int | None) -> None:
        if self.sliding_window and (window or 0) > self.sliding_window:
            raise TypeError(
                f"mlx-lm masks {window} keys and caches {self.sliding_window}, so it disagrees "
                "with itself"
            )

    def first_needed(self, position: int) -> int:
        if self.attention_chunk_size:
            return position - position % self.attention_chunk_size
        return max(0, position - self.sliding_window + 1) if self.sliding_window else 0


@dataclass(frozen=True)
class StateLayer:
    layout: StateFormat
    entries: tuple[int, ...]  # where in mlx-lm's cache each array goes
    num_entries: int  # of that cache, some of which may stay empty
    kind: type | None = None  # that cache's class, which may be mlx-vlm's


Layer = AttentionLayer | StateLayer
