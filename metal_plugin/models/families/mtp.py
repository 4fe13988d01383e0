"""Finds and checks the weights of an MTP head, in the target's checkpoint or in a separate one."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import MODEL_ARCHITECTURE_REMAPPING

from metal_plugin.hooks import Weights
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.configs import Config, text_config, to_mlx_lm_config
from metal_plugin.models.families.mtp_heads import AssistantHead, MtpHead, QwenMtpHead
from metal_plugin.models.loading import assign_weights
from metal_plugin.models.rope_config import BASE_KEYS, rope_parameters
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.models.vlm import INSTALL, has_vlm, import_vlm

MTP_SIDECARS = ("*mtp*.safetensors",)  # Some checkpoints keep their head in a file of its own.
_HEAD_WEIGHT = re.compile(r"mtp\.")
# Only a quantization that is not MLX's has tensors with these names.
_FOREIGN_WEIGHT = re.compile(r"\.(qweight|weight_packed)$|_scale_inv$|\.weight_scale$")
# Rounding one of these to 16 bits would change which experts are chosen.
_ROUTING_BIASES = ("e_score_correction_bias", "expert_bias")


class _HeadFamily(NamedTuple):
    package: str  # Its name among mlx-vlm's drafters, and the model_type of a separate head.
    target_types: tuple[str, ...]  # The model_types that it can draft for.
    embedding: str = "embed_tokens"  # The name of the embeddings in the target's backbone.


_QWEN = _HeadFamily("qwen3_5_mtp", ("qwen3_5", "qwen3_5_moe", "qwen3_next"))
_NEMOTRON = _HeadFamily("nemotron_h_mtp", ("nemotron_h",), "embeddings")
_MELLUM = _HeadFamily("mellum_mtp", ("mellum",))
_LING = _HeadFamily("bailing_hybrid_mtp", ("bailing_moe_v3",), "word_embeddings")
_GEMMA = _HeadFamily("gemma4_assistant", ("gemma4", "gemma4_text", "gemma4_unified"))
# The family of each model_type whose own checkpoint can hold a head.
_BUNDLED = {
    name: family for family in (_QWEN, _NEMOTRON, _MELLUM, _LING) for name in family.target_types
}
# The family of each model_type that a head's checkpoint can have.
_FAMILIES = {
    **_BUNDLED,
    **{family.package: family for family in _BUNDLED.values()},
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _GEMMA),
}
_INDEXED = "its sparse attention picks keys with an indexer, which the paged tier does not run"
_STREAMS = "it continues from several streams of the model's state, before the final norm"
# Why each other model for which mlx-vlm has an MTP drafter cannot use it, by model_type.
_REFUSED = {
    **dict.fromkeys(("glm_moe_dsa", "glm5_next", "hy_v4", "mistral5"), _INDEXED),
    **dict.fromkeys(("deepseek_v4", "qwen4_exp", "ernie5_5_moe"), _STREAMS),
    **dict.fromkeys(("inkling", "inkling_mm_model"), "its layers keep a recurrent state"),
    "bailing_hybrid": "mlx-vlm has only the head of BailingMoeV3ForCausalLM",
    "glm4_moe_lite": "mlx-vlm can extract its weights, but has no module that runs them",
    "granite_docling": "it is a chain of heads, each of which reads the one before it",
}


def has_head_weights(config: Config, tensor_names: Iterable[str]) -> bool:
    """Return whether a model's own checkpoint holds an MTP head that `build_head` can load."""
    family = _BUNDLED.get(_model_type(config))
    if family is None or (family is not _QWEN and config.get("num_nextn_predict_layers") != 1):
        return False
    names = list(filter(_head_prefix(config).search, tensor_names))
    return bool(names) and not any(map(_FOREIGN_WEIGHT.search, names))


