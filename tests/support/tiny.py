"""Tiny random checkpoints."""

import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

from tests.support.architectures import config_for


def build(config, seed=0):
    """Weights large enough that a wrong position or a stale key changes the logits."""
    mx.random.seed(seed)
    model_class, args_class = _get_classes(config)
    return randomize(model_class(args_class.from_dict(json.loads(json.dumps(config)))))


def randomize(model):
    def randomized(name, weight):
        if weight.dtype == mx.uint8:  # BitNet packs four ternary weights in a byte.
            return (
                (mx.random.randint(0, 3, (*weight.shape, 4)) << 2 * mx.arange(4))
                .sum(-1)
                .astype(mx.uint8)
            )
        if not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        noise = mx.random.normal(weight.shape)
        if "A_log" in name or "dt_bias" in name:  # slow decay, so that old tokens still count
            return 0.3 * noise - 2
        if "w_lora" in name and name.endswith("bias"):
            return 0.3 * noise - 4
        if weight.ndim < 2:
            return weight + 0.2 * noise
        return noise * max(weight.shape[-2:] if "conv" in name else weight.shape[-1:]) ** -0.5

    weights = [(name, randomized(name, w)) for name, w in tree_flatten(model.parameters())]
    model.load_weights(weights)
    model.eval()
    return model


def write(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def save(folder, model_type, quantized=None, **changes):
    """`quantized` has arguments of `nn.quantize`."""
    config = config_for(model_type, **changes)
    model = build(config)
    if quantized:
        nn.quantize(model, **quantized)
        config["quantization"] = quantized
    return write(folder, config, dict(tree_flatten(model.parameters())))
