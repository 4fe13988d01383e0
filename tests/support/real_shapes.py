"""Configs with the published shapes of real models, for planning. Nothing evaluates them."""

from tests.support.architectures import config_for

FOUR_BITS = {"quantization": {"group_size": 64, "bits": 4}}

_QWEN_4B = config_for(
    "qwen3",
    vocab_size=151936,
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
    max_position_embeddings=262144,
)
_QWEN_27B = config_for(
    "qwen3_5",
    vocab_size=248320,
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    full_attention_interval=4,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_experts=0,
    max_position_embeddings=262144,
)
_QWEN_35B = config_for(
    "qwen3_5_moe",
    vocab_size=248320,
    hidden_size=2048,
    num_hidden_layers=40,
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=256,
    full_attention_interval=4,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    max_position_embeddings=262144,
)
_GEMMA_31B = config_for(
    "gemma4",
    vocab_size=262144,
    hidden_size=5376,
    intermediate_size=21504,
    num_hidden_layers=60,
    num_attention_heads=32,
    num_key_value_heads=16,
    head_dim=256,
    num_global_key_value_heads=4,
    global_head_dim=512,
    attention_k_eq_v=True,
    sliding_window=1024,
    layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 10,
    num_kv_shared_layers=0,
    hidden_size_per_layer_input=0,
    enable_moe_block=False,
    tie_word_embeddings=True,
    max_position_embeddings=262144,
)
_GPT_OSS_20B = config_for(
    "gpt_oss",
    vocab_size=201088,
    hidden_size=2880,
    intermediate_size=2880,
    num_hidden_layers=24,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    num_local_experts=32,
    num_experts_per_tok=4,
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 12,
    max_position_embeddings=131072,
)
_KIMI_K2 = config_for(
    "kimi_k2",
    vocab_size=163840,
    hidden_size=7168,
    intermediate_size=18432,
    moe_intermediate_size=2048,
    num_hidden_layers=61,
    num_attention_heads=64,
    num_key_value_heads=64,
    n_routed_experts=384,
    num_experts_per_tok=8,
    n_shared_experts=1,
    first_k_dense_replace=1,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    max_position_embeddings=131072,
)

QWEN_30B = FOUR_BITS | config_for(
    "qwen3_moe",
    vocab_size=151936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
)
# Its experts are published in this format, which is here given to its other weights too.
GPT_OSS_MXFP4 = _GPT_OSS_20B | {"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}


def _dflash2(target, target_layer_ids, mask_token_id, num_layers, intermediate_size):
    target = target["text_config"]
    return {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "vocab_size": target["vocab_size"],
        "hidden_size": target["hidden_size"],
        "num_target_layers": target["num_hidden_layers"],
        "intermediate_size": intermediate_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "is_causal": False,
        "layer_types": ["sliding_attention"] * num_layers,
        "sliding_window": 2048,
        "use_sliding_window": True,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
        "dflash_config": {
            "block_size": 8,
            "mask_token_id": mask_token_id,
            "target_layer_ids": target_layer_ids,
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 256,
            "selector_top_k": 16,
        },
    }


# These have the shapes of incoai's Qwen3.8-27B-DFlash2 and Qwen3.6-35B-A3B-DFlash2.
DFLASH2 = {
    "Qwen3.5-27B": _dflash2(_QWEN_27B, [5, 19, 33, 47, 61], 248070, 5, 17408),
    "Qwen3.5-35B-A3B": _dflash2(_QWEN_35B, [1, 6, 11, 16, 22, 27, 32, 37], 248077, 6, 6144),
}

# name: (config, billions of parameters as published)
MODELS = {
    "Qwen3-4B": (_QWEN_4B | FOUR_BITS, 4.0),
    "Qwen3.5-27B": (_QWEN_27B | FOUR_BITS, 27),
    "Gemma 4 31B": (_GEMMA_31B | FOUR_BITS, 31),
    "gpt-oss-20b": (_GPT_OSS_20B | FOUR_BITS, 21),
    "Qwen3.5-35B-A3B": (_QWEN_35B | FOUR_BITS, 35),
    "Kimi-K2": (_KIMI_K2 | FOUR_BITS, 1026),
}
