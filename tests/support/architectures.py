"""A tiny config for every text architecture in mlx-lm.

A config holds the fields of the architecture's argument dataclass: those that `SHARED` names take
its value, other required ones are false or null, and `OVERRIDES` has the last word.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import io
import pkgutil

import mlx_lm.models
from mlx_lm.utils import MODEL_REMAPPING

VOCAB = 128
WINDOW = 24

LAYERS = 4
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
ROPE = {"rope_type": "default", "rope_theta": 1000.0}
YARN = {
    "type": "yarn",
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def each(value, names):
    return dict.fromkeys(names.split(), value)


# These keep one set of keys, so that a test can hand the same sizes to any of them.
PLAIN_TYPES = ("llama", "qwen2", "qwen3")
PLAIN = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}

SHARED = {
    **PLAIN,
    # Other spellings of the plain sizes.
    **each(VOCAB, "num_vocab vocab_size_per_layer_input"),
    **each(64, "hidden_dim d_model n_embd model_dim block_dim dim_model_base n_inner"),
    **each(64, "ffn_hidden_size ff_intermediate_size intermediate_size_mlp block_ff_dim"),
    **each(64, "dense_intermediate_size"),
    **each(LAYERS, "num_layers n_layers n_layer num_transformer_layers"),
    **each(4, "num_heads n_heads n_head swa_num_attention_heads"),
    **each(2, "num_kv_heads n_kv_heads num_attention_groups swa_num_key_value_heads"),
    **each(16, "v_head_dim swa_head_dim swa_v_head_dim kv_channels hidden_size_per_head"),
    **each(1024, "n_ctx n_positions block_size model_max_length"),
    **each(1e-5, "layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps post_norm_eps"),
    # Attention.
    **each(1000.0, "rotary_emb_base rope_embedding_base"),
    **each(100.0, "rope_local_base_freq rope_local_theta swa_rope_theta"),
    **each(0.5, "partial_rotary_factor rotary_pct"),
    **each(True, "use_qk_norm qk_norm"),
    "rotary_dim": 8,
    "query_pre_attn_scalar": 16,
    "attention_multiplier": 0.25,
    **each(WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    **each(WINDOW, "attention_chunk_size loop_window_size"),
    "sliding_window_pattern": 2,
    "layer_types": [SLIDING, FULL] * 2,
    # Latent and sparse attention. With few index heads, many keys tie at a score of zero.
    **each(32, "kv_lora_rank q_lora_rank"),
    **each(16, "qk_nope_head_dim index_head_dim index_topk"),
    "qk_rope_head_dim": 8,
    "index_n_heads": 16,
    # Experts.
    **each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    **each(32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    **each(32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **each(32, "share_expert_dim moe_hidden_size"),
    **each(1, "n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts"),
    **each(1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    **each(1, "decoder_sparse_step moe_layer_freq"),
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    # Recurrent layers.
    **each(32, "linear_key_head_dim linear_value_head_dim"),
    **each(32, "state_size ssm_state_size mamba_d_state"),
    **each(4, "linear_conv_kernel_dim conv_kernel mamba_d_conv conv1d_width"),
    "linear_num_value_heads": 4,
    **each(8, "mamba_n_heads mamba_num_heads time_step_rank"),
    **each(16, "mamba_d_head mamba_head_dim"),
    **each(2, "linear_num_key_heads mamba_expand n_groups mamba_n_groups"),
    **each(2, "full_attention_interval layer_group_size group_norm_size"),
    **each(True, "use_conv_bias mamba_conv_bias"),
    "conv_L_cache": 3,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    },
    # Scales.
    **each(1.0, "routed_scaling_factor logits_scaling embedding_multiplier residual_multiplier"),
    **each(1.0, "scale_depth scale_emb output_multiplier"),
    **each(30.0, "logits_soft_cap gegelu_limit"),
}

# The model type in a wrapper's `text_config`.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "kimi_k2",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "mistral",
    "qwen2_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
# The module and the dataclass that read `text_config`, where no model type resolves to them.
NESTED = {
    "gemma3n": ("gemma3n", "TextConfig"),
    **{name: (name, "TextArgs") for name in ("kimi_k3", "llama4", "minimax_m3_vl", "muse_spark")},
    **each(("qwen3_5", "TextModelArgs"), "qwen3_5 qwen3_5_moe prism_hadamard_qwen35"),
}

LATENT = {"num_key_value_heads": 4, "rope_scaling": YARN}
ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
ROPE_BY_LAYER = {"rope_parameters": {FULL: ROPE, SLIDING: ROPE | {"rope_theta": 100.0}}}
QUERY_SCALING = ROPE | YARN | {"llama_4_scaling_beta": 0.5}
GEMMA_SHARING = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
LFM2 = {"layer_types": ["conv", FULL] * 2}
LONGCAT = {
    "num_layers": 2,  # each holds two attention layers
    "zero_expert_num": 1,
    "n_routed_experts": 3,
    "zero_expert_type": "identity",
    **each(True, "mla_scale_q_lora mla_scale_kv_lora"),
}
QWEN3_5 = {
    "layer_types": [LINEAR, FULL] * 2,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
DENSE = each(..., "num_experts num_experts_per_tok")

# Text model keys, by module. An ellipsis leaves the key out.
OVERRIDES = {
    "phixtral": {"vocab_size": VOCAB},  # which vLLM reads, and mlx-lm does not
    "afm7": {"num_kv_reuse_layers": 2},
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "bailing_moe_v3": {"head_dim": 32},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    **each(LATENT, "deepseek_v2 deepseek_v3 deepseek_v32"),
    "deepseek_v41": {
        "num_key_value_heads": 1,
        **each(32, "head_dim index_head_dim"),
        "o_groups": 2,
        "o_lora_rank": 16,
        "num_hidden_layers": 5,
        "compress_ratios": [0, 2, 2, 1, 1],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
        "candidate_source_layer_id": 3,
        "candidate_topk_blocks": 4,
    },
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gear": {"layer_types": ["conv_mixer", SLIDING, "conv_mixer", FULL]},
    "gemma3n": {
        **GEMMA_SHARING,
        "activation_sparsity_pattern": [0.95] + [0.0] * 5,
        "altup_num_inputs": 4,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 8,
    },
    "gemma4_text": GEMMA_SHARING | {"global_head_dim": 32, "partial_rotary_factor": 1.0},
    "glm4_moe_lite": {"num_key_value_heads": 4, "partial_rotary_factor": 1.0},
    "glm_moe_dsa": ROUTER | {"num_key_value_heads": 4, "rope_parameters": ROPE},
    "gpt_bigcode": {"num_key_value_heads": 1},
    **each({"num_key_value_heads": 4}, "gpt2 gpt_neox gptj qwen youtu_llm"),
    "gpt_oss": {"rope_scaling": YARN},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 10.0},
        **each(True, "use_mixed_mlp_moe use_cla"),
        "cla_share_factor": 2,
    },
    "jamba": {
        **each(2, "attn_layer_period expert_layer_period"),
        **each(1, "attn_layer_offset expert_layer_offset"),
    },
    **each(ROPE_BY_LAYER, "laguna mellum spark2_5"),
    "kimi_k3": {"attn_res_block_size": 2},
    "lfm2": LFM2 | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.0},
    "lfm2_moe": LFM2,
    "llama4": {
        "num_experts_per_tok": 1,  # mlx-lm accepts no more
        "interleave_moe_layer_step": 2,
        "floor_scale": 16,
        "attn_scale": 0.5,
    },
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": LONGCAT | {"attention_method": "MLA"},
    "longcat_flash_ngram": LONGCAT | {"ngram_vocab_size_ratio": 2},
    "mamba2": {"num_heads": 8, "intermediate_size": 128, "time_step_limit": [0.0, 100.0]},
    "mimo_v2_flash": {
        **ROUTER,
        "hybrid_layer_pattern": [1, 0] * 2,
        "moe_layer_freq": [0, 1, 1, 1],
        "add_swa_attention_sink_bias": True,
    },
    "minicpm3": {
        "num_key_value_heads": 4,
        "rope_scaling": {"type": "longrope", "original_max_position_embeddings": 32}
        | each([1.0, 1.5, 2.0, 3.0], "short_factor long_factor"),
    },
    "minimax_m3_vl": {
        "layer_types": [FULL, "minimax_m3_sparse"] * 2,
        "moe_layer_freq": [0, 1, 1, 1],
        "index_n_heads": 2,
        **each(4, "index_block_size index_topk_blocks"),
    },
    "ministral3": {"rope_parameters": QUERY_SCALING},
    "mistral4": {"num_key_value_heads": 4, "rope_parameters": QUERY_SCALING},
    "muse_spark": {
        "rope_parameters": ROPE,
        "layer_rope_theta": [1000.0, 0] * 2,
        "num_shared_experts": 0,
        "final_logit_softcapping": 30.0,
    },
    "nanbeige": {"num_loops": 2},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [
            {"attention": attention, "ffn": {"ffn_mult": 1.0}}
            for attention in (
                {"n_heads_in_group": 2},
                {"no_op": True},
                {"replace_with_linear": True},
                {"n_heads_in_group": 4},
            )
        ]
    },
    "nemotron_h": {"num_hidden_layers": 5, "hybrid_override_pattern": "M*EM-", "layer_types": ...},
    "olmo_hybrid": {"layer_types": [LINEAR, FULL] * 2, "linear_allow_neg_eigval": True},
    "openelm": {
        "num_query_heads": [2, 4, 4, 6],
        "num_kv_heads": [1, 2, 2, 3],
        "ffn_multipliers": [1.0] * LAYERS,
        "ffn_dim_divisor": 16,
    },
    "phi3small": {
        "vocab_size": 100352,  # it writes -inf to fixed token ids, with no bounds check
        "dense_attention_every_n_layers": 2,
        "blocksparse_block_size": 32,
        "blocksparse_num_local_blocks": 1,
        "blocksparse_vert_stride": 4,
    },
    "plamo": {"n_shared_head": 2},
    "prism_hadamard_qwen35": QWEN3_5 | DENSE | {"intermediate_size": 128},
    "qwen3_5": QWEN3_5 | DENSE,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_next": {"layer_types": [LINEAR, FULL] * 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "rwkv7": {
        "head_dim": 32,
        **each(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    },
    "smollm3": each(..., "layer_types sliding_window"),
}

# Keys beside `model_type`, by model type.
TOP_LEVEL = {
    **{
        model_type: {"architectures": [class_name]}
        for model_type, class_name in {
            "deepseek_v3": "DeepseekV3ForCausalLM",
            "gemma3": "Gemma3ForConditionalGeneration",
            "gemma3_text": "Gemma3ForCausalLM",
            "gemma4": "Gemma4ForConditionalGeneration",
            "gemma4_text": "Gemma4ForCausalLM",
            "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
            "gpt_oss": "GptOssForCausalLM",
            "kimi_k2": "DeepseekV3ForCausalLM",
            "lfm2": "Lfm2ForCausalLM",
            "nemotron_h": "NemotronHForCausalLM",
            "qwen3_5": "Qwen3_5ForConditionalGeneration",
            "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
            "qwen3_next": "Qwen3NextForCausalLM",
        }.items()
    },
    "prism_hadamard_qwen35": {
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [
            {
                "path": "model.layers.0.mlp.down_proj",
                "embedding": False,
                "dtype": "float16",
                "block": 0,
            }
        ],
    },
}


def module_named(name):
    return importlib.import_module(f"mlx_lm.models.{name}")


@functools.cache
def is_architecture(name):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            module = module_named(name)
    except SystemExit:  # olmo exits unless ai2-olmo is installed
        return False
    return hasattr(module, "Model") and hasattr(module, "ModelArgs")


def architectures():
    names = (module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__))
    return sorted(filter(is_architecture, names))


def values_for(name, args_class):
    if name in PLAIN_TYPES:
        return PLAIN
    values = {"max_position_embeddings": PLAIN["max_position_embeddings"]}
    for field in dataclasses.fields(args_class):
        required = field.default is field.default_factory is dataclasses.MISSING
        if field.name in SHARED:
            values[field.name] = SHARED[field.name]
        elif required and field.name != "model_type":
            values[field.name] = False if field.type in (bool, "bool") else None
    values |= OVERRIDES.get(name, {})
    return {key: value for key, value in values.items() if value is not ...}


def config_for(name, **changes):
    """`name` is a module of `mlx_lm.models` or a model type that mlx-lm maps to one."""
    module = MODEL_REMAPPING.get(name, name)
    config = {"model_type": name} | TOP_LEVEL.get(name, {})
    if module in WRAPPERS:
        text = config_for(WRAPPERS[module])
        text.pop("architectures", None)
    elif module in NESTED:
        home, args_name = NESTED[module]
        text = values_for(module, getattr(module_named(home), args_name))
        text = {"model_type": f"{module}_text"} | text
    else:
        config |= values_for(module, module_named(module).ModelArgs)
        return copy.deepcopy(config | changes)
    text |= changes
    # Some wrappers read these from the top level.
    config |= {key: text[key] for key in ("vocab_size", "tie_word_embeddings") if key in text}
    return copy.deepcopy(config | {"text_config": text})
