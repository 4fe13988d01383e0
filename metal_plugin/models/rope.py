"""Makes a model's rotary modules do what transformers does with the config's RoPE settings.

Many of mlx-lm's models ignore a scaling, or some of its keys, and the probe cannot see that. So
each rotary module is measured, compared with transformers' frequencies, and replaced if it differs.
"""

import functools
import re
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.rope_utils import DynamicNTKScalingRoPE, YarnRoPE
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from metal_plugin.interception import function_replaced
from metal_plugin.log import logger
from metal_plugin.models.configs import Config, as_transformers_reads, text_config
from metal_plugin.models.rope_config import (
    Parameters,
    flat_parts,
    is_nested,
    is_scaled,
    rope_parameters,
    rope_type,
)
from metal_plugin.models.tracing import UnsupportedModel

# Other names that checkpoints have for transformers' types.
_ALIASES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}
_ORIGINAL = "original_max_position_embeddings"
_WIDER_THAN_ANY_HEAD = 2048
_UNCHECKED = "The rope_type %r is left to the model's own code, which may ignore it."
_warn_once = functools.cache(logger.warning)


class Rotation(NamedTuple):
    inv_freq: np.ndarray  # [dims / 2], the angle by which one position turns each pair of features
    gain: float  # It multiplies the rotated features.

    def matches(self, other: "Rotation") -> bool:
        return np.allclose(self.inv_freq, other.inv_freq, 1e-5, 0) and bool(
            np.isclose(self.gain, other.gain, 1e-5, 0)
        )


class _Rotary(NamedTuple):
    """One of a model's rotary modules, as it was measured."""

    path: str
    rotation: Rotation
    base: float | None  # This is None if the module was given its frequencies one by one.
    traditional: bool | None  # This is None if it returns angles, and so cannot be replaced.

    @property
    def dims(self) -> int:
        return 2 * len(self.rotation.inv_freq)


class ScaledRoPE(nn.Module):
    """A rotary module with any frequencies. It is called as `nn.RoPE` is."""

    def __init__(self, rotation: Rotation, traditional: bool) -> None:
        super().__init__()
        self.dims, self.gain = 2 * len(rotation.inv_freq), rotation.gain
        self.traditional = traditional
        # The underscore keeps this out of the weights, so that it stays in float32.
        self._freqs = 1 / mx.array(rotation.inv_freq, mx.float32)
        mx.eval(self._freqs)

    def __call__(self, x: mx.array, offset: mx.array | int = 0) -> mx.array:
        if self.gain != 1:
            is_whole = x.shape[-1] == self.dims
            x = x * self.gain if is_whole else x.at[..., : self.dims].multiply(self.gain)
        options: dict[str, Any] = {"base": None, "scale": 1.0, "freqs": self._freqs}
        return mx.fast.rope(x, self.dims, traditional=self.traditional, offset=offset, **options)


def check_rope(config: Config) -> None:
    """Refuse RoPE settings that no model could follow. This needs no weights."""
    text = text_config(config)
    if is_scaled(rope_parameters(config)) and not is_scaled(rope_parameters(text)):
        _refuse(config, "it is outside text_config, where nothing reads it", "Move it there")
    for rope in flat_parts(rope_parameters(text)):
        if not is_scaled(rope) or _is_models_own(rope):
            continue
        # The length of LongRoPE's lists says how many features it rotates.
        factors = rope.get("short_factor")
        dims = 2 * len(factors) if isinstance(factors, list) else 64
        _wanted(config, rope | {"rope_theta": 1e4}, dims, None)


def apply_rope(module: nn.Module, config: Config, max_model_len: int | None) -> None:
    """Replace each rotary module that differs from transformers', or refuse the model."""
    stated = rope_parameters(text_config(config))
    if not is_scaled(stated) and stated.get("factor") not in (None, 1):
        logger.warning("RoPE's factor has no effect, since its rope_type names no scaling.")
    if not is_scaled(stated) and not is_nested(stated):
        return
    modules = dict(module.named_modules())
    rotaries = [
        rotary
        for path, inner in modules.items()
        if re.search(r"rope|rotary", path.rpartition(".")[2]) and (rotary := _measure(path, inner))
    ]
    if not rotaries:
        if _is_models_own(stated):
            _warn_once(_UNCHECKED, _type(stated))
        elif is_scaled(stated):
            _check_has_no_rope(module, config)
        return
    parsed = as_transformers_reads(text_config(config))
    for rotary, rope in _parameters_by_module(rotaries, config, parsed):
        # Where transformers lacks the model, mlx-lm's reading of YaRN's usual keys is the only one.
        is_usual = _ORIGINAL in rope and not {"attention_factor", "truncate"} & set(rope)
        if parsed is None and is_usual and isinstance(modules[rotary.path], YarnRoPE):
            continue
        _check_dims(modules[rotary.path.rpartition(".")[0]], rotary, rope, config)
        if (new := _replacement(rotary, rope, config, max_model_len)) is not None:
            module.update_modules(tree_unflatten([(rotary.path, new)]))


