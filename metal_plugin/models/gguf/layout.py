"""Finds each weight of mlx-lm's model among a GGUF file's tensors."""

import copy
from math import prod
from typing import NamedTuple

import mlx.nn as nn
import numpy as np
from gguf import GGMLQuantizationType as Type

from metal_plugin.arrays import named_parameters
from metal_plugin.models.configs import Config, to_mlx_lm_config
from metal_plugin.models.families.gguf_tensors import Locator, Stored
from metal_plugin.models.gguf.blocks import FORMATS, Format
from metal_plugin.models.gguf.contents import ROPE_FACTORS, Contents
from metal_plugin.models.gguf.header import Tensor, damaged, unsupported
from metal_plugin.models.sources import model_classes


class Weight(NamedTuple):
    """One of the model's weights, and where the file has it."""

    shape: tuple[int, ...]  # This is its shape if it is not quantized.
    tensor: Tensor
    stored: Stored
    layout: Format | None  # This is None for a weight that is held in floats.
    is_float32: bool  # The model keeps it in float32, whatever its own type is.

    @property
    def row_shape(self) -> tuple[tuple[int, ...], int]:
        """The shape of the tensor's rows, and their length. A row of a vector is one value."""
        shape = self.tensor.shape
        is_vector = len(shape) == 1 and self.tensor.type_id not in FORMATS
        return (shape, 1) if is_vector else (shape[:-1], shape[-1])

    def rows(self) -> np.ndarray:
        """Return the tensor's row for each of the weight's."""
        shape, _ = self.row_shape
        rows = np.arange(prod(shape)).reshape(shape)
        for select in self.stored.row_orders:
            rows = select(rows)
        return rows.reshape(-1)


def find_weights(contents: Contents, config: Config) -> dict[str, Weight]:
    """Return the weights by their paths, with those of any MTP head under `mtp`.

    A file that lacks a weight is refused, and so is one with a tensor that nothing would use.
    """
    config = to_mlx_lm_config(config)
    model_class, args_class = model_classes(config)
    module = model_class(args_class.from_dict(copy.deepcopy(config)))
    shapes = {path: weight.shape for path, weight in named_parameters(module).items()}
    if "output.weight" not in contents.tensors:  # Some models drop a tied head only as they load.
        shapes.pop("lm_head.weight", None)
    quantizable = {
        f"{path}.weight" for path, inner in module.named_modules() if _can_quantize(inner)
    }
    may_cast = getattr(module, "cast_predicate", None) or (lambda path: True)
    locator = Locator(contents.architecture, contents.metadata, contents.tensors, config)

    weights = {}
    head = locator.head_shapes(shapes)
    for path, shape in (shapes | head).items():
        stored = locator.find(path, shape)
        if (tensor := contents.tensors.get(stored.name)) is None:
            raise damaged(contents.file, f"it lacks the tensor {stored.name}")
        is_matrix = path in quantizable or (path in head and len(shape) > 1)
        layout = FORMATS.get(Type(tensor.type_id)) if is_matrix else None
        weights[path] = Weight(shape, tensor, stored, layout, not may_cast(path))
        _check_shape(weights[path])
    used = {ROPE_FACTORS, *(weight.stored.name for weight in weights.values())}
    if unused := [n for n in contents.tensors if n not in used and not locator.is_spare(n)]:
        raise unsupported(contents.file, f"the tensor {unused[0]}")
    return weights


def quantization_config(weights: dict[str, Weight]) -> Config:
    """Return the keys of `config.json` with which mlx-lm describes these weights' formats."""
    layers = {
        path.removesuffix(".weight"): weight.layout.settings if weight.layout else False
        for path, weight in weights.items()
        if path.endswith(".weight") and len(weight.shape) > 1
    }
    usual = next((weight.layout.settings for weight in weights.values() if weight.layout), None)
    return {"quantization": usual | layers} if usual else {}


def _can_quantize(module: nn.Module) -> bool:
    return hasattr(module, "to_quantized")


def _check_shape(weight: Weight) -> None:
    _, length = weight.row_shape
    try:
        fits = len(weight.rows()) * length == prod(weight.shape)
    except ValueError:  # The rows do not divide into heads.
        fits = False
    if (order := weight.stored.column_order) is not None:
        fits &= not length % (len(order) * (weight.layout.group_size if weight.layout else 1))
    # A convolution's weight has one more axis, of size 1, than its tensor.
    if not fits or length not in (1, *[size for size in weight.shape if size > 1][-1:]):
        cause = f"{weight.stored.name} has the shape {weight.tensor.shape}, against its settings"
        raise damaged(weight.tensor.file, cause)
