"""Where a model's code comes from: mlx-lm, or mlx-vlm for the types that mlx-lm lacks."""

import copy
from importlib.metadata import version
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import _get_classes

from metal_plugin.hooks import Weights
from metal_plugin.models.seam import intercept
from metal_plugin.models.tracing import UnsupportedModel, check_caches
from metal_plugin.models.vlm import INSTALL, has_vlm, import_vlm

Config = dict[str, Any]
_PARTS = ["text", "vision", "perceiver", "projector", "audio"]  # that mlx-vlm has configs for


def model_classes(config: Config) -> tuple[Any, Any]:
    """For `load_model`'s `get_model_classes`."""
    try:
        return _get_classes(config)
    except (KeyError, ValueError, AttributeError):
        return VlmText, _Settings


def check_architecture(config: Config) -> None:
    """Refuses what shows without any weights, so before they download."""
    if model_classes(config)[0] is not VlmText:
        return
    settings = _Settings.from_dict(config)
    try:
        module = VlmText(settings)
        check_caches(make_prompt_cache(module))
    except Exception as error:  # A model's constructor can trip on a config in any way.
        cause = error if isinstance(error, UnsupportedModel) else f"it cannot be built ({error!r})"
        raise UnsupportedModel(
            f"Cannot serve {config['model_type']}, which mlx-lm lacks, from mlx-vlm: {cause}. "
            "Choose another model."
        ) from error


class _Settings:
    def __init__(self, package: ModuleType, config: Config) -> None:
        self.package, self.config = package, config

    @classmethod
    def from_dict(cls, config: Config) -> "_Settings":
        sources, fix = f"mlx-lm {version('mlx-lm')} has", f"mlx-vlm may have one. {INSTALL}"
        if has_vlm():
            name = import_vlm("utils").get_model_type(config) or ""
            try:
                if name.isidentifier():
                    return cls(import_vlm(f"models.{name}"), config)
            except ModuleNotFoundError as error:
                if error.name != f"mlx_vlm.models.{name}":
                    raise
            fix = "Nor has mlx-vlm. Choose another model, or upgrade metal-plugin."
        raise ValueError(
            f"{sources} no model for the architecture {config.get('architectures')} "
            f"(model_type {config.get('model_type')!r}). {fix}"
        )


class VlmText(nn.Module):
    """The language model of one of mlx-vlm's, called as mlx-lm's are. Its towers are dropped."""

    def __init__(self, settings: _Settings) -> None:
        super().__init__()
        package, config, utils = (
            settings.package,
            copy.deepcopy(settings.config),
            import_vlm("utils"),
        )
        config.setdefault("text_config", config.pop("llm_config", {}))
        config = {"vision_config": {}, "audio_config": {}} | config
        args = package.ModelConfig.from_dict(config)
        args = utils.update_module_configs(args, package, config, _PARTS)
        whole = package.Model(args)
        if not isinstance(getattr(whole, "language_model", None), nn.Module):
            raise UnsupportedModel("it has no language model")
        if import_vlm("generate.diffusion").is_diffusion_model(whole):
            raise UnsupportedModel("it generates by diffusion, and not token by token")
        self.language_model = whole.language_model
        intercept(self.language_model, _logits)  # The seam may take it for the backbone.
        self._source = lambda: (package, args, whole)  # Hidden, so that these are no children.

    def sanitize(self, weights: Weights) -> Weights:
        (package, args, whole), self._source = self._source(), None  # type: ignore[assignment]
        sanitize = import_vlm("utils").sanitize_weights
        weights = sanitize(whole, weights)
        if hasattr(package, "LanguageModel") and hasattr(args, "text_config"):
            weights = sanitize(self.language_model, weights)
        return {name: x for name, x in weights.items() if name.startswith("language_model.")}

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        model = self.language_model
        if hasattr(model, "_rope_deltas"):  # M-RoPE keeps the last prompt's. Text has no shift.
            model._position_ids, model._rope_deltas = None, mx.zeros((len(tokens), 1), mx.int32)
        return model(tokens, cache=cache)

    @property
    def layers(self) -> list[nn.Module]:
        return self.language_model.layers

    @property
    def cast_predicate(self) -> Any:
        return getattr(self.language_model, "cast_predicate", None)

    def make_cache(self) -> list[Any]:
        return import_vlm("models.cache").make_prompt_cache(self.language_model)


def _logits(original: Any, *args: Any, **kwargs: Any) -> mx.array:
    output = original(*args, **kwargs)
    return getattr(output, "logits", output)
