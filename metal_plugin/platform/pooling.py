"""Tells vLLM which checkpoints pool, and refuses what the worker would not do for them."""

import functools
import re
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.config.model import try_match_architecture_defaults
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.pooler.activations import get_act_fn
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.adapters import SequenceClassificationConfig
from vllm.pooling_params import PoolingParams

from metal_plugin.models.vlm import INSTALL, has_vlm
from metal_plugin.platform.checks import checkpoint_config
from metal_plugin.tasks.pooling.encoders import encoder_source, is_encoder, max_positions
from metal_plugin.tasks.pooling.heads import REWARD_LABELS, Kind, kind_of, label_tokens
from metal_plugin.tasks.pooling.pooler import TOKEN_TYPES
from metal_plugin.tasks.pooling.sentences import check_modules, tokenizer_length

_ENCODER = re.compile(
    r"(Bert|ModernBert|(XLM)?Roberta)(Model|ForMaskedLM|For(Sequence|Token)Classification)"
    r"|MLXForCausalLM"  # which stands for none
)


def register_poolers(stub: type, config: Any, overrides: Any) -> None:
    """Replaces the entries of this checkpoint's pooling architectures with variants of `stub`."""
    given = overrides.get("architectures") if isinstance(overrides, dict) else None
    if encodes := is_encoder(config.checkpoint):
        # vLLM reads this, and transformers 5 no longer saves it.
        vars(config).setdefault("position_embedding_type", "absolute")
    for name in given or config.architectures:
        match = try_match_architecture_defaults(name)
        if encodes or (match and match[1][0] == "pooling" and "MTP" not in name):
            ModelRegistry.register_model(name, _pooling_model(stub, name, encodes))


@functools.cache
def _pooling_model(stub: type, name: str, encodes: bool) -> type:
    traits = {
        "compute_logits": None,
        "is_pooling_model": True,
        "default_seq_pooling_type": "CLS" if encodes else "LAST",
        "default_tok_pooling_type": "STEP" if "ProcessReward" in name else "ALL",
        "score_type": "cross-encoder" if "SequenceClassification" in name else "bi-encoder",
    }
    return type("PoolingModel", (stub,), traits)


def configure_pooling(config: VllmConfig) -> None:
    model = config.model_config
    if model.runner_type != "pooling":
        return
    saved, kind = checkpoint_config(model), kind_of(model)
    if is_encoder(saved):
        _configure_encoder(model, saved, kind)
    else:
        _configure_decoder(config, kind)
    check_modules(model, embeds=kind is Kind.EMBEDDING)
    if model.original_max_model_len in (None, -1) and (length := tokenizer_length(model)):
        model.max_model_len = min(model.max_model_len, length)
    if model.pooler_config.task not in (None, *kind.value):
        raise ValueError(
            f"{model.architecture} cannot do the task {model.pooler_config.task}. In "
            f"--pooler-config, choose {' or '.join(kind.value)}."
        )
    if kind is not Kind.EMBEDDING:
        get_act_fn(model.hf_config, static_num_labels=False)  # which refuses unknown ones
    if refused := [flag for flag, given in _unhonoured(config, kind).items() if given]:
        raise ValueError(
            f"metal-plugin does not support {', '.join(refused)} for this pooling model. Start "
            f"without {'it' if len(refused) == 1 else 'them'}."
        )


def _configure_encoder(model: ModelConfig, saved: dict[str, Any], kind: Kind) -> None:
    if not has_vlm():
        raise ValueError(f"{model.model} is an encoder, and encoders need mlx-vlm. {INSTALL}")
    if not _ENCODER.fullmatch(model.architecture):
        raise ValueError(
            f"metal-plugin does not support the head of {model.architecture}. Choose an encoder "
            "that embeds, or that classifies sequences or tokens."
        )
    _, settings = encoder_source(saved)
    # MLX reads past the table of positions without a check.
    if model.max_model_len > (most := max_positions(saved)):
        if model.original_max_model_len not in (None, -1):
            raise ValueError(f"{model.model} has {most} positions. Lower --max-model-len to that.")
        model.max_model_len = most
    is_open = model._pooler_config_sources["seq_pooling_type"] != "user"
    if is_open and saved["model_type"] == "modernbert" and kind is Kind.POOLED_CLASSES:
        model.pooler_config.seq_pooling_type = settings.classifier_pooling.upper()


def _configure_decoder(config: VllmConfig, kind: Kind) -> None:
    model, name = config.model_config, config.model_config.architecture
    bidirectional = getattr(model.hf_text_config, "use_bidirectional_attention", None)
    if model.attn_type != "decoder" or "Bidirectional" in name or bidirectional in (True, "all"):
        raise ValueError(
            f"metal-plugin does not support decoders with bidirectional attention, as in {name}. "
            "Choose a causal one, or a BERT, RoBERTa, XLM-RoBERTa or ModernBERT encoder."
        )
    if "Reward" in name and name not in REWARD_LABELS:
        raise ValueError(
            f"metal-plugin does not support the head of {name}. These reward models work: "
            f"{', '.join(REWARD_LABELS)}, and any decoder's ForSequenceClassification."
        )
    if kind is Kind.CLASSES:
        SequenceClassificationConfig.verify_and_update_config(config)
    if label_tokens(model) and (
        kind is not Kind.CLASSES or not getattr(model.hf_text_config, "method", None)
    ):
        raise ValueError(
            "classifier_from_token needs two more --hf-overrides: architectures, ending in "
            "ForSequenceClassification, and a method, from_2_way_softmax or no_post_processing."
        )


def _unhonoured(config: VllmConfig, kind: Kind) -> dict[str, Any]:
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    pooler, encodes = model.pooler_config, model.attn_type != "decoder"
    whole = encodes or pooler.seq_pooling_type != "LAST"  # A step must hold the whole prompt.
    calibrated = pooler.logit_mean is not None or pooler.logit_sigma is not None
    budget = scheduler.max_num_scheduled_tokens or model.max_model_len
    return {
        "--enable-chunked-prefill": whole and scheduler.enable_chunked_prefill,
        "--enable-prefix-caching": whole and cache.enable_prefix_caching,
        "--long-prefill-token-threshold": whole and scheduler.long_prefill_token_threshold,
        "--max-num-scheduled-tokens": whole and budget < model.max_model_len,
        "--kv-cache-dtype": encodes and cache.cache_dtype != "auto",
        "--kv-cache-memory-bytes": encodes and cache.kv_cache_memory_bytes,
        "--num-gpu-blocks-override": encodes and cache.num_gpu_blocks_override,
        "--pooler-config returned_token_ids": pooler.returned_token_ids,
        "--pooler-config step_tag_id, unless pooling_type is STEP,": pooler.step_tag_id is not None
        and pooler.tok_pooling_type != "STEP",
        "--pooler-config dimensions": kind is not Kind.EMBEDDING and pooler.dimensions,
        "--pooler-config logit_mean or logit_sigma": kind is Kind.EMBEDDING and calibrated,
        "--speculative-config": config.speculative_config,
        "--logits-processors": model.logits_processors,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-lora": config.lora_config,
    }


def refuse_unsupported_pooling(params: PoolingParams) -> None:
    refused = [name for name in params.extra_kwargs or () if name != TOKEN_TYPES]
    if params.returned_token_ids:
        refused.append("returned_token_ids")
    # The prefix cache holds no hidden states.
    if params.task.startswith("token_") and params.skip_reading_prefix_cache is False:
        refused.append("skip_reading_prefix_cache")
    for name in refused:
        raise VLLMValidationError(
            f"metal-plugin does not support `{name}` in this task. Leave it out.", parameter=name
        )