def _replacement(
    rotary: _Rotary, rope: Parameters, config: Config, max_model_len: int | None
) -> nn.Module | None:
    """Return the module that follows flat parameters, or None if the model's own will do."""
    text, theta = text_config(config), rope.get("rope_theta") or rotary.base
    if _is_models_own(rope) or not isinstance(theta, int | float):
        if is_scaled(rope) and _is_plain(rotary, text):
            types = ", ".join(ROPE_INIT_FUNCTIONS)
            _refuse(config, f"the model ignores {rope}", f"Choose a rope_type among {types}")
        if _type(rope) not in ("default", *ROPE_INIT_FUNCTIONS):
            _warn_once(_UNCHECKED, _type(rope))
        return None
    wanted = _wanted(config, rope | {"rope_theta": theta}, rotary.dims, max_model_len)
    length = text.get("max_position_embeddings", 0)
    # A dynamic scaling changes nothing up to that length, and then follows each sequence's.
    is_dynamic = _type(rope) == "dynamic"
    grows = is_dynamic and (max_model_len is None or max_model_len > length)
    if rotary.traditional is None:
        if grows or not rotary.rotation.matches(wanted):
            _refuse(config, "the model's own rotary module differs from transformers'")
        return None
    if grows:
        return DynamicNTKScalingRoPE(rotary.dims, length, rotary.traditional, theta, rope["factor"])
    is_right = rotary.rotation.matches(wanted) and not is_dynamic
    return None if is_right else ScaledRoPE(wanted, rotary.traditional)


def _parameters_by_module(
    rotaries: list[_Rotary], config: Config, parsed: PreTrainedConfig | None
) -> list[tuple[_Rotary, Parameters]]:
    """Pair each rotary module that the config's parameters are meant for with its own."""
    text = text_config(config)
    known = getattr(parsed, "rope_parameters", None)
    rope = known if known and is_scaled(known) == is_scaled(rope_parameters(text)) else None
    rope = rope or rope_parameters(text)
    if is_nested(rope):
        kinds = getattr(parsed, "layer_types", None) or text.get("layer_types") or []
        by_index = {str(index): rope.get(kind) for index, kind in enumerate(kinds)}
        indices = (re.findall(r"\.(\d+)\.", rotary.path) or [None] for rotary in rotaries)
        pairs = [(r, by_index.get(index[0])) for r, index in zip(rotaries, indices, strict=True)]
        found = [(rotary, part) for rotary, part in pairs if part]
        if is_scaled(rope) and not any(is_scaled(part) for _, part in found):
            fix = "Key rope_parameters by the config's layer_types"
            _refuse(config, "no layer has the type that it is given for", fix)
        # transformers reads this one key from the outer level.
        truncate = {} if parsed is None else {"truncate": rope.get("truncate", True)}
        return [(rotary, part | truncate) for rotary, part in found]
    # A model that scales only some of its layers has chosen them.
    if scaled := [rotary for rotary in rotaries if not _is_plain(rotary, text)]:
        return [(rotary, rope) for rotary in scaled]
    if parsed is not None and "rope_parameters" not in {field.name for field in fields(parsed)}:
        _refuse(config, "neither mlx-lm nor transformers scales this architecture")
    if len({rotary.base for rotary in rotaries}) > 1:
        _refuse(config, "its layers rotate in different ways, and none of them takes a scaling")
    base = rotaries[0].base  # The model may have read it from a key of its own.
    return [(rotary, rope | ({"rope_theta": base} if base else {})) for rotary in rotaries]


def _measure(path: str, module: nn.Module) -> _Rotary | None:
    """Return what a module does to its input, or None if that is not a rotation that we know."""
    if isinstance(inv_freq := getattr(module, "inv_freq", None), mx.array):  # As in mlx-vlm
        gain = getattr(module, "attention_scaling", 1.0)
        return _Rotary(path, Rotation(np.array(inv_freq.astype(mx.float32)), gain), None, None)
    if isinstance(module, DynamicNTKScalingRoPE):  # Some models leave out an argument it needs.
        return _Rotary(path, _plain(module.base, module.dims), module.base, module.traditional)
    found = []

    def record(x: mx.array, dims: int, **options: Any) -> mx.array:
        base, freqs = options["base"], options.get("freqs")
        freqs = base ** (np.arange(0, dims, 2) / dims) if freqs is None else np.array(freqs)
        rotation = Rotation(options["scale"] / freqs, float(x[0, 0, 0, 0]))
        found.append(_Rotary(path, rotation, base, options["traditional"]))
        return x

    with function_replaced(mx.fast, "rope", record):
        try:
            module(mx.ones((1, 1, 1, _WIDER_THAN_ANY_HEAD)), offset=0)
        except Exception:  # One that is not called as `nn.RoPE` is can trip in any way.
            return None
    return found[0] if found else None


