"""mlx-audio's Whisper, called as an mlx-lm model is, so that the seam serves its decoder."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask

from metal_plugin import upstream
from metal_plugin.forward_context import get_feature_input
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.configs import Config
from metal_plugin.models.loading import assign_weights
from metal_plugin.models.tracing import MlxCache

# One clip's keys and values for each decoder layer, each [1, num_heads, num_frames, head_size].
CrossAttentionKV = list[tuple[mx.array, mx.array]]


class EncoderOutputs(NamedTuple):
    """The forward context's record of the audio that a packed step attends to."""

    clips: Sequence[CrossAttentionKV]  # One for each span.
    span_boundaries: list[int]  # The first row of each span but the first.


class SpeechModule(nn.Module):
    """Called, it runs the decoder. With no `EncoderOutputs`, as in the probe, it hears no audio."""

    def __init__(self, whisper: nn.Module) -> None:
        super().__init__()
        self.encoder, self.model = whisper.encoder, _Backbone(whisper.decoder)
        for block in self.encoder.blocks:
            block.attn.qkv_attention = partial(_fused_attention, block.attn.n_head)

    def __call__(self, tokens: mx.array, cache: list[MlxCache]) -> mx.array:
        return self.model.decoder.token_embedding.as_linear(self.model(tokens, cache))

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.decoder.blocks)

    def encode(self, mel: mx.array) -> CrossAttentionKV:
        """Run the encoder on a spectrogram of shape [num_bins, num_frames]."""
        x = self.encoder(mel.T[None].astype(self.encoder.conv1.weight.dtype))

        def project(attention: nn.Module, name: str) -> mx.array:
            return mx.contiguous(_split_heads(attention[name](x), attention.n_head))

        attentions = (block.cross_attn for block in self.layers)
        return [(project(layer, "key"), project(layer, "value")) for layer in attentions]


class _Backbone(nn.Module):
    """Runs the decoder's blocks. mlx-audio's call takes only one position for the whole batch."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def __call__(self, tokens: mx.array, cache: list[MlxCache]) -> mx.array:
        decoder, audio = self.decoder, get_feature_input(EncoderOutputs)
        positions = mx.array(cache[0].offset).reshape(-1, 1) + mx.arange(tokens.shape[1])
        x = decoder.token_embedding(tokens) + decoder.positional_embedding[positions]
        mask = create_attention_mask(x, cache[0])
        for index, (block, layer_cache) in enumerate(zip(decoder.blocks, cache, strict=True)):
            x = x + _self_attention(block.attn, block.attn_ln(x), layer_cache, mask)
            if audio:
                x = x + _cross_attention(block.cross_attn, block.cross_attn_ln(x), audio, index)
            x = x + block.mlp2(nn.gelu(block.mlp1(block.mlp_ln(x))))
        return decoder.ln(x)


def _self_attention(
    layer: nn.Module, x: mx.array, cache: MlxCache, mask: mx.array | str | None
) -> mx.array:
    q, k, v = (_split_heads(layer[name](x), layer.n_head) for name in ("query", "key", "value"))
    k, v = cache.update_and_fetch(k, v)
    return layer.out(_join_heads(_attend(q, k, v, mask)))


def _cross_attention(layer: nn.Module, x: mx.array, audio: EncoderOutputs, index: int) -> mx.array:
    queries = _split_heads(layer.query(x).swapaxes(0, 1), layer.n_head)
    spans = zip(mx.split(queries, audio.span_boundaries, axis=2), audio.clips, strict=True)
    output = mx.concatenate([_attend(q, *clip[index]) for q, clip in spans], axis=2)
    return layer.out(_join_heads(output)).swapaxes(0, 1)


def _fused_attention(
    num_heads: int, q: mx.array, k: mx.array, v: mx.array, mask: None
) -> tuple[mx.array, None]:
    """Replace the encoder's attention, which in mlx-audio holds every score for word timestamps."""
    q, k, v = (_split_heads(x, num_heads) for x in (q, k, v))
    return _join_heads(_attend(q, k, v)), None


def _attend(q: mx.array, k: mx.array, v: mx.array, mask: mx.array | str | None = None) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)


def _split_heads(x: mx.array, num_heads: int) -> mx.array:
    return mx.unflatten(x, -1, (num_heads, -1)).swapaxes(1, 2)


def _join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def sketch_speech_module(config: Config, dtype: mx.Dtype) -> SpeechModule:
    """Return the module with lazy random weights, to learn its size from the config alone."""
    whisper = _whisper(config, dtype)
    whisper.set_dtype(dtype)
    if stored := config.get("quantization"):
        mode = stored.get("mode", "affine")
        nn.quantize(whisper, stored["group_size"], stored["bits"], mode=mode)
    return SpeechModule(whisper)


def build_speech_module(checkpoint: Checkpoint, config: Config, dtype: mx.Dtype) -> SpeechModule:
    """Return the module with the checkpoint's weights, which are not read yet."""
    checkpoint.check()
    whisper, weights = _whisper(config, dtype), checkpoint.weights()
    for unused in ("proj_out.weight", "alignment_heads"):  # The output head is the embedding.
        weights.pop(unused, None)
    if (positions := weights.get("model.encoder.embed_positions.weight")) is not None:
        # This is transformers' layout. mlx-audio would compute the encoder's position
        # embeddings, and those in the checkpoint may be rounded or fine-tuned.
        upstream.set_audio_positions(whisper.encoder, positions.astype(dtype))
        weights = whisper.sanitize(weights)
    try:
        assign_weights(whisper, weights, config, dtype)
    except ValueError as error:
        raise ValueError(f"mlx-audio cannot load {checkpoint.folder}: {error}") from error
    return SpeechModule(whisper)


def _whisper(config: Config, dtype: mx.Dtype) -> nn.Module:
    from mlx_audio.stt.models.whisper import Model, ModelConfig

    return Model(ModelConfig.from_dict(config), dtype)
