"""Builds mlx-vlm's drafters that read several layers of the target: DFlash, DSpark and EAGLE-3."""

import copy
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import initialize_rope

from metal_plugin.hooks import Weights
from metal_plugin.models.configs import Config, text_config
from metal_plugin.models.loading import assign_weights
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.vlm import INSTALL, has_vlm, import_vlm

# The packages among mlx-vlm's drafters that serve each of vLLM's methods.
PACKAGES = {
    "dflash": ("qwen3_dflash", "gemma4_dflash", "dflash2"),
    "dspark": ("dspark", "gemma4_dspark"),
    "eagle3": ("eagle3",),
}
# These settings change what a drafter computes, and mlx-vlm's modules would ignore them.
_UNREAD = {"dflash": ("sample_from_anchor",), "dspark": (), "eagle3": ("fc_norm", "norm_output")}


class AuxDrafter(NamedTuple):
    """A drafter's module, and what it reads of the target."""

    module: nn.Module
    layer_ids: list[int]  # The target's layers whose outputs it reads, side by side.


def method_of(config: Config) -> str | None:
    """Return vLLM's method for a drafter's config, or None for any other config."""
    names = " ".join(
        [config.get("speculators_model_type") or "", *(config.get("architectures") or ())]
    )
    own = config.get("dflash_config") or {}
    if "dspark" in f"{names} {own.get('projector_type')}".lower() or "markov_rank" in config | own:
        return "dspark"
    return next((name for name in PACKAGES if name in names.lower()), "dflash" if own else None)


def sketch_aux_drafter(method: str, config: Config, target: Config) -> AuxDrafter:
    """Return the drafter with lazy random weights, or raise if it does not fit the target."""
    if not has_vlm():
        raise ValueError(f"The `{method}` method needs mlx-vlm. {INSTALL}")
    if (found := method_of(config)) != method:
        advice = f'Use "method": "{found}".' if found else f"Give the model's {method} drafter."
        raise ValueError(f'The "model" in --speculative-config is no {method} drafter. {advice}')
    given = config | (config.get("dflash_config") or {})
    if unread := [name for name in _UNREAD[method] if given.get(name)]:
        raise ValueError(f"mlx-vlm lacks this drafter's `{unread[0]}`. Use another drafter.")
    target = text_config(target)
    config = _for_mlx_vlm(method, copy.deepcopy(config), target["num_hidden_layers"])
    if (name := import_vlm("utils").get_model_type(config)) not in PACKAGES[method]:
        raise ValueError(
            f"metal-plugin cannot run a drafter of the type {name}. For `{method}` it has "
            f"{', '.join(PACKAGES[method])}."
        )
    package = import_vlm(f"speculative.drafters.{name}")
    try:
        args = package.ModelConfig.from_dict(config)
    except (TypeError, KeyError, ValueError) as error:
        raise ValueError(f"mlx-vlm cannot read the drafter's config.json: {error}") from error
    layer_ids = list(getattr(args, "capture_layer_ids", args.target_layer_ids))
    _check_fit(config, layer_ids, target)
    module = package.Model(args)
    if method == "eagle3":
        _finish_eagle3(module, config["transformer_layer_config"], target)
    elif config.get("attention_bias"):  # mlx-vlm's block drafters ignore this setting.
        for layer in module.layers:
            for projection in layer.self_attn.children().values():
                if isinstance(projection, nn.Linear):
                    projection.bias = mx.zeros(len(projection.weight))
    return AuxDrafter(module, layer_ids)


def assign_drafter_weights(
    module: nn.Module, weights: Weights, config: Config, dtype: mx.Dtype
) -> None:
    """Give a sketched drafter its checkpoint's weights, which are not read yet."""
    # EAGLE-3's own releases have one layer, under another name.
    weights = {name.replace("midlayer.", "layers.0."): w for name, w in weights.items()}
    if method_of(config) == "eagle3" and "embed_tokens" not in module:
        weights = {name: w for name, w in weights.items() if not name.startswith("embed_tokens.")}
    try:
        assign_weights(module, module.sanitize(weights), config, dtype)
    except ValueError as error:
        raise ValueError(
            f"mlx-vlm cannot load the drafter's weights: {error} Give a drafter in 16 bits or in "
            "MLX's format."
        ) from error


