"""Finds the model, tokenizer and drafter that the arguments name, or says what to pass instead."""

import re
from argparse import Namespace
from difflib import get_close_matches
from pathlib import Path

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.utils import is_cloud_storage, maybe_model_redirect

from metal_plugin.models.gguf.names import has_suffix
from metal_plugin.models.user_files import is_present
from metal_plugin.platform.folders import (
    check_model_folder,
    check_overrides,
    check_tokenizer_folder,
)
from metal_plugin.platform.gguf_argument import locate_gguf
from metal_plugin.platform.hub import Hub, is_repo_id

_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/]+/[^/?#:]+)[^:]*")


def locate_models(arguments: EngineArgs | Namespace) -> None:
    """Check what the arguments name. Ids become their cached folders if the Hub is out of reach."""
    check_overrides(arguments.hf_overrides)
    hub, given = Hub(arguments.hf_token, arguments.download_dir), str(arguments.model)
    needs_tokenizer = not (arguments.tokenizer or arguments.skip_tokenizer_init)
    arguments.model = _locate(given, arguments.revision, hub, needs_tokenizer=needs_tokenizer)
    if arguments.model != given:
        arguments.served_model_name = arguments.served_model_name or [given]
    if arguments.tokenizer and not arguments.skip_tokenizer_init:
        revision = arguments.tokenizer_revision or arguments.revision
        arguments.tokenizer = _locate(str(arguments.tokenizer), revision, hub, is_model=False)
    tokenizer = Path(arguments.tokenizer or arguments.model)
    if tokenizer.is_dir() and not arguments.skip_tokenizer_init:
        check_tokenizer_folder(tokenizer)

    spec = arguments.speculative_config or {}
    drafter = spec.get("model") or arguments.spec_model
    has_weights = (spec.get("method") or arguments.spec_method) != "ngram"
    if drafter and has_weights and "/" in str(drafter):  # It can also be the name of a method.
        drafter = _locate(str(drafter), spec.get("revision"), hub)
        if spec.get("model"):
            arguments.speculative_config = spec | {"model": drafter}
        else:
            arguments.spec_model = drafter
    for adapter in getattr(arguments, "lora_modules", None) or ():
        if _is_id(adapter.path):
            adapter.path = hub.locate(adapter.path, None, is_model=False)


def _locate(
    name: str, revision: str | None, hub: Hub, is_model: bool = True, needs_tokenizer: bool = True
) -> str:
    if is_cloud_storage(name) or envs.VLLM_USE_MODELSCOPE:
        return name
    if not name.strip():
        raise ValueError("The model's name is empty. Pass a folder, or a Hugging Face id.")
    name = maybe_model_redirect(name)
    if name.startswith("~/"):  # No shell has expanded it in a --config file or in JSON.
        name = str(Path(name).expanduser())
    if is_model and (folder := locate_gguf(name, revision, hub, needs_tokenizer)):
        return str(folder)
    if _is_id(name):
        name = hub.locate(name, revision, is_model)
    elif not Path(name).exists():
        raise ValueError(_why_absent(name))
    if is_model and Path(name).exists():
        if not is_present(Path(name, "config.json")):
            raise ValueError(_why_no_model(Path(name)))
        check_model_folder(Path(name))
    return name


def _is_id(name: str) -> bool:
    return is_repo_id(name) and not has_suffix(name) and not is_present(Path(name))


def _why_absent(name: str) -> str:
    """Return the error for a name that is neither on the disk nor a possible id."""
    if url := _HUB_URL.fullmatch(name):
        return f"{name} is a web address. Pass the model's id: {url[1]}"
    path, fix = Path(name), "Pass a model's folder, or a Hugging Face id like OWNER/NAME."
    if path.is_symlink():
        return f"{name} is a link to {path.readlink()}, which is missing. Is its drive connected?"
    siblings = [entry.name for entry in path.parent.glob("*")]
    if close := get_close_matches(path.name, siblings, n=1, cutoff=0.75):
        fix = f"Did you mean {path.with_name(close[0])}?"
    return f"There is no {'file' if has_suffix(name) else 'folder'} {name!r}. {fix}"


def _why_no_model(path: Path) -> str:
    """Return the error for a file, or for a folder with no `config.json`."""
    if path.is_file():
        folder = path.parent if (path.parent / "config.json").exists() else "one with a config.json"
        return f"{path} is a file. Pass the model's folder: {folder}"
    if (path / "adapter_config.json").exists():
        return (
            f"{path} holds an adapter. Serve its base model, with --enable-lora "
            f"--lora-modules NAME={path}"
        )
    inner = sorted((*path.glob("*/config.json"), *path.glob("snapshots/*/config.json")))
    fix = "Download the model's Hugging Face or MLX release in full."
    return f"{path} has no config.json. {f'Did you mean {inner[0].parent}?' if inner else fix}"
