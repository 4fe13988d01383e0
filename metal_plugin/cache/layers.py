"""Describes what each of a model's layers caches: keys and values, or a recurrent state."""

from dataclasses import dataclass

from metal_plugin.kernels.interface import AttentionParams, PageFormat, StateFormat


@dataclass(frozen=True)
class AttentionLayer:
    """A layer that caches a key and a value for each token."""

    layout: PageFormat
    # Unless this is 0, the layer needs only this many of the latest tokens.
    sliding_window: int = 0
    # Unless this is 0, the layer needs only the tokens since the last multiple of it.
    attention_chunk_size: int = 0
    # Whether the layer uses multi-head latent attention, as `AttentionParams.latent` describes.
    latent: bool = False
    # The settings of every call of attention that reads this cache. There can be several, because
    # other layers may share the cache.
    attn_variants: frozenset[AttentionParams] = frozenset()
    # Whether this is a block drafter's context, which only drafts past a sequence's end read.
    is_draft_context: bool = False

    def check_mask(self, window: int | None) -> None:
        """Raise if the model asks for a mask with a wider window than this layer's cache keeps."""
        if self.sliding_window and (window or 0) > self.sliding_window:
            raise TypeError(
                f"mlx-lm masks {window} keys and caches {self.sliding_window}, so it disagrees "
                "with itself"
            )

    def first_needed(self, position: int) -> int:
        """Return the position of the earliest cached token that a query at `position` needs."""
        if self.attention_chunk_size:
            return position - position % self.attention_chunk_size
        return max(0, position - self.sliding_window + 1) if self.sliding_window else 0


@dataclass(frozen=True)
class StateLayer:
    """A recurrent layer, which caches a state of fixed size for each sequence.

    The model keeps that state in an `ArraysCache`, which is a list of optional arrays.
    """

    layout: StateFormat
    entries: tuple[int, ...]  # The index in the `ArraysCache` of each array of `layout`.
    num_entries: int  # The length of the `ArraysCache`, some of whose entries may stay None.
    cache_cls: type | None = (
        None  # The `ArraysCache` class to build: mlx-lm's (default) or mlx-vlm's.
    )
    # Whether the state can be saved in the middle of a span, which the per-sequence tier cannot.
    saves_checkpoints: bool = True
    # The most tokens of a span that the layer's fused kernel takes, or 0 if it has no such kernel.
    max_fused_len: int = 0


Layer = AttentionLayer | StateLayer
