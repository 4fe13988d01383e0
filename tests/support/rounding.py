"""Makes a model's matrix products round as a GPU's might, and gives a model faults to be found."""

import itertools
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from metal_plugin.forward_context import get_forward_context
from metal_plugin.input_batch import InputBatch
from metal_plugin.interception import Order, intercept
from metal_plugin.kernels import portable
from metal_plugin.kernels.portable_states import PortableStates

PRODUCTS = (nn.Linear, nn.QuantizedLinear, SwitchLinear, QuantizedSwitchLinear)


class Summation:
    """Replaces a model's products by float32 ones, which the CPU does fast, rounded afterwards.

    Each is the sum of two partial sums, whose terms `seed` picks. With `coarse` the partial sums
    are rounded too, as in a kernel that splits its inner dimension. With `by_shape` the order
    depends on the shape of the input. Otherwise only a step of the plugin has another order, so
    the model agrees exactly with itself however its prompt is cut.
    """

    def __init__(self, module, seed=0, coarse=False, by_shape=True):
        self.seed, self.coarse, self.by_shape = seed, coarse, by_shape
        for inner in module.modules():
            if type(inner) in PRODUCTS:
                intercept(inner, self._product(inner), Order.MODEL)
            elif isinstance(inner, nn.Embedding | nn.QuantizedEmbedding):
                product = self._product(inner)
                inner.as_linear = lambda x, product=product: product(None, x)

    def _product(self, layer):
        weight, bias = layer.weight, layer.get("bias")
        if "scales" in layer:
            weight = mx.dequantize(weight, layer.scales, layer.biases, layer.group_size, layer.bits)
        mx.eval(weight := weight.astype(mx.float32).swapaxes(-1, -2))

        def product(original, x, indices=None, sorted_indices=False):
            order = x.size if self.by_shape else get_forward_context() is not None
            first = mx.random.bernoulli(shape=x.shape[-1:], key=mx.random.key(self.seed + order))
            halves = mx.stack([x * first, x * ~first], axis=-2).astype(mx.float32)
            if indices is None:
                sums = (halves.reshape(-1, x.shape[-1]) @ weight).reshape(*halves.shape[:-1], -1)
            else:
                sums = mx.gather_mm(halves.squeeze(-3), weight, rhs_indices=indices)[
                    ..., None, :, :
                ]
            output = (sums.astype(x.dtype) if self.coarse else sums).sum(axis=-2).astype(x.dtype)
            if bias is None:
                return output
            return output + (bias if indices is None else bias[indices][..., None, :])

        return product


def multiply_in_tf32(monkeypatch, module):
    """Cut the inputs of a float32 product to 10-bit mantissas, as MLX does by default on an M5.

    A product with a single row stays exact, since it runs on another kernel.
    """
    matmul = mx.matmul

    def cut(array):
        return (array.view(mx.uint32) >> 13 << 13).view(mx.float32)

    def product(a, b):
        return matmul(a, b) if a.size == a.shape[-1] else matmul(cut(a), cut(b))

    monkeypatch.setattr(mx, "matmul", product)
    for inner in module.modules():
        if type(inner) is nn.Linear:
            intercept(
                inner,
                lambda _, x, layer=inner: product(x, layer.weight.T) + layer.get("bias", 0),
                Order.MODEL,
            )
        elif type(inner) is nn.Embedding:
            inner.as_linear = lambda x, layer=inner: product(x, layer.weight.T)


def attend_in_float32(monkeypatch):
    """Make the paged tier keep its scores in float32, as a fused kernel does.

    The reference still rounds its scores to the model's type, as MLX's unfused attention does.
    """
    attention = portable._attention

    def precise(queries, keys, values, *args):
        return attention(*(array.astype(mx.float32) for array in (queries, keys, values)), *args)

    monkeypatch.setattr(portable, "_attention", precise)


# Each of these maps a batch to the wrong positions of its rows.
WRONG_POSITIONS = {
    "all zero": lambda batch: 0 * batch.positions_np,
    "restart at each step": lambda batch: [
        *itertools.chain(*(range(span.query_len) for span in batch.spans))
    ],
    "one for a span": lambda batch: [
        span.num_computed_tokens for span in batch.spans for _ in range(span.query_len)
    ],
    "off by one after the first step": lambda batch: (
        batch.positions_np + bool(batch.spans[0].num_computed_tokens)
    ),
}


def break_positions(monkeypatch, fault):
    """Give the paged tier wrong positions. The per-sequence tier does not read them."""
    pack = InputBatch.pack

    def wrong(*args, **kwargs):
        batch = pack(*args, **kwargs)
        return replace(batch, positions=mx.array(WRONG_POSITIONS[fault](batch), mx.int32))

    monkeypatch.setattr(InputBatch, "pack", wrong)


def break_states(monkeypatch):
    """Leave a sequence's recurrent state as its first step made it."""
    write = PortableStates.write

    def stale(self, state_indices, array, state):
        write(
            self,
            state_indices,
            array,
            self.read(state_indices, array) if state_indices.any_read else state,
        )

    monkeypatch.setattr(PortableStates, "write", stale)
