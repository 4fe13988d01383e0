"""The record in a generated folder that says which GGUF files the folder stands for."""

from pathlib import Path

import msgspec

from metal_plugin.models.stores import cached_repo_id

RECORD = "gguf_source.json"
# Raise this with any change to what a generated folder holds. It is part of the folder's name, so
# a folder of another version is never opened.
FORMAT_VERSION = 1


class Download(msgspec.Struct):
    """Where the files are on the Hub."""

    repo_id: str
    commit: str
    names: list[str]
    cache_dir: str


class Source(msgspec.Struct):
    files: list[str]  # These are absolute paths. With a `download`, they may not exist yet.
    download: Download | None = None
    head_weights: list[str] = []  # These are the names of an MTP head's weights in the files.
    has_towers: bool = False  # The files also hold weights for images or sound.
    format_version: int = FORMAT_VERSION

    @property
    def paths(self) -> list[Path]:
        return [Path(file) for file in self.files]

    @property
    def needs_download(self) -> bool:
        return self.download is not None and not all(path.exists() for path in self.paths)

    @property
    def repo_id(self) -> str:
        """The id that the files were published under, if they lie where a download puts them."""
        folders = self.paths[0].parent.parts
        cached = (name for name in folders if name.startswith("models--"))
        return cached_repo_id(next(cached, "--".join(folders[-2:])))


def read_source(folder: Path) -> Source | None:
    """Return the record of a generated folder, or None for any other folder."""
    if not (file := folder / RECORD).exists():
        return None
    return msgspec.json.decode(file.read_bytes(), type=Source)


def write_source(folder: Path, source: Source) -> None:
    (folder / RECORD).write_bytes(msgspec.json.encode(source))
