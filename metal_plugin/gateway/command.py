"""The command line and the environment of a child."""

import json
import os
import sysconfig
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metal_plugin.gateway.catalog import Model
from metal_plugin.options import DISK_BY_DEFAULT, IDLE

VLLM = (str(Path(sysconfig.get_path("scripts"), "vllm")),)


@dataclass(frozen=True)
class Settings:
    """The flags of `metal-plugin serve` that bear on its children."""

    idle_seconds: float
    kv_offloading_size: float  # In GiB. 0 turns the disk cache off.
    gpu_memory_utilization: float | None


def serve_command(model: Model, settings: Settings) -> list[str]:
    """Return `vllm serve` with the front's defaults, and then the user's flags, which win."""
    given, others = read_flags(model.id, model.flags)
    options: dict[str, object] = {IDLE: settings.idle_seconds}
    flags = [f"--served-model-name={model.id}", "--no-use-tqdm-on-load"]
    flags += ["--disable-access-log-for-endpoints=/health,/metrics,/v1/models,/v1/idle/release"]
    if given.kv_offloading_size:
        flags += [f"--kv-offloading-size={given.kv_offloading_size}"]
    elif given.kv_offloading_size is None and settings.kv_offloading_size:
        flags += [f"--kv-offloading-size={settings.kv_offloading_size}"]
        options[DISK_BY_DEFAULT] = True
    # vLLM merges keys that come one by one, where a second JSON object would replace the first.
    options |= given.additional_config
    flags += [f"--additional-config.{key}={json.dumps(value)}" for key, value in options.items()]
    if given.lora_modules:
        flags += ["--lora-modules", *given.lora_modules]
    return [*VLLM, "serve", str(model.path), *flags, *others]


def environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    return inherited | {
        "HF_HUB_OFFLINE": "1",  # No request may cause a download, as of a model's drafter.
        "VLLM_SKIP_MODEL_NAME_VALIDATION": "1",  # The front has checked it, and knows the aliases.
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",  # Only the front closes an idle connection.
        "PYTHONUNBUFFERED": "1",
    }


def adapter_names(model: Model) -> list[str]:
    """Return the names that the model's --lora-modules give to its adapters."""
    return read_flags(model.id, model.flags)[0].adapter_names


def read_flags(name: str, flags: Sequence[str]) -> tuple[Namespace, list[str]]:
    """Return those of the user's flags that the front must know, and all the others."""
    try:
        given, others = _PARSER.parse_known_args(flags)
        given.adapter_names = [
            json.loads(module)["name"] if module.startswith("{") else module.partition("=")[0]
            for module in given.lora_modules
        ]
    except (ArgumentError, ValueError, KeyError) as error:
        raise ValueError(
            f"The flags of {name} in the config file are wrong ({error}). Correct them."
        ) from None
    return given, others


def json_object(text: str) -> dict[str, object]:
    return {**json.loads(text)}


def _spellings(flag: str) -> tuple[str, str]:
    return f"--{flag}", f"--{flag.replace('-', '_')}"


_PARSER = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
_PARSER.add_argument(*_spellings("additional-config"), type=json_object, default={})
_PARSER.add_argument(*_spellings("kv-offloading-size"), type=float)
_PARSER.add_argument(*_spellings("lora-modules"), nargs="+", default=[])
