"""Every private name of another library that the plugin uses, and every look at a caller's frame.

No release promises to keep these, so each is checked as it is fetched, and `UpstreamChanged` says
which one no longer fits. All but the two that a new request needs are fetched at start-up.
`tests/test_upstream.py` exercises each, and fails if a private name is used anywhere else.

Each function imports its library late, because the argument parser must not import MLX.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from argparse import Action, ArgumentParser
    from threading import Thread

    import mlx.core as mx
    import mlx.nn as nn
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.kv_cache_interface import KVCacheGroup


class UpstreamChanged(RuntimeError):
    def __init__(self, change: str) -> None:
        super().__init__(
            f"metal-plugin does not fit the installed libraries: {change}. Upgrade metal-plugin, "
            "or install the versions in its scripts/constraints.txt."
        )


def _attribute(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise UpstreamChanged(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")
    return getattr(owner, name)


def _function(owner: object, name: str, num_arguments: int) -> Callable[..., Any]:
    function: Callable[..., Any] = _attribute(owner, name)
    try:
        inspect.signature(function).bind(*range(num_arguments))
    except TypeError:
        raise UpstreamChanged(f"{name} no longer takes {num_arguments} arguments") from None
    return function


def _assign(owner: object, name: str, value: object) -> None:
    """Set an attribute that must exist already, since nothing would read a new one."""
    _attribute(owner, name)
    setattr(owner, name, value)


def _caller(function: Callable[..., object], *names: str) -> FrameType:
    """Return the frame of the running call of `function`, which must have these variables."""
    frame, code = inspect.currentframe(), inspect.unwrap(function).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise UpstreamChanged(f"a platform hook was not called from {function.__qualname__}")
    if missing := [name for name in names if name not in frame.f_locals]:
        raise UpstreamChanged(f"{function.__qualname__} has no variable {missing[0]}")
    return frame


# argparse


def actions_by_flag(parser: "ArgumentParser") -> "dict[str, Action]":
    """Return the parser's action for each spelling of each of its flags."""
    return _attribute(parser, "_option_string_actions")


# vLLM


def engine_args() -> "EngineArgs":
    """Return the arguments that vLLM is turning into a config.

    `pre_register_and_update` is the only hook that runs before vLLM fills in its defaults, and it
    is not given the arguments.
    """
    from vllm.engine.arg_utils import EngineArgs

    return _caller(EngineArgs.create_engine_config, "self").f_locals["self"]


class RequestOrigin(NamedTuple):
    """What vLLM knows about a request and does not tell `validate_request`."""

    vllm_config: "VllmConfig"
    lora_request: "LoRARequest | None"
    offline_engine: "LLMEngine | None"  # This is set only if the caller is free to block.
    input_processor: "InputProcessor"
    fields: dict[str, Any]  # Those of the `EngineCoreRequest` that come straight from the caller.


def request_origin() -> RequestOrigin:
    """Return the engine and the adapter of the request that vLLM is validating."""
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.llm_engine import LLMEngine

    names = ("request_id", "lora_request", "priority", "data_parallel_rank", "session_id")
    frame = _caller(InputProcessor.process_inputs, "self", *names)
    caller = frame.f_back.f_locals.get("self") if frame.f_back else None
    return RequestOrigin(
        frame.f_locals["self"].vllm_config,
        frame.f_locals["lora_request"],
        caller if isinstance(caller, LLMEngine) else None,
        frame.f_locals["self"],
        {name: frame.f_locals[name] for name in names},
    )


def is_engine_socket_thread(thread: "Thread") -> bool:
    """Return whether this is the thread that takes an engine's requests, or sends its outputs."""
    from vllm.v1.engine.core import EngineCoreProc

    targets = (_attribute(EngineCoreProc, f"process_{end}_sockets") for end in ("input", "output"))
    return any(target.__name__ in thread.name for target in targets)


def finish_sampling_params(params: "SamplingParams") -> None:
    """Do what vLLM does to sampling parameters when it sends them to an engine in another process.

    That is what makes the scheduler stop at the end-of-sequence ids of the generation config, and
    vLLM skips it when the engine shares the front end's process.
    """
    _attribute(params, "__post_init__")()