def _is_plain(rotary: _Rotary, text: Config) -> bool:
    theta = rotary.base or rope_parameters(text).get("rope_theta")
    return bool(theta) and rotary.rotation.matches(_plain(theta, rotary.dims))


def _plain(theta: Any, dims: int) -> Rotation:
    return Rotation(theta ** -(np.arange(0, dims, 2) / dims), 1.0)


def _type(rope: Parameters) -> str:
    return _ALIASES.get(rope_type(rope), rope_type(rope))


def _is_models_own(rope: Parameters) -> bool:
    """Return whether the scaling is one that only a particular model's code defines."""
    name = _type(rope)
    return name not in ("default", *ROPE_INIT_FUNCTIONS) or (name == "dynamic" and "alpha" in rope)


def _wanted(config: Config, rope: Parameters, dims: int, max_model_len: int | None) -> Rotation:
    """Return what transformers makes of flat parameters, for `dims` rotated features."""
    name, text = _type(rope), text_config(config)
    if name == "default":
        return _plain(rope["rope_theta"], dims)
    length = text.get("max_position_embeddings")
    # The model has taken its part of the head already, unless the scaling itself defines that.
    part = {} if name == "proportional" else {"partial_rotary_factor": 1.0}
    rope = {_ORIGINAL: text.get(_ORIGINAL) or length} | rope | part | {"rope_type": name}
    sizes = PreTrainedConfig()
    vars(sizes).update(head_dim=dims, hidden_size=dims, num_attention_heads=1)
    vars(sizes).update(max_position_embeddings=length, rope_parameters=rope)
    try:
        # Cached keys cannot follow LongRoPE's switch from its short factors to its long ones. So
        # the longest sequence chooses for all, as it does in vLLM's own models.
        seq_len = (max_model_len or length) if name == "longrope" else None
        inv_freq, gain = ROPE_INIT_FUNCTIONS[name](sizes, seq_len=seq_len)
        if seq_len:
            if max_model_len and seq_len > rope[_ORIGINAL]:
                _warn_once(
                    "LongRoPE's long factors apply to short prompts too, unlike in transformers. "
                    "For its short ones, pass --max-model-len %d.",
                    rope[_ORIGINAL],
                )
            gain = rope.get("long_mscale" if seq_len > rope[_ORIGINAL] else "short_mscale") or gain
        rotation = Rotation(inv_freq.numpy(), float(gain))
        if not (np.isfinite(rotation.inv_freq) & (rotation.inv_freq >= 0)).all():
            raise ValueError("its frequencies are not positive numbers")
    except KeyError as error:
        _refuse(config, f"{name} needs {error}", "Add that key")
    except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        _refuse(config, f"transformers cannot use {rope} ({error})", "Correct those values")
    return rotation


def _check_dims(attention: nn.Module, rotary: _Rotary, rope: Parameters, config: Config) -> None:
    """Refuse a scaling of part of the head, if the model rotates all of it."""
    if not is_scaled(rope) or rope_type(rope) == "proportional":
        return
    is_whole = rotary.dims == getattr(attention, "head_dim", None)
    if is_whole and (rope.get("partial_rotary_factor") or 1) < 1:
        _refuse(config, f"the model cannot combine {rope_type(rope)} with partial_rotary_factor")


def _check_has_no_rope(module: nn.Module, config: Config) -> None:
    """Refuse a model with no rotary module, if it rotates by other means."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        _refuse(config, "the model has no rotary module that could take it")

    with function_replaced(mx.fast, "rope", refuse), function_replaced(mx, "cos", refuse):
        module(mx.array([[0]]), cache=make_prompt_cache(module))  # This only builds a graph.
    logger.warning("The config's RoPE scaling has no effect, since the model does not use RoPE.")


def _refuse(config: Config, cause: str, fix: str = "Remove it") -> NoReturn:
    raise UnsupportedModel(
        f"Cannot serve {config.get('model_type')} with this RoPE scaling: {cause}. {fix}, under "
        "rope_parameters or rope_scaling in config.json or --hf-overrides."
    )
