"""Reads Ollama's store, in which a manifest lists the blobs that make up a model."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from metal_plugin.models.user_files import check_downloaded, read_json

_LAYER = "application/vnd.ollama.image."
_DEFAULT_PREFIXES = re.compile(r"^registry\.ollama\.ai/(library/)?")
_DEPTH = 4  # A manifest is manifests/HOST/NAMESPACE/NAME/TAG.


class OllamaModel(NamedTuple):
    file: Path
    params: dict[str, Any]  # These are the Modelfile's PARAMETER lines.
    layers: set[str]  # These are the kinds of its blobs, such as "system" and "projector".


def store_folder() -> Path:
    return Path(os.environ.get("OLLAMA_MODELS") or "~/.ollama/models").expanduser().absolute()


def is_store(folder: Path) -> bool:
    return (folder / "manifests").is_dir() and (folder / "blobs").is_dir()


def is_manifest(file: Path) -> bool:
    return file.parts[-_DEPTH - 1 :][:1] == ("manifests",) and is_store(file.parents[_DEPTH])


def find_manifests(store: Path) -> Iterator[tuple[str, Path]]:
    """Yield each model's name, as `ollama list` shows it, and its manifest."""
    with suppress(OSError):
        for file in sorted((store / "manifests").glob("/".join(["[!.]*"] * _DEPTH))):
            name = "/".join(file.parts[-_DEPTH:-1])
            yield f"{_DEFAULT_PREFIXES.sub('', name)}:{file.name}", file


def read_manifest(manifest: Path) -> OllamaModel:
    """Return the model that a manifest describes, or raise if it is not one GGUF file."""
    folder = manifest.parents[_DEPTH] / "blobs"
    try:
        layers = [
            (layer["mediaType"].removeprefix(_LAYER), Path(layer["digest"].replace(":", "-")).name)
            for layer in read_json(manifest)["layers"] or ()
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{manifest} is not a manifest of Ollama's. Pull it again.") from None
    blobs = {kind: folder / name for kind, name in layers}
    if [kind for kind, _ in layers].count("model") != 1:
        raise ValueError(
            f"{manifest} names no single GGUF file, as with Ollama's cloud and MLX models. Pull "
            "another tag of the model."
        )
    if "adapter" in blobs:
        raise ValueError(
            f"{manifest} adds an adapter in GGUF, which metal-plugin cannot read. Serve its base "
            "model, with --enable-lora and the adapter's safetensors."
        )
    if not blobs["model"].exists():
        raise ValueError(f"{blobs['model']} is missing. Pull the model again with Ollama.")
    check_downloaded(blobs["model"])
    params = read_json(blobs["params"]) if "params" in blobs else {}
    return OllamaModel(blobs["model"], params, set(blobs))
