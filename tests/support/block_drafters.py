"""Tiny DFlash, DSpark and EAGLE-3 drafters, and mlx-vlm's own loops as their reference."""

import copy
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import gemma4_text

from metal_plugin.features.spec_decode.loading import quantize_drafter
from metal_plugin.models.configs import text_config
from metal_plugin.models.vlm import import_vlm
from tests.support import tiny
from tests.support.architectures import FULL, SLIDING, config_for

WINDOW = 40
METHODS = {"dflash2": "dflash", "gemma4_dspark": "dspark", "eagle3_flat": "eagle3"}
_MARKOV = {"markov_rank": 16, "enable_confidence_head": True}


def config(kind, target="qwen3", **changes):
    """A config in the form in which such drafters are published."""
    text = text_config(config_for(target))
    layer = {
        "model_type": "qwen3",
        "vocab_size": text["vocab_size"],
        "hidden_size": text["hidden_size"],
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "tie_word_embeddings": False,
    }
    block = {"block_size": 8, "mask_token_id": 2, "target_layer_ids": [0, 2]}
    usual = layer | {"num_target_layers": text["num_hidden_layers"], "layer_types": [FULL] * 2}
    sliding = {"layer_types": [SLIDING] * 2, "sliding_window": WINDOW, "use_sliding_window": True}
    convolution = {"conv_kernel_size": 2, "conv_group_size": 16}
    selector = {"selector_rank": 16, "selector_top_k": 4}
    eagle = {"draft_vocab_size": 96}
    eagle_layer = layer | {"model_type": "llama", "num_hidden_layers": 1}
    return {
        "dflash": usual
        | sliding
        | {"architectures": ["DFlashDraftModel"], "layer_types": [SLIDING, FULL]}
        | {"block_size": 8, "dflash_config": block},
        "dflash2": usual
        | sliding
        | {"architectures": ["DFlash2DraftModel"], "is_causal": False}
        | {"dflash_config": block | convolution | selector},
        "dspark": usual
        | block
        | _MARKOV
        | {"architectures": ["Qwen3DSparkModel"], "block_size": 7},
        "gemma4_dspark": usual
        | block
        | _MARKOV
        | {"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text", "block_size": 7}
        | {"global_head_dim": 32, "rope_parameters": {FULL: layer["rope_parameters"]}},
        "eagle3": eagle
        | {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        | {"transformer_layer_config": eagle_layer, "norm_before_residual": True}
        | {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "speculators_config": {}},
        "eagle3_flat": eagle | eagle_layer | {"architectures": ["LlamaForCausalLMEagle3"]},
    }[kind] | changes


def method(kind):
    return METHODS.get(kind, kind)


def build(saved):
    """Return mlx-vlm's module, with the settings that vLLM gives a config which leaves them out."""
    saved = copy.deepcopy(saved)
    if "LlamaForCausalLMEagle3" in saved["architectures"]:  # The target has 8 layers.
        own = {"model_type": "eagle3", "target_layer_ids": [2, 4, 5]}
        saved |= own | {"transformer_layer_config": dict(saved)}
    saved.setdefault("is_causal", None)
    package, _ = import_vlm("utils").get_model_and_args(saved)
    mx.random.seed(1)
    module = package.Model(package.ModelConfig.from_dict(saved))
    for layer in module.layers if saved.get("attention_bias") else ():
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            layer.self_attn[name] = nn.Linear(*layer.self_attn[name].weight.shape[::-1])
    tiny.randomize(module)
    for layer in module.layers:  # mlx-vlm's loop fails on Gemma 4's layers, which have none.
        layer.self_attn.v_proj = layer.self_attn.get("v_proj")
    if module.get("d2t") is not None:
        module.d2t = mx.arange(len(module.d2t)).astype(mx.int32) // 4
    return module


def save(folder, saved, module=None):
    weights = dict(tree_flatten((module or build(saved)).parameters()))
    if "LlamaForCausalLMEagle3" in saved["architectures"]:
        weights = {k.replace("layers.0.", "midlayer."): v for k, v in weights.items()}
        del weights["embed_tokens.weight"]
    return tiny.write(folder, saved, weights)


def options(kind, folder, num_drafts=7):
    config = {"method": method(kind), "model": str(folder), "num_speculative_tokens": num_drafts}
    return {"speculative_config": config}


def vlm_target(model_type, folder):
    """Return mlx-vlm's own implementation of a tiny target, with the folder's weights."""
    saved = json.loads((folder / "config.json").read_text())
    package = import_vlm(f"models.{model_type}")
    saved = {"vision_config": {}, "audio_config": {}} | saved if "text_config" in saved else saved
    args = package.ModelConfig.from_dict(copy.deepcopy(saved))
    args = import_vlm("utils").update_module_configs(args, package, saved, ["text", "vision"])
    language_model = import_vlm(f"models.{model_type}.language").LanguageModel
    if model_type == "qwen3_5":
        model = language_model(args.text_config, args)
    elif model_type == "gemma4":  # The two libraries have different defaults for RoPE.
        args.text_config.rope_parameters = gemma4_text.ModelArgs().rope_parameters
        model = language_model(args.text_config)
    else:
        model = language_model(args)
    weights = mx.load(str(folder / "model.safetensors"))
    model.load_weights([(k.removeprefix("language_model."), v) for k, v in weights.items()])
    model.eval()
    return model


def quantized(module):
    quantize_drafter(module)
    assert any(isinstance(inner, nn.QuantizedLinear) for inner in module.modules())
    return module


def vlm_loop(target, drafter, tokens, num_drafts, max_tokens, first=None):
    """Run mlx-vlm's loop after a prompt, and return the new tokens and the drafts of each pass.

    `first` takes the place of the token that the prompt gives.
    """
    is_eagle = hasattr(drafter.config, "capture_layer_ids")
    layer_ids = drafter.config.capture_layer_ids if is_eagle else drafter.config.target_layer_ids
    cache, inputs = import_vlm("models.cache").make_prompt_cache(target), mx.array([tokens])
    target._position_ids = target._rope_deltas = None
    output = target(inputs, cache=cache, capture_layer_ids=layer_ids)
    hidden = mx.concatenate(output.hidden_states, axis=-1)
    first = output.logits[0, -1].argmax().item() if first is None else first

    made, draft_block = [], type(drafter).draft_block

    def recording(*args, **kwargs):
        drafts = draft_block(drafter, *args, **kwargs)
        made.append(drafts[0].tolist())
        return drafts

    # The loop would otherwise vary the size of a block, on which the drafts depend.
    drafter.draft_block = drafter.draft_block_greedy = recording
    drafter.prefer_requested_block_size, drafter.choose_block_ceiling = True, None
    settings = {"first_bonus": first, "max_tokens": max_tokens + num_drafts}
    settings |= {"sampler": lambda x: mx.argmax(x, -1), "draft_block_size": 1 + num_drafts}
    if is_eagle:
        loop = import_vlm("speculative.eagle3")._eagle3_rounds
        settings |= {"prompt_tokens": inputs, "greedy_sampling": True}
    else:
        loop = import_vlm("speculative.dflash")._dflash_rounds
    new = [first]
    for token, _ in loop(target, drafter, cache, hidden, **settings):
        new.append(token)
        if len(new) == max_tokens:
            return new, made
    raise AssertionError("the loop ended early")
