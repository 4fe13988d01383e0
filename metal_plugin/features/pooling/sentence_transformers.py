"""The parts of a sentence-transformers configuration that vLLM leaves to the model, or skips."""

import io
import re

import mlx.nn as nn
import safetensors.torch
import torch
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_sentence_transformers_module_file
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, get_hf_file_to_dict

import shim_torch
from metal_plugin import upstream
from metal_plugin.hooks import Weights
from metal_plugin.log import logger
from metal_plugin.models.configs import Config

_ACTIVATIONS = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
_MODES = {"cls", "cls_token", "mean", "mean_tokens", "lasttoken"}
_EMBEDDING = re.compile(r"Transformer( Pooling)?( Dense)*( Normalize)?")


def check_modules(model_config: ModelConfig, embeds: bool) -> None:
    """Refuse a `modules.json` that lists anything that the pooler would not apply."""
    if not (modules := _modules(model_config)):
        return
    chain = " ".join(kind for kind, _ in modules)
    if chain == "Transformer LogitScore":
        if not getattr(model_config.hf_config, "classifier_from_token", None):
            raise ValueError(
                f"{model_config.model} scores by the logits of two tokens. Name them with "
                "classifier_from_token in --hf-overrides, as docs/pooling.md shows."
            )
    elif not (_EMBEDDING.fullmatch(chain) if embeds else chain == "Transformer"):
        raise ValueError(
            f"metal-plugin does not support the modules in {model_config.model}'s modules.json "
            f"({chain}). Choose an embedding model of Transformer, Pooling, Dense and Normalize, "
            "in that order, or a classifier of Transformer alone."
        )
    for kind, folder in modules:
        if kind == "Pooling":
            _check_pooling(model_config, _settings(model_config, folder))
        elif kind == "Dense":
            _dense(_settings(model_config, folder))
    saved = get_hf_file_to_dict(
        "config_sentence_transformers.json", model_config.model, model_config.revision
    )
    for key, fix in (("default_prompt_name", "that prompt"), ("truncate_dim", "`dimensions`")):
        if value := (saved or {}).get(key):
            logger.warning("vLLM does not apply %s=%s. Send %s yourself.", key, value, fix)


def dense_layers(model_config: ModelConfig) -> tuple[list[nn.Module], Weights]:
    """Return the Dense modules with their activations, and their weights by index in that list."""
    layers, weights = list[nn.Module](), {}
    for folder in (folder for kind, folder in _modules(model_config) if kind == "Dense"):
        for name, tensor in _tensors(model_config, folder).items():
            weights[f"{len(layers)}.{name.removeprefix('linear.')}"] = shim_torch.to_mlx(tensor)
        layers += _dense(_settings(model_config, folder))
    return layers, weights


def tokenizer_length(model_config: ModelConfig) -> int | None:
    """Return `max_seq_length` where sentence-transformers has saved it as the tokenizer's limit."""
    if model_config.encoder_config or not _modules(model_config):
        return None
    saved = get_hf_file_to_dict("tokenizer_config.json", model_config.model, model_config.revision)
    return (saved or {}).get("model_max_length")


def _check_pooling(model_config: ModelConfig, settings: Config) -> None:
    """Refuse a pooling mode that vLLM lacks, and would silently replace with another."""
    if upstream.user_chose_pooling_type(model_config):
        return
    flags = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    mode = settings.get("pooling_mode") or "+".join(flags).replace("pooling_mode_", "")
    if str(mode) not in _MODES or not settings.get("include_prompt", True):
        asked = "include_prompt=false" if str(mode) in _MODES else f"the pooling mode {mode!r}"
        raise ValueError(
            f"metal-plugin does not support {asked}, which {model_config.model} asks for. To pool "
            "in another way, pass --pooler-config.pooling_type with CLS, MEAN or LAST."
        )


def _dense(settings: Config) -> list[nn.Module]:
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or settings.get("use_residual"):
        asked = "use_residual" if activation in _ACTIVATIONS else activation
        raise ValueError(
            f"metal-plugin does not support Dense modules with {asked}. Choose another model."
        )
    sizes = (settings["in_features"], settings["out_features"])
    return [nn.Linear(*sizes, bias=settings.get("bias", True)), _ACTIVATIONS[activation]()]


def _modules(model_config: ModelConfig) -> list[tuple[str, str]]:
    """Return the kind and the folder of each module in `modules.json`, except for Dropout."""
    listed = get_hf_file_to_dict("modules.json", model_config.model, model_config.revision) or []
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
    return [module for module in modules if module[0] != "Dropout"]


def _settings(model_config: ModelConfig, folder: str) -> Config:
    name = get_sentence_transformers_module_file(model_config.model, folder, "config.json")
    if settings := get_hf_file_to_dict(name, model_config.model, model_config.revision):
        return settings
    raise ValueError(
        f"{model_config.model} lacks {name}, which its modules.json lists. Copy that file from the "
        "model's original release."
    )


def _tensors(model_config: ModelConfig, folder: str) -> dict[str, torch.Tensor]:
    for file in ("model.safetensors", "pytorch_model.bin"):
        name = get_sentence_transformers_module_file(model_config.model, folder, file)
        if data := get_hf_file_bytes(name, model_config.model, model_config.revision):
            if file.endswith(".bin"):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            return safetensors.torch.load(data)
    raise ValueError(
        f"{model_config.model} has no weights in {folder}. Download the checkpoint again."
    )
