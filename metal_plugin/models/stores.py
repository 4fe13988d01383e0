"""Finds the places on the disk that may hold a model. Another kind of store is a function here."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from metal_plugin.models.gguf import ollama
from metal_plugin.models.gguf.names import first_files, model_stem, models_in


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
                repo_id = repo.name.removeprefix("models--").replace("--", "/")
                yield from _in_model_folder(repo_id, snapshot)


def _in_folder(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the GGUF files in `root`, and the models in its folders NAME and OWNER/NAME."""
    with suppress(OSError):
        for name in first_files(file.name for file in root.glob("*")):
            yield model_stem(name), root / name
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
