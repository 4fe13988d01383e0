"""Pooling in the front end: which checkpoints pool, and what the worker would not do for them."""

import functools

from vllm.config import ModelConfig, VllmConfig
from vllm.config.model import try_match_architecture_defaults
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.pooler.activations import get_act_fn
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.adapters import SequenceClassificationConfig
from vllm.pooling_params import PoolingParams

from metal_plugin import upstream
from metal_plugin.features.interface import ParsedConfig
from metal_plugin.features.pooling.heads import HeadKind, head_kind, label_token_ids
from metal_plugin.features.pooling.pooler import TOKEN_TYPES
from metal_plugin.features.pooling.sentence_transformers import check_modules, tokenizer_length
from metal_plugin.models.configs import Config
from metal_plugin.models.families import encoders
from metal_plugin.models.families.rewards import REWARD_LABELS
from metal_plugin.models.hf_config import checkpoint_config
from metal_plugin.models.vlm import INSTALL, has_vlm
from metal_plugin.parallel.config import refuse_with_shards


def register_models(parsed: ParsedConfig, text_model: type) -> None:
    """Register a class that pools for each of the checkpoint's architectures that does."""
    if is_encoder := encoders.is_encoder(parsed.saved):
        # vLLM reads this, and transformers 5 no longer saves it.
        vars(parsed.hf_config).setdefault("position_embedding_type", "absolute")
    for name in parsed.hf_overrides.get("architectures") or parsed.hf_config.architectures:
        match = try_match_architecture_defaults(name)
        if is_encoder or (match and match[1][0] == "pooling" and "MTP" not in name):
            ModelRegistry.register_model(name, _pooling_model(text_model, name, is_encoder))


@functools.cache
def _pooling_model(text_model: type, name: str, is_encoder: bool) -> type:
    members = {
        "compute_logits": None,
        "is_pooling_model": True,
        "default_seq_pooling_type": "CLS" if is_encoder else "LAST",
        "default_tok_pooling_type": "STEP" if "ProcessReward" in name else "ALL",
        "score_type": "cross-encoder" if "SequenceClassification" in name else "bi-encoder",
    }
    return type("PoolingModel", (text_model,), members)


def check_and_update_config(vllm_config: VllmConfig) -> None:
    model_config = vllm_config.model_config
    saved, kind = checkpoint_config(model_config), head_kind(model_config)
    if encoders.is_encoder(saved):
        _configure_encoder(model_config, saved, kind)
    else:
        _configure_decoder(vllm_config, kind)
    check_modules(model_config, embeds=kind is HeadKind.EMBEDDING)
    if model_config.original_max_model_len in (None, -1) and (
        length := tokenizer_length(model_config)
    ):
        model_config.max_model_len = min(model_config.max_model_len, length)
    if model_config.pooler_config.task not in (None, *kind.value):
        raise ValueError(
            f"{model_config.architecture} cannot do the task {model_config.pooler_config.task}. In "
            f"--pooler-config, choose {' or '.join(kind.value)}."
        )
    if kind is not HeadKind.EMBEDDING:
        get_act_fn(model_config.hf_config, static_num_labels=False)  # This refuses an unknown one.
    if refused := [flag for flag, given in _ignored_flags(vllm_config, kind).items() if given]:
        raise ValueError(
            f"metal-plugin does not support {', '.join(refused)} for this pooling model. Start "
            f"without {'it' if len(refused) == 1 else 'them'}."
        )
    refuse_with_shards(vllm_config, "an embedding or scoring model")


def _configure_encoder(model_config: ModelConfig, saved: Config, kind: HeadKind) -> None:
    if not has_vlm():
        raise ValueError(
            f"{model_config.model} is an encoder, and encoders need mlx-vlm. {INSTALL}"
        )
    if not encoders.ENCODER_ARCHITECTURES.fullmatch(model_config.architecture):
        raise ValueError(
            f"metal-plugin does not support the head of {model_config.architecture}. Choose an "
            "encoder that embeds, or that classifies sequences or tokens."
        )
    encoders.check_encoder(saved)
    # MLX reads past the table of positions without a check.
    if model_config.max_model_len > (most := encoders.max_positions(saved)):
        if model_config.original_max_model_len not in (None, -1):
            raise ValueError(
                f"{model_config.model} has {most} positions. Lower --max-model-len to that."
            )
        model_config.max_model_len = most
    trained = encoders.classifier_pooling_type(saved) if kind is HeadKind.POOLED_CLASSES else None
    if trained and not upstream.user_chose_pooling_type(model_config):
        model_config.pooler_config.seq_pooling_type = trained


