"""Loads mlx-lm's decoders without a vocabulary head, which pooling checkpoints seldom have."""

from collections.abc import Callable
from functools import partial

import mlx.nn as nn
from mlx.utils import tree_unflatten

from metal_plugin.hooks import Weights
from metal_plugin.loader import ModelLoader
from metal_plugin.models.checkpoint import Checkpoint, GetModelClasses
from metal_plugin.models.comparison import TOKEN_IDS, DummyRun
from metal_plugin.models.configs import Config
from metal_plugin.models.loading import build_module
from metal_plugin.models.seam import DecoderModel


class HeadlessLoader(ModelLoader):
    def build(self, checkpoint: Checkpoint) -> nn.Module:
        overrides, trusted = self.model_config.hf_overrides, self.model_config.trust_remote_code
        return build_module(
            checkpoint,
            self.dtype,
            overrides,
            trusted,
            lambda inner: partial(_without_head, inner),
            self.max_model_len,
        )

    def check_output(self, model: DecoderModel) -> None:
        run = DummyRun(model)
        hidden_states = model.forward(run.next_batch(TOKEN_IDS[:1]), run.pool)
        if hidden_states.shape != (1, 1, self.model_config.get_hidden_size()):
            raise ValueError(
                f"Cannot pool {self.model_config.model}: its mlx-lm model does not keep the last "
                "hidden state apart from the logits. Choose another model."
            )


class _NoHead(nn.Identity):
    """Replaces `lm_head`. The probe then compares hidden states where it would compare logits."""

    def to_quantized(self, **settings: object) -> nn.Module:
        return self


def _without_head(
    get_model_classes: GetModelClasses, config: Config
) -> tuple[Callable[[object], nn.Module], type]:
    """Return model classes for `load_model`, whose `sanitize` also removes the vocabulary head."""
    model_class, args_class = get_model_classes(config)

    def build(args: object) -> nn.Module:
        module = model_class(args)
        original = getattr(module, "sanitize", dict)

        def sanitize(stored: Weights) -> Weights:
            # A base model, as sentence-transformers saves it, has no prefix.
            prefix = "model." if any(name.startswith("layers.") for name in stored) else ""
            weights = original(
                {prefix + k: v for k, v in stored.items() if not k.startswith("score.")}
            )
            vars(module).pop("sanitize", None)
            if heads := [path for path, _ in module.named_modules() if path.endswith("lm_head")]:
                module.update_modules(tree_unflatten([(path, _NoHead()) for path in heads]))
            return {name: weight for name, weight in weights.items() if "lm_head." not in name}

        module.sanitize = sanitize
        return module

    return build, args_class
