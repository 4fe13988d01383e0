"""Reads `config.json` for vLLM's front end, which needs no torch model to go with it."""

import logging
from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_OFFLINE
from transformers import PreTrainedConfig
from vllm.config.model import try_match_architecture_defaults
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP
from vllm.platforms import current_platform
from vllm.transformers_utils import config as vllm_configs
from vllm.transformers_utils.model_arch_config_convertor import MODEL_ARCH_CONFIG_CONVERTORS
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from metal_plugin.backend import VARIABLE
from metal_plugin.log import logger
from metal_plugin.models.configs import Config
from metal_plugin.models.families.registry import CONFIG_FORMATS, DRAFT_ARCHITECTURES
from metal_plugin.models.headers import model_tensors
from metal_plugin.models.hf_config import prepare_for_scaling
from metal_plugin.platform.install import check_install

_FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class TextModel(torch.nn.Module, SupportsLoRA, SupportsPP):
    """What vLLM's registry takes for a text generator. It is inspected, and never built."""

    def __init__(self, vllm_config: object, prefix: str = "") -> None:
        raise TypeError("metal-plugin runs mlx-lm's models, not torch modules")

    def embed_input_ids(self, input_ids: object) -> None: ...

    def make_empty_intermediate_tensors(self, *shape: object) -> None: ...

    def forward(
        self, input_ids: object, positions: object, *, intermediate_tensors: object
    ) -> None: ...

    def compute_logits(self, hidden_states: object) -> None: ...


class ConfigParser(vllm_configs.HFConfigParser):
    """Also accepts the configs that only mlx-lm knows, and registers a class for each model."""

    def parse(
        self,
        model: str | Path,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: str | None = None,
        **kwargs: Any,
    ) -> tuple[Config, PreTrainedConfig]:
        saved, _ = PreTrainedConfig.get_config_dict(
            model, revision=revision, token=kwargs.get("token"), local_files_only=HF_HUB_OFFLINE
        )
        if not saved:
            raise ValueError(
                f"{model} has no config.json, which mlx-lm needs. Serve the model's Hugging Face "
                "or MLX release."
            )
        try:
            _, config = super().parse(model, trust_remote_code, revision, code_revision, **kwargs)
            text = config.get_text_config()
            if not isinstance(text, PreTrainedConfig):
                raise TypeError("it takes this model_type for one with no text model")
            if (
                text is not config
                and saved.get("vocab_size", text.vocab_size) != text.vocab_size
                and "text_config" not in saved
            ):
                raise TypeError("it puts its defaults in place of the text model's settings")
        except Exception as error:  # transformers has its own exception types for bad fields.
            # Serving needs none of that code, but whoever asked to run it should hear it failed.
            remote = trust_remote_code and "AutoConfig" in saved.get("auto_map", {})
            logger.log(
                logging.WARNING if remote else logging.DEBUG,
                "transformers cannot read the config of %s, so it is taken as is: %r",
                model,
                error,
            )
            config = _plain_config(saved)
        config.saved_config = saved  # `saved_config` reads this, in every process.
        prepare_for_scaling(config, saved)

        # Quantized weights are the worker's business. vLLM would look for CUDA kernels.
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
        # For a tied model, vLLM would parse every *.safetensors file, hidden and damaged ones too,
        # to look for an output head. The worker takes this setting from the saved config.
        config.tie_word_embeddings = False
        declared = config.dtype or config.get_text_config().dtype
        if "quantization" in saved or declared is None:
            config.dtype = _stored_dtype(str(model), revision) or declared or torch.bfloat16

        check_install()  # The features import MLX.
        overrides = kwargs.get("hf_overrides")
        _register_models(
            str(model), revision, config, overrides if isinstance(overrides, dict) else {}
        )

        visible = {key: saved[key] for key in saved if key != "quantization_config"}
        if modelopt := get_hf_file_to_dict("hf_quant_config.json", model, revision):
            saved.setdefault("quantization_config", {"quant_method": "modelopt"} | modelopt)
            visible["quantization_config"] = {}  # Without this key, vLLM would read that file too.
        return visible, config


def register_config_parser() -> None:
    if not type(current_platform).__module__.startswith("metal_plugin."):
        raise RuntimeError(
            f"vLLM chose {type(current_platform).__name__} over metal-plugin. Unset "
            f"VLLM_TARGET_DEVICE, or set {VARIABLE}=off if that is what you want."
        )
    # Ours replaces the default parser, since `vllm.LLM` has no hook by which to choose another.
    # vLLM's warning about the replacement is of no use to a user.
    log = logging.getLogger(vllm_configs.__name__)
    was_disabled, log.disabled = log.disabled, True
    for name in CONFIG_FORMATS:
        vllm_configs.register_config_parser(name)(ConfigParser)
    log.disabled = was_disabled


def _register_models(
    model: str, revision: str | None, config: PreTrainedConfig, overrides: Config
) -> None:
    """Register the checkpoint's architectures as text generators, and let the features amend that.

    vLLM inspects a registered class as it builds a ModelConfig, which follows each parse at once.
    """
    from metal_plugin.features import feature_classes
    from metal_plugin.features.interface import ParsedConfig

    config.architectures = config.architectures or ["MLXForCausalLM"]
    heads = [name for name in ModelRegistry.get_supported_archs() if "MTP" in name]
    for architecture in (*config.architectures, *DRAFT_ARCHITECTURES, *heads):
        match = try_match_architecture_defaults(architecture)
        if match is None or match[1][0] == "generate":
            # vLLM needs a subprocess to inspect one of its lazy entries, but not a class.
            ModelRegistry.register_model(architecture, TextModel)
    parsed = ParsedConfig(model, revision, config.saved_config, config, overrides)
    for feature in feature_classes():
        feature.register_models(parsed, TextModel)


def _plain_config(saved: Config) -> PreTrainedConfig:
    """Return a config with only what the front end reads: lengths, sizes, token ids and names."""
    config = PreTrainedConfig()
    for key, value in (saved | (saved.get("text_config") or {})).items():
        if (isinstance(value, int | str) and key != "torch_dtype") or key.endswith("_token_id"):
            vars(config)[key] = value
    # vLLM's readers for particular types need the fields that were left out.
    name = saved.get("model_type", "")
    config.model_type = f"mlx_{name}" if name in MODEL_ARCH_CONFIG_CONVERTORS else name
    config.architectures = saved.get("architectures")
    config.dtype = getattr(torch, saved.get("dtype") or saved.get("torch_dtype") or "", None)
    return config


def _stored_dtype(model: str, revision: str | None) -> torch.dtype | None:
    """Return the float type of most of the weights.

    MLX's converter can change that type, and leave `config.json` naming the old one.
    """
    sizes: Counter[str] = Counter()
    for tensor in filter(None, model_tensors(model, revision).values()):  # Metadata may be null.
        if tensor.get("dtype") in _FLOAT_TYPES:
            sizes[tensor["dtype"]] += prod(tensor["shape"])
    return _FLOAT_TYPES[sizes.most_common(1)[0][0]] if sizes else None