def _configure_decoder(vllm_config: VllmConfig, kind: HeadKind) -> None:
    model_config, name = vllm_config.model_config, vllm_config.model_config.architecture
    bidirectional = getattr(model_config.hf_text_config, "use_bidirectional_attention", None)
    if (
        model_config.attn_type != "decoder"
        or "Bidirectional" in name
        or bidirectional in (True, "all")
    ):
        raise ValueError(
            f"metal-plugin does not support decoders with bidirectional attention, as in {name}. "
            f"Choose a causal one, or a {encoders.ENCODER_NAMES} encoder."
        )
    if "Reward" in name and name not in REWARD_LABELS:
        raise ValueError(
            f"metal-plugin does not support the head of {name}. These reward models work: "
            f"{', '.join(REWARD_LABELS)}, and any decoder's ForSequenceClassification."
        )
    if kind is HeadKind.CLASSES:
        SequenceClassificationConfig.verify_and_update_config(vllm_config)
    if label_token_ids(model_config) and (
        kind is not HeadKind.CLASSES or not getattr(model_config.hf_text_config, "method", None)
    ):
        raise ValueError(
            "classifier_from_token needs two more --hf-overrides: architectures, ending in "
            "ForSequenceClassification, and a method, from_2_way_softmax or no_post_processing."
        )


def _ignored_flags(vllm_config: VllmConfig, kind: HeadKind) -> dict[str, object]:
    """Return, for each flag that would be ignored for this model, whether it was given."""
    model_config = vllm_config.model_config
    cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
    pooler, is_encoder = model_config.pooler_config, model_config.attn_type != "decoder"
    needs_one_step = is_encoder or pooler.seq_pooling_type != "LAST"
    calibrated = pooler.logit_mean is not None or pooler.logit_sigma is not None
    budget = scheduler.max_num_scheduled_tokens or model_config.max_model_len
    return {
        "--enable-chunked-prefill": needs_one_step and scheduler.enable_chunked_prefill,
        "--enable-prefix-caching": needs_one_step and cache.enable_prefix_caching,
        "--long-prefill-token-threshold": needs_one_step and scheduler.long_prefill_token_threshold,
        "--max-num-scheduled-tokens": needs_one_step and budget < model_config.max_model_len,
        "--kv-cache-dtype": is_encoder and cache.cache_dtype != "auto",
        "--kv-cache-memory-bytes": is_encoder and cache.kv_cache_memory_bytes,
        "--num-gpu-blocks-override": is_encoder and cache.num_gpu_blocks_override,
        "--pooler-config returned_token_ids": pooler.returned_token_ids,
        "--pooler-config step_tag_id, unless pooling_type is STEP,": pooler.step_tag_id is not None
        and pooler.tok_pooling_type != "STEP",
        "--pooler-config dimensions": kind is not HeadKind.EMBEDDING and pooler.dimensions,
        "--pooler-config logit_mean or logit_sigma": kind is HeadKind.EMBEDDING and calibrated,
        "--speculative-config": vllm_config.speculative_config,
        "--logits-processors": model_config.logits_processors,
        "--enable-prompt-embeds": model_config.enable_prompt_embeds,
        "--enable-lora": vllm_config.lora_config,
    }


def refuse_unsupported_params(params: PoolingParams) -> None:
    refused = [name for name in params.extra_kwargs or () if name != TOKEN_TYPES]
    if params.returned_token_ids:
        refused.append("returned_token_ids")
    # A token task needs every token's hidden state, and the prefix cache holds none.
    if params.task.startswith("token_") and params.skip_reading_prefix_cache is False:
        refused.append("skip_reading_prefix_cache")
    for name in refused:
        raise VLLMValidationError(
            f"metal-plugin does not support `{name}` in this task. Leave it out.", parameter=name
        )
