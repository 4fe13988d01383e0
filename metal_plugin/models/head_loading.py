"""Finds a draft head's weights, in the target's checkpoint or in one of their own."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_config

from metal_plugin.models.configs import as_mlx_reads
from metal_plugin.models.heads import AssistantHead, MtpHead
from metal_plugin.models.seam import ServedModel, Tier
from metal_plugin.models.vlm import INSTALL, has_vlm, import_vlm, load_part

MTP_FILES = "*mtp*.safetensors"  # where some checkpoints keep the head that they hold
_QWEN = ("qwen3_5", "qwen3_5_moe")
_GEMMA = ("gemma4", "gemma4_text", "gemma4_unified")
# A head's model_type: its module among mlx-vlm's drafters, and the types that it drafts for
_HEADS = {
    **dict.fromkeys((*_QWEN, "qwen3_5_mtp"), ("qwen3_5_mtp", _QWEN)),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), ("gemma4_assistant", _GEMMA)),
}


def check_head(head: dict[str, Any], target: dict[str, Any]) -> None:
    """What the two configs show."""
    kind, target_kind = head.get("model_type", ""), target.get("model_type")
    if target_kind not in _HEADS.get(kind, ("", ()))[1]:
        raise ValueError(
            f"A {kind} checkpoint has no MTP head for a {target_kind} model. The `mtp` method "
            'takes Qwen3.5-family heads, and Gemma 4 with its assistant as "model". For others, '
            "use `ngram` or `draft_model`."
        )
    own, theirs = (config.get("text_config", config) for config in (head, target))
    sizes = {
        "vocabulary": (own.get("vocab_size"), theirs.get("vocab_size")),
        "hidden size": (
            head.get("backbone_hidden_size", own.get("hidden_size")),
            theirs.get("hidden_size"),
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


def load_head(folder: Path, target: ServedModel, dtype: mx.Dtype) -> MtpHead | AssistantHead:
    """Its weights have not been read yet."""
    if target.tier is not Tier.PAGED:
        raise ValueError("The `mtp` method needs a model on the paged tier. Use `ngram`.")
    config = as_mlx_reads(load_config(folder))
    name, _ = _HEADS[config["model_type"]]
    package = import_vlm(f"speculative.drafters.{name}")
    config.setdefault("text_config", dict(config))
    module = package.Model(package.ModelConfig.from_dict(config))
    weights = {
        k: v for file in sorted(folder.glob("*.safetensors")) for k, v in mx.load(file).items()
    }
    if config["model_type"] in _QWEN:
        weights = _inner_head(weights, folder)
    try:
        load_part(
            module, module.sanitize(weights), config, dtype, ("", "mtp.", "language_model.mtp.")
        )
    except ValueError as error:
        raise ValueError(
            f"mlx-vlm cannot load the MTP head in {folder}: {error} Give a head in MLX's format "
            'or in 16 bits as "model" in --speculative-config.'
        ) from error
    return (
        MtpHead(module, target, dtype) if name == "qwen3_5_mtp" else AssistantHead(module, target)
    )


def _inner_head(weights: dict[str, mx.array], folder: Path) -> dict[str, mx.array]:
    # Under the prefix, mlx-vlm adds 1 to each norm. Conversion to MLX has done so already,
    # and shows in the layout of the convolutions.
    is_original = any(k.endswith("conv1d.weight") and v.shape[-1] != 1 for k, v in weights.items())
    prefix = "mtp." if is_original else ""
    head = {prefix + k.partition("mtp.")[2]: v for k, v in weights.items() if "mtp." in k}
    if not head:
        raise ValueError(
            f"{folder} has no MTP weights (`mtp.*`), which converting to MLX usually drops. Give "
            'the separate MTP drafter of this model as "model" in --speculative-config.'
        )
    return head
