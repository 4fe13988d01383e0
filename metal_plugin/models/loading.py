"""Builds MLX modules from a checkpoint, and reads their weights."""

from collections import Counter
from collections.abc import Callable, Container
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path
from tqdm import tqdm

from metal_plugin.arrays import named_parameters
from metal_plugin.hooks import Conversion, Weights
from metal_plugin.models.checkpoint import FILL_WEIGHT, Checkpoint, GetModelClasses
from metal_plugin.models.configs import Config, text_config, to_mlx_lm_config
from metal_plugin.models.families.corrections import correct_model
from metal_plugin.models.families.settings import check_settings
from metal_plugin.models.formats.common import refuse
from metal_plugin.models.formats.converting import converting_classes
from metal_plugin.models.hf_config import with_overrides
from metal_plugin.models.plugins import plugin_hooks
from metal_plugin.models.rope import apply_rope, check_rope
from metal_plugin.models.rope_config import is_scaled, rope_parameters
from metal_plugin.models.sources import VlmText, check_architecture, model_classes
from metal_plugin.models.windows import apply_windows

_MAX_BYTES_AT_ONCE = 2**29  # Weights are read and converted about this much at a time.
# A tensor-parallel slice is cut from its whole weight, so small models are read in parts too.
_MIN_READS = 16


def check_config(config: Config, trust_remote_code: bool) -> Conversion | None:
    """Refuse what cannot be loaded. Returns the conversion that the weights need, if any."""
    conversion: Conversion | None = plugin_hooks().metal_checkpoint_format(config=config)
    check_rope(config)
    if not config.get("model_file"):
        check_architecture(converted := config | (conversion.config if conversion else {}))
        if model_classes(converted)[0] is not VlmText:
            check_settings(converted)
    elif not trust_remote_code:
        raise ValueError(
            f"The checkpoint defines its model in {config['model_file']}. "
            "Pass --trust-remote-code if you trust that file."
        )
    elif conversion:
        refuse("a model_file together with weights that need converting")
    return conversion


def model_class(config: Config) -> type:
    conversion = plugin_hooks().metal_checkpoint_format(config=config)
    return model_classes(config | (conversion.config if conversion else {}))[0]


def build_module(
    checkpoint: Checkpoint,
    dtype: mx.Dtype,
    overrides: Config | None = None,
    trust_remote_code: bool = False,
    wrap_classes: Callable[[GetModelClasses], GetModelClasses] | None = None,
    max_model_len: int | None = None,
) -> nn.Module:
    """Return the checkpoint's language model in `dtype`, with weights that are not read yet.

    `wrap_classes` can change how the model is built, and which tensors it is given.
    """
    checkpoint.check()
    config = to_mlx_lm_config(with_overrides(checkpoint.read_config(), overrides or {}))
    classes: GetModelClasses = model_classes
    if conversion := check_config(config, trust_remote_code):
        config |= conversion.config
        classes = partial(converting_classes, conversion, dtype)
    try:
        classes = wrap_classes(classes) if wrap_classes else classes
        module = checkpoint.load_module(config, dtype, classes, trust_remote_code)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        hint = ""
        if is_scaled(rope_parameters(text_config(config))) and "parameter" not in str(error):
            hint = " If you changed its RoPE scaling, undo that: the model may not take this one."
        raise ValueError(f"mlx-lm cannot load {checkpoint.folder}: {error}{hint}") from error
    for path, layer in module.named_modules():
        # MLX reads FP8 as bytes, which have the right shape and would be multiplied as integers.
        if hasattr(layer, "to_quantized") and "weight" in layer and layer.weight.itemsize == 1:
            refuse(f"8-bit weights with no scales that it knows, as in {path}")
    _cast(module, dtype)
    follow_config(module, config, checkpoint, max_model_len)
    return module


def follow_config(
    module: nn.Module, config: Config, checkpoint: Checkpoint, max_model_len: int | None = None
) -> None:
    """Make a module compute what transformers does for its config, where mlx-lm would not."""
    correct_model(module, config, checkpoint.weights)
    apply_rope(module, config, max_model_len)
    apply_windows(module, config, max_model_len)


def assign_weights(
    module: nn.Module,
    weights: Weights,
    config: Config,
    dtype: mx.Dtype,
    prefixes: tuple[str, ...] = ("",),
) -> None:
    """Give lazy weights to a module that mlx-lm does not load, such as a tower or a head.

    The layers that have scales among `weights` are quantized first. The config may give a layer
    settings of its own, under its path with any of `prefixes` in front.
    """
    if settings := config.get("quantization"):

        def layer_settings(path: str, layer: nn.Module) -> bool | Config:
            given = (settings[prefix + path] for prefix in prefixes if prefix + path in settings)
            return f"{path}.scales" in weights and next(given, True)

        usual = {key: settings[key] for key in ("group_size", "bits", "mode") if key in settings}
        nn.quantize(module, **usual, class_predicate=layer_settings)
    module.load_weights(list(weights.items()))
    module.set_dtype(dtype)
    module.eval()


def read_weights(module: nn.Module, progress: bool, skip: Container[str] = ()) -> None:
    """Evaluate the weights a few at a time, so that a conversion never holds the model twice.

    `skip` has the paths of any weights that were replaced, and need no reading.
    """
    pending: list[mx.array] = []
    weights = {path: w for path, w in named_parameters(module).items() if path not in skip}
    total, fill = sum(w.nbytes for w in weights.values()), vars(module).pop(FILL_WEIGHT, None)
    options = {"unit": "B", "unit_scale": True, "disable": not progress}
    with tqdm(desc="Loading weights", total=total, **options) as bar:
        for count, (path, weight) in enumerate(weights.items(), 1):
            if fill and weight.size:  # Another pipeline stage's weights are empty.
                fill(path)
            pending.append(weight)
            size = sum(array.nbytes for array in pending)
            if size >= min(_MAX_BYTES_AT_ONCE, total / _MIN_READS) or count == len(weights):
                mx.eval(pending)
                mx.clear_cache()
                bar.update(size)
                pending.clear()


def _cast(module: nn.Module, dtype: mx.Dtype) -> None:
    """Cast the weights, except those that the checkpoint or the model keeps in float32."""
    sizes: Counter[mx.Dtype] = Counter()
    for weight in named_parameters(module).values():
        if mx.issubdtype(weight.dtype, mx.floating):
            sizes[weight.dtype] += weight.size
    ((usual, _),) = sizes.most_common(1)
    may_cast = getattr(module, "cast_predicate", None) or (lambda path: True)

    def cast(path: str, weight: mx.array) -> mx.array:
        if weight.dtype not in sizes:
            return weight
        kept = weight.dtype == mx.float32 and (usual != mx.float32 or not may_cast(path))
        return weight if kept else weight.astype(dtype)

    module.update(tree_map_with_path(cast, module.parameters()))