def check_head(head: Config, target: Config) -> None:
    """Refuse a head whose config shows that it was not made for the target."""
    head_type, target_type = _model_type(head), _model_type(target)
    if reason := _REFUSED.get(target_type):
        raise ValueError(
            f"metal-plugin cannot run the MTP head of a {target_type} model: {reason}. Use "
            "`ngram` or `draft_model`."
        )
    if head_type not in _FAMILIES or target_type not in _FAMILIES[head_type].target_types:
        raise ValueError(
            f"A {head_type} checkpoint has no MTP head for a {target_type} model. The `mtp` method "
            f"takes the heads of {', '.join(_BUNDLED)}, and Gemma 4 with its assistant as "
            '"model". For others, use `ngram` or `draft_model`.'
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
    weights = checkpoint.weights(_head_prefix(config))
    if _model_type(config) in _BUNDLED and not (weights := _head_of_target(config, weights)):
        raise ValueError(
            f"{checkpoint.folder} has no MTP weights, which converting to MLX usually drops. Give "
            'the separate MTP drafter of this model as "model" in --speculative-config.'
        )
    try:
        module = _head_module(config)
        weights = module.sanitize(weights)
        assign_weights(module, weights, config, dtype, ("", "mtp.", "language_model.mtp."))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"mlx-vlm cannot load the MTP head in {checkpoint.folder}: {error} Give a head in "
            'MLX\'s format or in 16 bits as "model" in --speculative-config.'
        ) from error
    biases = [(name, weight) for name, weight in weights.items() if name.endswith(_ROUTING_BIASES)]
    module.load_weights(biases, strict=False)
    return _bind(module, config, target, dtype)


def sketch_head(config: Config, target: DecoderModel, dtype: mx.Dtype) -> MtpHead | AssistantHead:
    """Return the head of this config, bound to the target, with random weights that stay lazy."""
    config = to_mlx_lm_config(config)
    module = _head_module(config)
    module.set_dtype(dtype)
    module.eval()
    return _bind(module, config, target, dtype)


def _model_type(config: Config) -> str:
    """Return the model_type, or mlx-lm's name for it where two architectures share one."""
    name, architectures = config.get("model_type", ""), config.get("architectures") or [None]
    return MODEL_ARCHITECTURE_REMAPPING.get((name, architectures[0]), name)


def _head_module(config: Config) -> nn.Module:
    family, text = _FAMILIES[_model_type(config)], text_config(config)
    if text.get("model_type") == "qwen3_next":
        # Qwen3.5's layers run this head. They read M-RoPE's keys, whose axes are equal for text.
        rope = {key: text[key] for key in BASE_KEYS if key in text} | rope_parameters(text)
        pairs = int(text["head_dim"] * rope["partial_rotary_factor"]) // 2
        rope = {"type": "default"} | rope | {"mrope_section": [pairs, 0, 0]}
        text = {"norm_topk_prob": False} | text | {"rope_parameters": rope}
    package = import_vlm(f"speculative.drafters.{family.package}")
    return package.Model(package.ModelConfig.from_dict(config | {"text_config": text}))


def _bind(
    module: nn.Module, config: Config, target: DecoderModel, dtype: mx.Dtype
) -> MtpHead | AssistantHead:
    family = _FAMILIES[_model_type(config)]
    if family is _GEMMA:
        return AssistantHead(module, target)
    return (QwenMtpHead if family is _QWEN else MtpHead)(module, target, dtype, family.embedding)


def _head_prefix(config: Config) -> re.Pattern[str]:
    """Return what marks the name of a head's tensor. Ling stores its head as one more layer."""
    if _model_type(config) in _LING.target_types:
        return re.compile(rf"model\.layers\.{config.get('num_hidden_layers')}\.")
    return _HEAD_WEIGHT


def _head_of_target(config: Config, weights: Weights) -> Weights:
    """Return the head's tensors among a whole model's, named as its `sanitize` takes them."""
    family, marker = _BUNDLED[_model_type(config)], _head_prefix(config)
    # mlx-vlm adds 1 to each of Qwen's norms whose name starts with `mtp.`. A conversion to MLX has
    # done so already, which shows in the layout of its convolutions, and then the prefix must go.
    is_original = any(k.endswith("conv1d.weight") and v.shape[-1] != 1 for k, v in weights.items())
    prefix = "mtp." if family is _LING or (family is _QWEN and is_original) else ""
    return {prefix + k[found.end() :]: v for k, v in weights.items() if (found := marker.search(k))}
