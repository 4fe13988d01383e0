"""Refuses, at start-up, a --speculative-config that the worker cannot follow."""

from dataclasses import fields

from vllm.config import SpeculativeConfig, VllmConfig

from metal_plugin.features.spec_decode.loading import NETWORK_METHODS, check_drafter
from metal_plugin.options import MAX_DRAFTS
from metal_plugin.parallel.config import refuse_with_shards

_METHODS = ("ngram", *NETWORK_METHODS)
# These fields of SpeculativeConfig must keep their defaults.
REFUSED_FIELDS = (
    *("quantization", "moe_backend", "attention_backend", "kv_cache_dtype", "draft_load_config"),
    *("rejection_sample_method", "enable_adaptive_verification", "prefill_context_kv_only"),
    *("index_share_for_mtp_iteration", "draft_lm_head_quantization", "speculator_options"),
    *("use_local_argmax_reduction", "dspark_draft_topk", "xpress_topc"),
    *("fly_window_size", "fly_entropy_threshold", "fly_entropy_top_k"),
    *("suffix_decoding_max_tree_depth", "suffix_decoding_max_cached_requests"),
    *("suffix_decoding_corpus_tokens", "suffix_decoding_max_spec_factor"),
    "suffix_decoding_min_token_prob",
)


def check_speculative_config(vllm_config: VllmConfig) -> None:
    spec_config = vllm_config.speculative_config
    if (method := spec_config.custom_method or spec_config.method) not in _METHODS:
        raise ValueError(
            f"metal-plugin does not support the method {method} in --speculative-config. "
            f"These work: {', '.join(_METHODS)}."
        )
    for field in fields(SpeculativeConfig):
        default = getattr(field.default, "default", field.default)  # Some are pydantic's Field.
        if field.name in REFUSED_FIELDS and getattr(spec_config, field.name) != default:
            raise ValueError(
                f"metal-plugin does not support {field.name} in --speculative-config. Leave it out."
            )
    max_drafts = min(MAX_DRAFTS, vllm_config.cache_config.block_size - 1)
    if spec_config.num_speculative_tokens > max_drafts:
        raise ValueError(
            f"num_speculative_tokens is {spec_config.num_speculative_tokens}, and a step checks "
            f"at most {max_drafts} drafts for a request. Lower it."
        )
    if method != "ngram":
        check_drafter(vllm_config)
    if vllm_config.parallel_config.tensor_parallel_size == 1:
        refuse_with_shards(vllm_config, "--speculative-config")
    elif method != "ngram":
        refuse_with_shards(vllm_config, "--speculative-config, other than ngram")
