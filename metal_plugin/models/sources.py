"""Where a model's code comes from: mlx-lm, or mlx-vlm for the types that mlx-lm lacks."""

import copy
from collections.abc import Callable
from importlib.metadata import version
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin import upstream
from metal_plugin.hooks import Weights
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.models.configs import Config
from metal_plugin.models.families.corrections import corrected_class
from metal_plugin.models.tracing import MlxCache, UnsupportedModel, check_caches
from metal_plugin.models.vlm import INSTALL, has_vlm, import_vlm

# These are the parts of a model for which mlx-vlm has a config class.
_SUB_CONFIGS = ["text", "vision", "perceiver", "projector", "audio"]


def model_classes(config: Config) -> tuple[type, Any]:
    """Return the config's model class, and the class whose `from_dict` makes its argument."""
    find_in_mlx_lm = upstream.model_class_finder()
    try:
        model_class, args_class = find_in_mlx_lm(config)
    except (KeyError, ValueError, AttributeError):
        return VlmText, _VlmArgs
    return corrected_class(model_class), args_class


def check_architecture(config: Config) -> None:
    """Refuse an architecture that neither library can serve. This needs no weights."""
    if model_classes(config)[0] is not VlmText:
        return
    settings = _VlmArgs.from_dict(config)
    try:
        module = VlmText(settings)
        check_caches(make_prompt_cache(module))
    except Exception as error:  # A model's constructor can trip on a config in any way.
        cause = error if isinstance(error, UnsupportedModel) else f"it cannot be built ({error!r})"
        raise UnsupportedModel(
            f"Cannot serve {config['model_type']}, which mlx-lm lacks, from mlx-vlm: {cause}. "
            "Choose another model."
        ) from error


class _VlmArgs:
    """The argument of `VlmText`: the mlx-vlm package that defines a model, and its config."""

    def __init__(self, package: ModuleType, config: Config) -> None:
        self.package, self.config = package, config

    @classmethod
    def from_dict(cls, config: Config) -> "_VlmArgs":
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

    def __init__(self, settings: _VlmArgs) -> None:
        super().__init__()
        package, config, utils = (
            settings.package,
            copy.deepcopy(settings.config),
            import_vlm("utils"),
        )
        config.setdefault("text_config", config.pop("llm_config", {}))
        config = {"vision_config": {}, "audio_config": {}} | config
        args = package.ModelConfig.from_dict(config)
        args = utils.update_module_configs(args, package, config, _SUB_CONFIGS)
        whole = package.Model(args)
        if not isinstance(getattr(whole, "language_model", None), nn.Module):
            raise UnsupportedModel("it has no language model")
        if import_vlm("generate.diffusion").is_diffusion_model(whole):
            raise UnsupportedModel("it generates by diffusion, and not token by token")
        self.language_model = whole.language_model
        # The seam may take the language model for the backbone, so it must return an array.
        intercept(self.language_model, _logits, Order.MODEL)
        # `sanitize` needs these. A function hides them, or MLX would count the towers' weights.
        self._source: Callable[[], tuple[ModuleType, object, nn.Module]] | None
        self._source = lambda: (package, args, whole)

    def sanitize(self, weights: Weights) -> Weights:
        """Rename the checkpoint's tensors, and keep the language model's. It runs once."""
        assert self._source is not None
        (package, args, whole), self._source = self._source(), None
        sanitize = import_vlm("utils").sanitize_weights
        weights = sanitize(whole, weights)
        if hasattr(package, "LanguageModel") and hasattr(args, "text_config"):
            weights = sanitize(self.language_model, weights)
        return {name: w for name, w in weights.items() if name.startswith("language_model.")}

    def __call__(self, tokens: mx.array, cache: list[MlxCache] | None = None) -> mx.array:
        # Without images, M-RoPE's positions are not shifted.
        upstream.reset_mrope(self.language_model, mx.zeros((len(tokens), 1), mx.int32))
        return self.language_model(tokens, cache=cache)

    @property
    def layers(self) -> list[nn.Module]:
        return self.language_model.layers

    @property
    def cast_predicate(self) -> Callable[[str], bool] | None:
        return getattr(self.language_model, "cast_predicate", None)

    def make_cache(self) -> list[MlxCache]:
        return import_vlm("models.cache").make_prompt_cache(self.language_model)


def _logits(original: ModuleCall, *args: object, **kwargs: object) -> mx.array:
    output = original(*args, **kwargs)
    return output.logits if hasattr(output, "logits") else output
