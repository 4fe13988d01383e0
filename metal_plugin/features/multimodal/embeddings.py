"""Merges the embeddings of a step's images into the language model's call."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.forward_context import get_feature_input
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.models.seam import DecoderModel


class ImageEmbeddings(NamedTuple):
    """The forward context's record of the rows that belong to images."""

    rows: mx.array  # [num_image_rows]
    values: mx.array  # [num_image_rows, 1 + num_deepstack_layers, hidden_size]


def accept_image_embeddings(model: DecoderModel, num_deepstack_layers: int, scale: float) -> None:
    """Make the model read `ImageEmbeddings`. `scale` is what it multiplies its embeddings by.

    They replace the output of the token embedding, and not the first layer's input, because some
    models derive inputs for their other layers from that output.
    """
    backbone = model.trace.backbone
    intercept(backbone.embed_tokens, partial(_replace_rows, scale), Order.FEATURE)
    for index, layer in enumerate(backbone.layers[:num_deepstack_layers]):
        intercept(layer, partial(_add_deepstack, 1 + index), Order.FEATURE)


def _replace_rows(scale: float, embed_tokens: ModuleCall, input_ids: mx.array) -> mx.array:
    x = embed_tokens(input_ids)
    if images := get_feature_input(ImageEmbeddings):
        x[images.rows] = (images.values[:, :1].astype(mx.float32) / scale).astype(x.dtype)
    return x


def _add_deepstack(level: int, layer: ModuleCall, *args: object) -> mx.array:
    x = layer(*args)
    if images := get_feature_input(ImageEmbeddings):
        return x.at[images.rows].add(images.values[:, level : level + 1])
    return x