def borrow_embeddings(module: nn.Module, target: DecoderModel, dtype: mx.Dtype) -> None:
    """Give a drafter the target's embeddings and output head, where it has none of its own.

    They are set as functions, so that they do not count among the drafter's weights.
    """
    backbone = target.trace.backbone
    names = (name for name in ("embed_tokens", "embeddings") if name in backbone)
    if (embedding := backbone.get(next(names, None))) is None:
        raise ValueError("metal-plugin cannot find this model's embeddings, which drafters share.")
    if "embed_tokens" not in module:
        module.embed_tokens = partial(_embed, embedding, dtype)
        module.embed_scale = getattr(backbone, "embed_scale", 1.0)
    if "lm_head" not in module:
        heads = (owner["lm_head"] for owner in target.module.modules() if "lm_head" in owner)
        head_dtype = embedding(mx.array([0])).dtype
        module.lm_head = partial(_project, next(heads, embedding.as_linear), head_dtype)


def _embed(embedding: nn.Module, dtype: mx.Dtype, token_ids: mx.array) -> mx.array:
    return embedding(token_ids).astype(dtype)


def _project(head: nn.Module, dtype: mx.Dtype, hidden_states: mx.array) -> mx.array:
    return head(hidden_states.astype(dtype))


def _for_mlx_vlm(method: str, config: Config, num_target_layers: int) -> Config:
    """Return a drafter's config in a form that mlx-vlm reads as vLLM would."""
    # These ids count the embeddings as layer 0, and mlx-vlm takes them for layers' outputs.
    if layer_ids := config.get("aux_hidden_state_layer_ids"):
        config["aux_hidden_state_layer_ids"] = [index - 1 for index in layer_ids]
    if method != "eagle3":
        # With None, the sliding layers are causal and the others are not.
        config.setdefault("is_causal", None)
        if block_size := (config.get("dflash_config") or {}).get("block_size"):
            config["block_size"] = block_size
        return config
    if "transformer_layer_config" in config:
        config.setdefault("norm_before_residual", True)
    else:  # EAGLE-3's own releases have the layer's settings at the top level.
        config |= {"transformer_layer_config": dict(config), **(config.get("eagle_config") or {})}
    usual_ids = [2, num_target_layers // 2, num_target_layers - 3]
    return config | {
        "model_type": "eagle3",
        "draft_vocab_size": config.get("draft_vocab_size")
        or config["transformer_layer_config"]["vocab_size"],
        "target_layer_ids": config.get("eagle_aux_hidden_state_layer_ids") or usual_ids,
    }


def _check_fit(config: Config, layer_ids: list[int], target: Config) -> None:
    own = config.get("transformer_layer_config", {}) | config | (config.get("dflash_config") or {})
    sizes = {
        "vocabulary": (own.get("vocab_size"), target.get("vocab_size")),
        "hidden size": (own.get("target_hidden_size") or own["hidden_size"], target["hidden_size"]),
        "number of layers": (own.get("num_target_layers"), target["num_hidden_layers"]),
    }
    advice = "Use the drafter that was released for this model."
    for name, (size, actual) in sizes.items():
        if size and actual and size != actual:
            raise ValueError(
                f"The drafter is for a model whose {name} is {size}, and this one's is {actual}. "
                f"{advice}"
            )
    if not all(0 <= index < target["num_hidden_layers"] for index in layer_ids):
        raise ValueError(
            f"The drafter reads the layers {layer_ids}, and the model has "
            f"{target['num_hidden_layers']}. {advice}"
        )


def _finish_eagle3(module: nn.Module, layer_config: Config, target: Config) -> None:
    """Drop embeddings that are the target's, and add the RoPE scaling that mlx-vlm leaves out."""
    if module.hidden_size == target["hidden_size"]:
        del module["embed_tokens"]
    args = module.config.transformer_layer_config
    if scaling := layer_config.get("rope_scaling") or layer_config.get("rope_parameters"):
        for layer in module.layers:
            layer.self_attn.rope = initialize_rope(
                args.head_dim,
                args.rope_theta,
                args.rope_traditional,
                scaling,
                args.max_position_embeddings,
            )
