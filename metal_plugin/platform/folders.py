"""Checks a model's small files before vLLM and transformers trip on them, or misread them."""

import math
from pathlib import Path

import msgspec
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.registry import cached_tokenizer_from_config
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from metal_plugin.models.user_files import (
    ValueKinds,
    check_downloaded,
    check_values,
    is_present,
    read_json,
    read_text,
)

# Only these sections of `config.json` are checked, since others hold free-form notes.
_SECTION = r"(text_config\.)?((rope_scaling|rope_parameters|quantization)\.(\w+\.)?)?"
_CONFIG = ValueKinds(
    integers=_SECTION + r"((hidden|intermediate|moe_intermediate|vocab|group)_size|head_dim|bits"
    r"|num_(hidden_layers|attention_heads|key_value_heads|(local_)?experts|experts_per_tok)"
    r"|sliding_window|(bos|eos|pad)_token_id)",
    numbers=_SECTION + r"(\w*norm_eps(ilon)?|rope_theta|(partial_rotary_|attention_)?factor"
    r"|(original_)?max_position_embeddings|beta_(fast|slow)|(low|high)_freq_factor)",
    booleans=_SECTION + r"(tie_word_embeddings|use_sliding_window|norm_topk_prob|truncate"
    r"|(attention|mlp)_bias)",
)
_GENERATION = ValueKinds(
    integers=r"top_k|max_new_tokens|(bos|eos|pad)_token_id",
    numbers=r"temperature|top_p|min_p|(repetition|presence|frequency)_penalty",
    booleans=r"skip_special_tokens",
)
_SAMPLING = ("temperature", "top_p", "min_p", "top_k", "repetition_penalty")
_GENERATION_FILE = "generation_config.json"
_TOKENIZER = ValueKinds(
    integers=r"vocab_size",
    numbers=r"model_max_length",
    booleans=r"add_(bos_token|eos_token|prefix_space)|split_special_tokens|do_lower_case"
    r"|clean_up_tokenization_spaces",
)
_TOKENIZER_JSON = ("special_tokens_map.json", "added_tokens.json", "chat_template.json")


def check_model_folder(folder: Path) -> None:
    check_values(folder / "config.json", read_json(folder / "config.json"), _CONFIG)
    if is_present(file := folder / _GENERATION_FILE):
        check_values(file, read_json(file), _GENERATION)


def check_overrides(overrides: object) -> None:
    """Check --hf-overrides as `config.json` is checked. YAML takes a number like 1e6 for text."""
    if isinstance(overrides, dict):
        check_values("--hf-overrides", overrides, _CONFIG)


def check_tokenizer_folder(folder: Path) -> None:
    # These may be left unfetched beside a `tokenizer.json`, which takes their place.
    is_older = not (folder / "tokenizer.json").exists()
    for names, check in (
        (("tokenizer_config.json",), _check_tokenizer_config),
        (_TOKENIZER_JSON, read_json),
        (("tokenizer.json",), _check_large_json),
        (("chat_template.jinja",), read_text),
        (("vocab.json",) if is_older else (), _check_large_json),
        (("tokenizer.model",) if is_older else (), check_downloaded),
    ):
        for file in filter(is_present, map(folder.joinpath, names)):
            check(file)


def _check_tokenizer_config(file: Path) -> None:
    # An infinite length is how some tokenizers say that they have no limit.
    limited = {key: value for key, value in read_json(file).items() if value != math.inf}
    check_values(file, limited, _TOKENIZER)


def _check_large_json(file: Path) -> None:
    """Check the syntax alone. Building the objects of a large vocabulary takes over a second."""
    try:
        msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
    except (OSError, ValueError, msgspec.MsgspecError):
        read_json(file)  # This names the cause and the fix.


def check_generation_config(model_config: ModelConfig) -> None:
    """Refuse defaults that would fail every request, or a file that vLLM would take for missing."""
    source, revision = model_config.generation_config, None
    if source in ("auto", "vllm"):
        source, revision = model_config.model, model_config.revision
    elif Path(source).is_file():
        raise ValueError(f"--generation-config takes the folder that holds {_GENERATION_FILE}.")
    try:
        saved = get_hf_file_to_dict(_GENERATION_FILE, source, revision)
    except ValueError as error:
        raise ValueError(
            f"{_GENERATION_FILE} in {source} is not valid JSON ({error}). "
            "Correct it, or download it again."
        ) from None
    check_values(f"{_GENERATION_FILE} in {source}", saved or {}, _GENERATION)
    overrides = model_config.override_generation_config
    check_values("--override-generation-config", overrides, _GENERATION)
    defaults = model_config.get_diff_sampling_param()
    try:
        SamplingParams(**{name: defaults[name] for name in _SAMPLING if name in defaults})
    except (ValueError, VLLMValidationError) as error:
        raise ValueError(
            f"A default for sampling is out of range: {error} Correct it in {_GENERATION_FILE} in "
            f"{source}, or with --override-generation-config."
        ) from None


def check_vocabulary(model_config: ModelConfig) -> None:
    """Refuse a tokenizer whose files are missing. transformers would build an empty one."""
    source = model_config.tokenizer

    def has(name: str) -> bool:
        return file_or_path_exists(source, name, model_config.tokenizer_revision)

    if model_config.skip_tokenizer_init or has("tokenizer.json"):
        return
    problem = (
        f"{source} has no tokenizer.json, and no other files that make a tokenizer. Download it, "
        "or name the original model with --tokenizer."
    )
    if has("vocab.json") and not has("merges.txt"):
        raise ValueError(problem)
    try:
        tokenizer = cached_tokenizer_from_config(model_config)
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{problem} The error: {error}") from error
    token_ids = tokenizer.encode("Hello there", add_special_tokens=False)
    if not tokenizer.decode(token_ids, skip_special_tokens=True).strip():
        raise ValueError(problem)
