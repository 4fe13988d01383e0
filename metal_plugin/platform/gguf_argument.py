"""Turns each way of naming a model in GGUF into the folder that is generated for it."""

from pathlib import Path

from huggingface_hub import constants

from metal_plugin.log import logger
from metal_plugin.models.gguf import ollama
from metal_plugin.models.gguf.names import (
    choose_tagged,
    complete_parts,
    models_by_tag,
    part_names,
)
from metal_plugin.models.gguf.source import Download, Source, read_source
from metal_plugin.models.stores import (
    find_checkpoints,
    full_path,
    gguf_at,
    listed_name,
    may_name_gguf,
    split_name,
)
from metal_plugin.models.user_files import is_present
from metal_plugin.platform.hub import Hub, is_repo_id
from metal_plugin.platform.install import check_install

# vLLM's name for each parameter of a Modelfile that is a default of sampling.
_OLLAMA_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty")},
    "frequency_penalty": "frequency_penalty",
    "repeat_penalty": "repetition_penalty",
}


def locate_gguf(name: str, revision: str | None, hub: Hub, needs_tokenizer: bool) -> Path | None:
    """Return the generated folder if `name` is a model in GGUF, and otherwise None."""
    if file := gguf_at(name) or (None if revision else _in_stores(name, hub.download_dir)):
        return _local_folder(file, needs_tokenizer)
    repo_id, tag = split_name(name)
    is_gguf_id = tag or repo_id.lower().endswith("-gguf")
    if is_present(Path(name)) or not (is_gguf_id and is_repo_id(repo_id)):
        return None
    if tag and "/" not in repo_id:
        known = ", ".join(name for name, _ in ollama.find_manifests(ollama.store_folder()))
        raise ValueError(
            f"{name} is not in Ollama's store at {ollama.store_folder()}, which has "
            f"{known or 'no models'}. Run `ollama pull {name}`, or set OLLAMA_MODELS."
        )
    return _hub_folder(repo_id, tag, revision, hub, needs_tokenizer)


def _in_stores(name: str, download_dir: str | None) -> Path | None:
    """Return the model that `metal-plugin list` shows under this name, if all of it is there."""
    if is_present(Path(name)) or not may_name_gguf(name):
        return None
    files: dict[str, Path] = {}
    folders = [Path(download_dir).expanduser().absolute()] if download_dir else []
    for listed, path in find_checkpoints(folders):
        if all(path.with_name(part).is_file() for part in part_names(path.name)):
            files.setdefault(listed, path)
    return files.get(listed_name(name, files) or "")


def _local_folder(file: Path, needs_tokenizer: bool) -> Path:
    check_install()
    from metal_plugin.models.gguf.folder import generated_folder

    file, sampling, has_projector = full_path(file), {}, False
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
    folder = generated_folder(source, needs_tokenizer, sampling)
    _report(folder, has_projector or any(file.parent.glob("*mmproj*")))
    return folder


def _hub_folder(
    repo_id: str, tag: str, revision: str | None, hub: Hub, needs_tokenizer: bool
) -> Path:
    """Generate the folder from the headers alone. The worker downloads the files."""
    check_install()
    from metal_plugin.models.gguf.folder import generated_folder

    commit, names = hub.list_files(repo_id, revision)
    parts = part_names(choose_tagged(repo_id, models_by_tag(names), tag))
    if missing := [part for part in parts if part not in names]:
        raise ValueError(f"{repo_id} lacks {missing[0]}. Choose another quantization.")
    cache = Path(hub.download_dir or constants.HF_HUB_CACHE).expanduser().absolute()
    snapshot = cache / f"models--{repo_id.replace('/', '--')}" / "snapshots" / commit
    files = {snapshot / part: part for part in parts}
    source = Source(list(map(str, files)), Download(repo_id, commit, parts, str(cache)))
    folder = generated_folder(
        source, needs_tokenizer, {}, lambda file: hub.open_file(repo_id, commit, files[file])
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
