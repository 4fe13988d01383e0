"""Reads a config's RoPE settings, which may be spread over several keys, as one set.

Parameters are *nested* if they hold one dict for each layer type, and *flat* otherwise.
"""

from typing import Any

Parameters = dict[str, Any]

KEYS = ("rope_parameters", "rope_scaling")
FULL = "full_attention"
# These describe the rotation that the weights were trained with, so a new scaling keeps them.
BASE_KEYS = ("rope_theta", "partial_rotary_factor")
_KEPT = (*BASE_KEYS, "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
_UNSCALED = ("default", "mrope")


def is_nested(rope: Parameters) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def flat_parts(rope: Parameters) -> list[Parameters]:
    """Return the parameters of each layer type, or only `rope` itself if it is flat."""
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def rope_type(rope: Parameters) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def is_scaled(rope: Parameters) -> bool:
    return any(rope_type(part) not in _UNSCALED for part in flat_parts(rope))


def rope_parameters(config: dict[str, Any]) -> Parameters:
    """Return the config's `rope_parameters`, with its `rope_scaling` in place of their scaling."""
    rope = _changed(_read(config, "rope_parameters"), _read(config, "rope_scaling"), replace=True)
    if not rope or is_nested(rope):
        return rope
    return {
        key: config[key] for key in BASE_KEYS if isinstance(config.get(key), int | float)
    } | rope


def overridden_rope(
    config: dict[str, Any], overrides: dict[str, Any], replace: bool
) -> dict[str, Any]:
    """Return the config's RoPE keys after overrides, whichever of the keys each of them uses.

    With `replace`, an override that names a type drops the settings of the old scaling.
    """
    if not any(key in overrides for key in (*KEYS, *BASE_KEYS)):
        return {}
    rope = rope_parameters(config)
    if base := {key: overrides[key] for key in BASE_KEYS if key in overrides}:
        rope = rope and _changed(rope, base, replace=False)
    for key in KEYS:
        if key in overrides:
            # vLLM hands the override to transformers, which writes a null base into it.
            new = {k: v for k, v in _read(overrides, key).items() if (k, v) != ("rope_theta", None)}
            rope = _changed(rope, new or {"rope_type": "default"}, replace)
    return {"rope_parameters": rope, "rope_scaling": None} if rope else {}


def _read(config: dict[str, Any], key: str) -> Parameters:
    if not isinstance(value := config.get(key) or {}, dict):
        raise ValueError(
            f"{key} is {value!r}. Make it a JSON object, such as "
            '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}.'
        )
    return value


def _changed(old: Parameters, new: Parameters, replace: bool) -> Parameters:
    if not new:
        return old
    if is_nested(new):
        kinds = [kind for kind, part in new.items() if isinstance(part, dict)]
        old = old if is_nested(old) else dict.fromkeys(kinds, old)
        return old | {kind: _changed(old.get(kind) or {}, new[kind], replace) for kind in kinds}
    if is_nested(old):  # As in transformers, a flat scaling leaves the sliding layers alone.
        return old | {FULL: _changed(old.get(FULL) or {}, new, replace=False)}
    if "rope_type" in new or "type" in new:
        stale = set(old) - set(_KEPT) if replace else {"rope_type", "type"}
        if "llama_4_scaling_beta" in old:  # That scaling of the queries needs this length.
            stale.discard("original_max_position_embeddings")
        old = {key: value for key, value in old.items() if key not in stale}
    return old | new