def kv_cache_groups_of_stage(
    groups: "list[KVCacheGroup]", layer_names: list[str]
) -> "list[KVCacheGroup]":
    """Return the groups as vLLM hands them to a pipeline stage that holds only these layers."""
    planning = import_module("vllm.v1.core.kv_cache_planning")
    project = _function(planning, "_project_kv_cache_groups_to_worker", 2)
    return project(groups, dict.fromkeys(layer_names))


def hoists_system_messages(chat_template: str) -> bool:
    """Return whether the Messages route moves this template's system messages to the front."""
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    return _function(AnthropicServingMessages, "_detect_merge_inline_system", 1)(chat_template)


def user_chose_pooling_type(model_config: "ModelConfig") -> bool:
    """Return whether --pooler-config, and not the checkpoint, set the sequence pooling type."""
    sources = _attribute(model_config, "_pooler_config_sources")
    if "seq_pooling_type" not in sources:
        raise UpstreamChanged("_pooler_config_sources has no seq_pooling_type")
    return sources["seq_pooling_type"] == "user"


def multimodal_processor_members(model_class: type) -> dict[str, object]:
    """Return the members by which vLLM finds the multimodal processor of one of its models."""
    names = ("_processor_factory", "get_placeholder_str")
    return {name: _attribute(model_class, name) for name in names}


# mlx-lm


def model_class_finder() -> Callable[[dict[str, Any]], tuple[type, type]]:
    """Return mlx-lm's function from a config to its model class and that class's arguments."""
    return _function(import_module("mlx_lm.utils"), "_get_classes", 1)


def unpack_awq_weights(weights: "dict[str, mx.array]") -> "dict[str, mx.array]":
    """Return AWQ's tensors in MLX's affine layout."""
    return _function(import_module("mlx_lm.utils"), "_transform_awq_weights", 2)(weights, {})[0]


def expert_sorter() -> "Callable[[mx.array, mx.array], tuple[mx.array, ...]]":
    """Return the function with which mlx-lm sorts an MoE layer's rows by their experts."""
    return _function(import_module("mlx_lm.models.switch_layers"), "_gather_sort", 2)


# mlx-vlm and mlx-audio


def reset_mrope(language_model: "nn.Module", rope_deltas: "mx.array") -> None:
    """Make a model with M-RoPE forget the positions of the last prompt. Others keep none."""
    if hasattr(language_model, "get_rope_index") or hasattr(language_model, "_rope_deltas"):
        _assign(language_model, "_rope_deltas", rope_deltas)
        language_model._position_ids = None  # Some of these models do not have it yet.


def mtp_hidden_states(head: "nn.Module") -> "Callable[..., mx.array]":
    """Return an MTP head's function of (embeddings, hidden states, caches, positions)."""
    return _function(head, "_forward_hidden", 4)


def autoregressive_mtp_states(head: "nn.Module") -> "Callable[..., tuple[mx.array, mx.array]]":
    """Return an `AutoregressiveMTPDraftModel`'s function of (embeddings, states, tokens, caches).

    It gives the hidden states for the logits, and those from which the next draft continues.
    """
    return _function(head, "_forward_hidden", 4)


def clustered_logits(masked_embedding: "nn.Module") -> "Callable[..., tuple[mx.array, mx.array]]":
    """Return the function from (hidden states, weight) to the ids and logits of likely tokens."""
    return _function(masked_embedding, "_selected_logits", 2)


def set_encoder_masks(encoder: "nn.Module", make_masks: "Callable[..., object]") -> None:
    """Replace the function from (padding mask, dtype) to an encoder's two attention masks."""
    _function(encoder, "_masks", 2)
    _assign(encoder, "_masks", make_masks)


def set_audio_positions(encoder: "nn.Module", embeddings: "mx.array") -> None:
    """Replace the position embeddings that mlx-audio computes for an audio encoder."""
    _assign(encoder, "_positional_embedding", embeddings)


# torch


def gloo_options(address: str, timeout: object) -> object:
    """Return the options of a gloo group that listens on exactly this address."""
    from torch.distributed import ProcessGroupGloo

    options = _attribute(ProcessGroupGloo, "_Options")()
    _assign(options, "_devices", [ProcessGroupGloo.create_device(hostname=address)])
    _assign(options, "_timeout", timeout)
    return options
