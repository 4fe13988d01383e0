"""Turns each way of naming a model in GGUF into the folder that is generated for it."""

import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from metal_plugin.log import logger
from metal_plugin.models.gguf import ollama
from metal_plugin.models.gguf.header import has_magic
from metal_plugin.models.gguf.names import (
    choose_tag,
    complete_parts,
    has_suffix,
    models_by_tag,
    models_in,
    part_names,
)
from metal_plugin.models.gguf.source import Download, Source, read_source
from metal_plugin.models.stores import find_checkpoints
from metal_plugin.models.user_files import check_downloaded, is_present
from metal_plugin.platform.hub import Hub, is_repo_id
from metal_plugin.platform.install import check_install

_HUB_HOST = re.compile(r"^(https?://)?(huggingface|hf)\.co/")
# vLLM's name for each parameter of a Modelfile that is a default of sampling.
_OLLAMA_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty")},
    "frequency_penalty": "frequency_penalty",
    "repeat_penalty": "repetition_penalty",
}


def locate_gguf(name: str, revision: str | None, hub: Hub, has_tokenizer: bool) -> Path | None:
    """Return the generated folder if `name` is a model in GGUF, and otherwise None."""
    if file := _in_path(name) or (None if revision else _in_stores(name, hub.download_dir)):
        return _local_folder(file, has_tokenizer)
    repo_id, colon, tag = _HUB_HOST.sub("", name).partition(":")
    is_gguf_id = colon or repo_id.lower().endswith("-gguf")
    if is_present(Path(name)) or not (is_gguf_id and is_repo_id(repo_id)):
        return None
    if colon and "/" not in repo_id:
        known = ", ".join(name for name, _ in ollama.find_manifests(ollama.store_folder()))
        raise ValueError(
            f"{name} is not in Ollama's store at {ollama.store_folder()}, which has "
            f"{known or 'no models'}. Run `ollama pull {name}`, or set OLLAMA_MODELS."
        )
    return _hub_folder(repo_id, tag, revision, hub, has_tokenizer)


def _in_path(name: str) -> Path | None:
    """Return the file or the manifest that a path names, with or without a tag after a folder."""
    path, (folder, _, tag) = Path(name), name.rpartition(":")
    if path.is_file():
        check_downloaded(path)
        # Ollama's blobs have no suffix.
        is_gguf = has_suffix(name) or has_magic(path) or ollama.is_manifest(path.absolute())
        return path if is_gguf else None
    if path.is_dir():
        folder, tag = name, ""
    if not folder or not Path(folder).is_dir():
        return None
    if ollama.is_store(Path(folder)):
        raise ValueError(
            f"{folder} is Ollama's store. Set OLLAMA_MODELS to it, and pass a model's name as "
            "`ollama list` shows it."
        )
    models = models_in(Path(folder))
    if not models or (not tag and any(Path(folder).glob("*.safetensors"))):
        return None
    return models[choose_tag(folder, models, tag)]


def _in_stores(name: str, download_dir: str | None) -> Path | None:
    """Return the model that `metal-plugin list` shows under this name, if all of it is there."""
    is_gguf_id = name.lower().endswith("-gguf")
    if is_present(Path(name)) or not (":" in name or "/" not in name or is_gguf_id):
        return None
    found = dict(reversed(list(_complete_files(download_dir))))
    spellings = (name, f"{name}:latest", _HUB_HOST.sub("", name), name.replace(":", ":UD-"))
    # Without a tag, an id stands for the one quantization of it that has been downloaded.
    of_repo = [each for each in found if each.startswith(f"{name.lower()}:")]
    only = of_repo if is_gguf_id and len(of_repo) == 1 else []
    return next(filter(None, (found.get(each.lower()) for each in (*spellings, *only))), None)


def _complete_files(download_dir: str | None) -> Iterator[tuple[str, Path]]:
    folders = [Path(download_dir).expanduser().absolute()] if download_dir else []
    for name, path in find_checkpoints(folders):
        if all(path.with_name(part).is_file() for part in part_names(path.name)):
            yield name.lower(), path


def _local_folder(file: Path, has_tokenizer: bool) -> Path:
    check_install()
    from metal_plugin.models.gguf.folder import generated_folder

    file, sampling, has_projector = file.absolute(), {}, False
    if ollama.is_manifest(file):
        file, params, layers = ollama.read_manifest(file)
        sampling = {ours: params[key] for key, ours in _OLLAMA_SAMPLING.items() if key in params}
        unused = [f"PARAMETER {key}" for key in params if key not in _OLLAMA_SAMPLING]
        unused += [kind.upper() for kind in ("template", "system", "messages") if kind in layers]
        if unused:
            logger.info(
                "These lines of Ollama's Modelfile are not applied: %s. The chat template and the "
                "stop tokens come from the GGUF file.",
                ", ".join(unused),
            )
        has_projector = "projector" in layers
    source = Source([str(part) for part in complete_parts(file)])
    folder = generated_folder(source, has_tokenizer, sampling)
    _report(folder, has_projector or any(file.parent.glob("*mmproj*")))
    return folder


def _hub_folder(
    repo_id: str, tag: str, revision: str | None, hub: Hub, has_tokenizer: bool
) -> Path:
    """Generate the folder from the headers alone. The worker downloads the files."""
    check_install()
    from metal_plugin.models.gguf.folder import generated_folder

    commit, names = hub.list_files(repo_id, revision)
    models = models_by_tag(names)
    parts = part_names(models[choose_tag(repo_id, models, tag)])
    if missing := [part for part in parts if part not in names]:
        raise ValueError(f"{repo_id} lacks {missing[0]}. Choose another quantization.")
    cache = Path(hub.download_dir or constants.HF_HUB_CACHE).expanduser().absolute()
    snapshot = cache / f"models--{repo_id.replace('/', '--')}" / "snapshots" / commit
    files = {snapshot / part: part for part in parts}
    source = Source(list(map(str, files)), Download(repo_id, commit, parts, str(cache)))
    folder = generated_folder(
        source, has_tokenizer, {}, lambda file: hub.open_file(repo_id, commit, files[file])
    )
    _report(folder, any("mmproj" in name for name in names))
    return folder


def _report(folder: Path, has_projector: bool) -> None:
    source = read_source(folder)
    assert source is not None
    logger.info("Serving %s, through the config that is generated in %s", source.files[0], folder)
    if has_projector or source.has_towers:
        logger.warning(
            "Serving text alone, since vision projectors are not read from GGUF. For images, serve "
            "the model's MLX release."
        )
