"""mlx-audio's Whisper, called as an mlx-lm model is, so that the seam serves its decoder."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask

from metal_plugin.models.checkpoint import WEIGHTS, check_weights
from metal_plugin.models.vlm import load_part

Clip = list[tuple[mx.array, mx.array]]  # each layer's keys and values, [1, heads, frames, size]


class Clips(NamedTuple):
    """The audio of a packed step."""

    clips: Sequence[Clip]  # of each span
    edges: list[int]  # the rows at which the spans meet


def is_whisper(config: Any) -> bool:
    """`config` is vLLM's ModelConfig."""
    return bool(config.hf_config.model_type == "whisper")


class Whisper(nn.Module):
    def __init__(self, theirs: nn.Module) -> None:
        super().__init__()
        self.encoder, self.model = theirs.encoder, _Backbone(theirs.decoder)
        for block in self.encoder.blocks:
            block.attn.qkv_attention = partial(_fused_attention, block.attn.n_head)

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return self.model.decoder.token_embedding.as_linear(self.model(tokens, cache))

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.decoder.blocks)

    def encode(self, mel: mx.array) -> Clip:
        """`mel` is [bins, frames]."""
        x = self.encoder(mel.T[None].astype(self.encoder.conv1.weight.dtype))

        def project(linear: nn.Module, num_heads: int) -> mx.array:
            return mx.contiguous(_split_heads(linear(x), num_heads))

        crosses = (block.cross_attn for block in self.layers)
        return [(project(own.key, own.n_head), project(own.value, own.n_head)) for own in crosses]

    def listen(self, clips: Clips) -> None:
        """For the next call alone. One with no audio, such as the probe's, attends to none."""
        self.model.pending.append(clips)


class _Backbone(nn.Module):
    """mlx-audio's own call keeps its keys in arrays, at one position for the whole batch."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder
        self.pending = deque[Clips](maxlen=1)  # MLX would take a list for weights.

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        decoder, audio = self.decoder, self.pending.pop() if self.pending else None
        positions = mx.array(cache[0].offset).reshape(-1, 1) + mx.arange(tokens.shape[1])
        x = decoder.token_embedding(tokens) + decoder.positional_embedding[positions]
        mask = create_attention_mask(x, cache[0])
        for depth, (block, own) in enumerate(zip(decoder.blocks, cache, strict=True)):
            x = x + _attend_to_text(block.attn, block.attn_ln(x), own, mask)
            if audio:
                x = x + _attend_to_audio(block.cross_attn, block.cross_attn_ln(x), audio, depth)
            x = x + block.mlp2(nn.gelu(block.mlp1(block.mlp_ln(x))))
        return decoder.ln(x)


def _attend_to_text(layer: nn.Module, x: mx.array, cache: Any, mask: Any) -> mx.array:
    q, k, v = (_split_heads(own(x), layer.n_head) for own in (layer.query, layer.key, layer.value))
    k, v = cache.update_and_fetch(k, v)
    return layer.out(_join_heads(_attend(q, k, v, mask)))


def _attend_to_audio(layer: nn.Module, x: mx.array, audio: Clips, depth: int) -> mx.array:
    queries = _split_heads(layer.query(x).swapaxes(0, 1), layer.n_head)
    spans = zip(mx.split(queries, audio.edges, axis=2), audio.clips, strict=True)
    output = mx.concatenate([_attend(q, *clip[depth]) for q, clip in spans], axis=2)
    return layer.out(_join_heads(output)).swapaxes(0, 1)


def _fused_attention(
    num_heads: int, q: mx.array, k: mx.array, v: mx.array, mask: None
) -> tuple[mx.array, None]:
    """mlx-audio's own holds every score, for word timestamps."""
    return _join_heads(_attend(*(_split_heads(x, num_heads) for x in (q, k, v)))), None


def _attend(q: mx.array, k: Any, v: Any, mask: Any = None) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)


def _split_heads(x: mx.array, num_heads: int) -> mx.array:
    return mx.unflatten(x, -1, (num_heads, -1)).swapaxes(1, 2)


def _join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def sketch_whisper(config: dict[str, Any], dtype: mx.Dtype) -> Whisper:
    """From the config alone, with lazy weights."""
    theirs = _built(config, dtype)
    theirs.set_dtype(dtype)
    if stored := config.get("quantization"):
        nn.quantize(theirs, stored["group_size"], stored["bits"], mode=stored.get("mode", "affine"))
    return Whisper(theirs)


def load_whisper(folder: Path, config: dict[str, Any], dtype: mx.Dtype) -> Whisper:
    """Its weights have not been read yet."""
    check_weights(folder)
    theirs = _built(config, dtype)
    weights = dict(item for file in sorted(folder.glob(WEIGHTS)) for item in mx.load(file).items())
    for unused in ("proj_out.weight", "alignment_heads"):  # The head is the embedding.
        weights.pop(unused, None)
    if (positions := weights.get("model.encoder.embed_positions.weight")) is not None:
        # mlx-audio computes these, and a checkpoint's own may be rounded or tuned.
        theirs.encoder._positional_embedding = positions.astype(dtype)
        weights = theirs.sanitize(weights)
    try:
        load_part(theirs, weights, config, dtype)
    except ValueError as error:
        raise ValueError(f"mlx-audio cannot load {folder}: {error}") from error
    return Whisper(theirs)


def _built(config: dict[str, Any], dtype: mx.Dtype) -> nn.Module:
    from mlx_audio.stt.models.whisper import Model, ModelConfig

    return Model(ModelConfig.from_dict(config), dtype)
