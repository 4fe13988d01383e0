"""Finds and checks the weights of an MTP head, in the target's checkpoint or in a separate one."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.hooks import Weights
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.configs import Config, to_mlx_lm_config
from metal_plugin.models.families.mtp_heads import AssistantHead, MtpHead
from metal_plugin.models.loading import assign_weights
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.models.vlm import INSTALL, has_vlm, import_vlm

MTP_SIDECARS = ("*mtp*.safetensors",)  # Some checkpoints keep their head in a file of its own.
_HEAD_WEIGHT = re.compile(r"mtp\.")


class _HeadFamily(NamedTuple):
    package: str  # Its name among mlx-vlm's drafters.
    target_types: tuple[str, ...]  # The model_types that it can draft for.


_QWEN = _HeadFamily("qwen3_5_mtp", ("qwen3_5", "qwen3_5_moe"))
_GEMMA = _HeadFamily("gemma4_assistant", ("gemma4", "gemma4_text", "gemma4_unified"))
# The family of each model_type that a head's checkpoint can have.
_FAMILIES = {
    **dict.fromkeys((*_QWEN.target_types, "qwen3_5_mtp"), _QWEN),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _GEMMA),
}


def has_head_weights(config: Config, tensor_names: Iterable[str]) -> bool:
    """Return whether a model's own checkpoint holds an MTP head that `build_head` can load."""
    return config.get("model_type") in _QWEN.target_types and any(
        map(_HEAD_WEIGHT.search, tensor_names)
    )


def check_head(head: Config, target: Config) -> None:
    """Refuse a head whose config shows that it was not made for the target."""
    head_type, target_type = head.get("model_type", ""), target.get("model_type")
    if head_type not in _FAMILIES or target_type not in _FAMILIES[head_type].target_types:
        raise ValueError(
            f"A {head_type} checkpoint has no MTP head for a {target_type} model. The `mtp` method "
            'takes Qwen3.5-family heads, and Gemma 4 with its assistant as "model". For others, '
            "use `ngram` or `draft_model`."
        )
    head_text, target_text = (config.get("text_config", config) for config in (head, target))
    sizes = {
        "vocabulary": (head_text.get("vocab_size"), target_text.get("vocab_size")),
        "hidden size": (
            head.get("backbone_hidden_size", head_text.get("hidden_size")),
            target_text.get("hidden_size"),
        ),
    }
    for name, (size, wanted) in sizes.items():
        if size and wanted and size != wanted:
            raise ValueError(
                f"The MTP head's {name} is {size}, and the model's is {wanted}. Use the head "
                "that was released for this model."
            )
    if not has_vlm():
        raise ValueError(f"The `mtp` method needs mlx-vlm. {INSTALL}")


def build_head(
    checkpoint: Checkpoint, target: DecoderModel, dtype: mx.Dtype
) -> MtpHead | AssistantHead:
    """Return the checkpoint's head, bound to the target. Its weights are not read yet."""
    if target.tier is not Tier.PAGED:
        raise ValueError("The `mtp` method needs a model on the paged tier. Use `ngram`.")
    config = to_mlx_lm_config(checkpoint.read_config())
    module = _head_module(config)
    weights = checkpoint.weights(_HEAD_WEIGHT)
    if config["model_type"] in _QWEN.target_types and not (weights := _head_of_target(weights)):
        raise ValueError(
            f"{checkpoint.folder} has no MTP weights (`mtp.*`), which converting to MLX usually "
            'drops. Give the separate MTP drafter of this model as "model" in --speculative-config.'
        )
    try:
        prefixes = ("", "mtp.", "language_model.mtp.")
        assign_weights(module, module.sanitize(weights), config, dtype, prefixes)
    except ValueError as error:
        raise ValueError(
            f"mlx-vlm cannot load the MTP head in {checkpoint.folder}: {error} Give a head in "
            'MLX\'s format or in 16 bits as "model" in --speculative-config.'
        ) from error
    return _bind(module, config, target, dtype)


def sketch_head(config: Config, target: DecoderModel, dtype: mx.Dtype) -> MtpHead | AssistantHead:
    """Return the head of this config, bound to the target, with random weights that stay lazy."""
    config = to_mlx_lm_config(config)
    module = _head_module(config)
    module.set_dtype(dtype)
    module.eval()
    return _bind(module, config, target, dtype)


def _head_module(config: Config) -> nn.Module:
    package = import_vlm(f"speculative.drafters.{_FAMILIES[config['model_type']].package}")
    return package.Model(package.ModelConfig.from_dict({"text_config": config} | config))


def _bind(
    module: nn.Module, config: Config, target: DecoderModel, dtype: mx.Dtype
) -> MtpHead | AssistantHead:
    if _FAMILIES[config["model_type"]] is _GEMMA:
        return AssistantHead(module, target)
    return MtpHead(module, target, dtype)


def _head_of_target(weights: Weights) -> Weights:
    """Return the head's tensors among those of a whole Qwen checkpoint."""
    # mlx-vlm adds 1 to each norm whose name starts with `mtp.`. A conversion to MLX has done so
    # already, which shows in the layout of its convolutions, and then the prefix must go.
    is_original = any(k.endswith("conv1d.weight") and v.shape[-1] != 1 for k, v in weights.items())
    prefix = "mtp." if is_original else ""
    return {prefix + k.partition("mtp.")[2]: v for k, v in weights.items() if "mtp." in k}
