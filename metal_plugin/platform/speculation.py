"""Refuses, at start-up, a --speculative-config that the worker cannot follow."""

from dataclasses import fields

from vllm.config import SpeculativeConfig, VllmConfig

from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS
from metal_plugin.models.head_loading import check_head
from metal_plugin.models.loading import check_config
from metal_plugin.platform.checks import checkpoint_config

_METHODS = ("ngram", "draft_model", "mtp")
# These must keep their defaults.
_REFUSED = (
    *("quantization", "moe_backend", "attention_backend", "kv_cache_dtype", "draft_load_config"),
    *("rejection_sample_method", "enable_adaptive_verification", "prefill_context_kv_only"),
    *("index_share_for_mtp_iteration", "draft_lm_head_quantization", "speculator_options"),
    "use_local_argmax_reduction",
)


def check_speculation(config: VllmConfig) -> None:
    if (speculation := config.speculative_config) is None:
        return
    if (method := speculation.custom_method or speculation.method) not in _METHODS:
        raise ValueError(
            f"metal-plugin does not support the method {method} in --speculative-config. "
            f"These work: {', '.join(_METHODS)}."
        )
    for field in fields(SpeculativeConfig):
        if field.name in _REFUSED and getattr(speculation, field.name) != field.default:
            raise ValueError(
                f"metal-plugin does not support {field.name} in --speculative-config. Leave it out."
            )
    most = min(MAX_DECODE_TOKENS, config.cache_config.block_size) - 1
    if speculation.num_speculative_tokens > most:
        raise ValueError(
            f"num_speculative_tokens is {speculation.num_speculative_tokens}, and a step checks "
            f"at most {most} drafts for a request. Lower it."
        )
    draft = speculation.draft_model_config
    if method == "mtp":
        check_head(draft.hf_config.checkpoint, checkpoint_config(config.model_config))
    elif method == "draft_model":
        check_config(draft.hf_config.checkpoint, draft.trust_remote_code)
