"""Finds the places on the disk that may hold a model. Another kind of store is a function here."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from metal_plugin.models.gguf import ollama
from metal_plugin.models.gguf.header import has_magic
from metal_plugin.models.gguf.names import (
    choose_tagged,
    find_tagged,
    first_files,
    has_suffix,
    model_stem,
    models_in,
)
from metal_plugin.models.user_files import check_downloaded

_HUB_HOST = re.compile(r"^(https?://)?(huggingface|hf)\.co/")


def find_checkpoints(models_dirs: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the id and the path of each candidate. Of those with one id, the best comes first.

    The path is a folder, the first file of a model in GGUF, or a manifest of Ollama's.
    """
    for folder in models_dirs:
        if (folder / "config.json").exists():
            yield from _in_model_folder(folder.name, folder)
        elif ollama.is_store(folder):
            yield from ollama.find_manifests(folder)
        else:
            yield from _in_hub_cache(folder)
            yield from _in_folder(folder)
    yield from _in_hub_cache(Path(constants.HF_HUB_CACHE).absolute())
    yield from _in_folder(lm_studio_folder())
    yield from ollama.find_manifests(ollama.store_folder())


def gguf_at(name: str) -> Path | None:
    """Return the GGUF file or the manifest that a path names. A folder may have a tag after it."""
    path, (folder, _, tag) = Path(name), name.rpartition(":")
    if path.is_file():
        check_downloaded(path)
        # Ollama's blobs have no suffix.
        is_gguf = has_suffix(name) or has_magic(path) or ollama.is_manifest(path.absolute())
        return full_path(path) if is_gguf else None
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
    return full_path(choose_tagged(folder, models, tag))


def split_name(name: str) -> tuple[str, str]:
    """Return a name without Hugging Face's host and its tag, and the tag."""
    repo_id, _, tag = _HUB_HOST.sub("", name).partition(":")
    return repo_id, tag


def may_name_gguf(name: str) -> bool:
    """Return False for a plain Hugging Face id, which means the model's safetensors."""
    return ":" in name or "/" not in name or name.lower().endswith("-gguf")


def listed_name(name: str, files: Mapping[str, Path]) -> str | None:
    """Return the id, among those of GGUF `files`, of which `name` is a spelling."""
    if name in files or not may_name_gguf(name):
        return name if name in files else None
    repo_id, tag = split_name(name)
    ids = {each: split_name(each) for each in files}
    of_repo = {t: each for each, (owner, t) in ids.items() if owner.lower() == repo_id.lower()}
    by_tag = {t: files[each] for t, each in of_repo.items()}
    found = find_tagged(by_tag, tag if "/" in repo_id else tag or "latest")
    return next((each for each in of_repo.values() if files[each] == found), None)


def full_path(path: Path) -> Path:
    """Resolve a model's path. A file keeps its own name, by which its other parts are found."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def cached_repo_id(folder_name: str) -> str:
    """Return the id of the model that Hugging Face's cache keeps in a folder of this name."""
    return folder_name.removeprefix("models--").replace("--", "/")


def lm_studio_folder() -> Path:
    """Return LM Studio's folder of models, wherever the user has moved it or the app's home."""
    home = Path.home() / ".cache/lm-studio"  # An older install stays there.
    home = home if home.is_dir() else Path.home() / ".lmstudio"
    with suppress(OSError, ValueError):
        home = Path((Path.home() / ".lmstudio-home-pointer").read_text().strip() or home)
    with suppress(OSError, ValueError, KeyError, TypeError):
        if moved := json.loads((home / "settings.json").read_bytes())["downloadsFolder"]:
            return Path(home, moved)
    return home / "models"


def _in_hub_cache(cache: Path) -> Iterator[tuple[str, Path]]:
    """Yield each model's snapshots: that of `main`, which may be unfinished, then the newest."""
    for repo in _subfolders(cache):
        if not repo.name.startswith("models--"):
            continue
        main = None
        with suppress(OSError, ValueError):
            main = (repo / "refs/main").read_text().strip()
        with suppress(OSError):  # `hf` may be deleting it.
            snapshots = _subfolders(repo / "snapshots")
            snapshots.sort(key=lambda each: (each.name != main, -each.stat().st_mtime))
            for snapshot in snapshots:
                yield from _in_model_folder(cached_repo_id(repo.name), snapshot)


def _in_folder(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the GGUF files in `root`, and the models in its folders NAME and OWNER/NAME."""
    with suppress(OSError):
        for name in first_files(file.name for file in root.glob("*")):
            # A converter leaves its file beside the folder that it was made from.
            yield name if (root / model_stem(name)).exists() else model_stem(name), root / name
    for outer in _subfolders(root):
        for folder in [outer] if _has_model_files(outer) else _subfolders(outer):
            if _has_model_files(folder) or models_in(folder):
                yield from _in_model_folder(str(folder.relative_to(root)), folder)


def _in_model_folder(name: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield each model in GGUF as NAME:TAG, and the folder itself unless those are all it has."""
    files = models_in(folder)
    if not files or any(folder.glob("*.safetensors")):
        yield name, folder
    for tag, file in files.items():
        yield f"{name}:{tag}", file


def _has_model_files(folder: Path) -> bool:
    with suppress(OSError):
        return any(
            file.name == "config.json" or file.suffix in (".safetensors", ".gguf")
            for file in folder.iterdir()
        )
    return False


def _subfolders(folder: Path) -> list[Path]:
    """List the folders that are not hidden. One that is missing or closed to us has none."""
    with suppress(OSError):
        return sorted(each for each in folder.glob("[!.]*/") if each.is_dir())
    return []
