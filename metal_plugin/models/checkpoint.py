"""The one reader of checkpoints. Each file format is a subclass of `Checkpoint`."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import hf_hub_download, snapshot_download
from mlx_lm.utils import load_config, load_model
from vllm.config import ModelConfig, VllmConfig

from metal_plugin.arrays import load_safetensors
from metal_plugin.hooks import Weights
from metal_plugin.models import weight_files
from metal_plugin.models.configs import Config
from metal_plugin.models.findings import Findings
from metal_plugin.models.gguf.source import read_source

# Gives the function that builds a config's model, and the class of that function's argument.
GetModelClasses = Callable[..., tuple[Callable[..., nn.Module], type]]
# A module has a function under this name if MLX cannot read its weights by itself. It takes a
# weight's path, and must be called before that weight is evaluated, as `read_weights` does.
FILL_WEIGHT = "fill_weight"


class Checkpoint(ABC):
    """A model's config and weights on the local disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # It holds `config.json`.
        self._stamps: dict[str, set[tuple[str, Path, int, int]]] = {}
        self._listers: dict[str, Callable[[], Sequence[Path]]] = {}
        self.findings = Findings()  # They stay true, since files that change are refused.
        self.companions: set[Checkpoint] = set()  # These load with it, as a drafter's does.

    def read_config(self) -> Config:
        """Return the config as it was saved when it was first read, without --hf-overrides."""
        return copy.deepcopy(self._config)

    @cached_property
    def _config(self) -> Config:
        return load_config(self.folder)

    def check_still_same(self) -> None:
        """Raise what loading it and its companions again would, if one of their files changed."""
        for part, list_files in self._listers.items():
            self._unchanged_files(part, list_files)
        for companion in self.companions:
            companion.check_still_same()

    def _unchanged_files(
        self, part: str, list_files: Callable[[], Sequence[Path]]
    ) -> Sequence[Path]:
        """Return the files of a part of the model, and refuse any but those first seen."""
        files, self._listers[part] = list_files(), list_files
        now = {(f.name, f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files}
        if changed := now ^ self._stamps.setdefault(part, now):
            raise ValueError(
                f"{min(changed)[0]} in {self.folder} has changed since the engine started, and "
                "would be served under the old model's name. Restart to serve the new weights, or "
                "move the old file back."
            )
        return files

    @abstractmethod
    def files(self) -> list[Path]:
        """Return every file that holds weights, those of towers and heads too."""

    @abstractmethod
    def check(self) -> None:
        """Raise an error that names the file, if one is missing or damaged. This reads little.

        A file that has changed since the first call is refused too.
        """

    @abstractmethod
    def weights(self, part: re.Pattern[str] | None = None) -> Weights:
        """Return the tensors, as lazy arrays where the format allows that.

        With `part`, only those whose names match it are sure to be there. If the model's own files
        have none, they are added from files beside them.
        """

    @abstractmethod
    def load_module(
        self,
        config: Config,
        dtype: mx.Dtype,
        get_model_classes: GetModelClasses,
        trust_remote_code: bool,
    ) -> nn.Module:
        """Build a model that follows mlx-lm's conventions, and give it the lazy weights.

        Those that have to be converted are in `dtype`. The others are as they are stored.
        """

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a short digest that changes with the weights, without reading all of them."""


class SafetensorsCheckpoint(Checkpoint):
    """A folder as transformers or MLX saves it."""

    def files(self) -> list[Path]:
        sidecars = weight_files.sidecar_files(self.folder, re.compile(""))
        return weight_files.model_files(self.folder) + sidecars

    def check(self) -> None:
        self._unchanged_files("model", partial(_complete_files, self.folder))

    def weights(self, part: re.Pattern[str] | None = None) -> Weights:
        files: Sequence[Path] = weight_files.model_files(self.folder)
        sidecar_files = partial(weight_files.sidecar_files, self.folder)
        if part and not files:  # The folder holds that part alone, in files that are named for it.
            files = self._unchanged_files("model", partial(sidecar_files, re.compile("")))
        else:
            self.check()
        weights = _load(files)
        if part and not any(map(part.search, weights)):
            sidecars = self._unchanged_files(part.pattern, partial(sidecar_files, part))
            weights |= {name: w for name, w in _load(sidecars).items() if part.search(name)}
        return weights

    def load_module(
        self,
        config: Config,
        dtype: mx.Dtype,
        get_model_classes: GetModelClasses,
        trust_remote_code: bool,
    ) -> nn.Module:
        folder, files = self.folder.absolute(), weight_files.model_files(self.folder)
        if code := config.get("model_file"):
            config = config | {"model_file": str(folder / code)}
        # mlx-lm takes the folder's path for a glob pattern, and reads every file that matches. So
        # it gets a folder of links to the right ones. MLX keeps them open from then on.
        with TemporaryDirectory(prefix="metal-plugin-") as links:
            Path(links, "config.json").write_text("{}")
            Path(links, "hf_quant_config.json").symlink_to(folder / "hf_quant_config.json")
            for index, file in enumerate(files):
                Path(links, f"model-{index}.safetensors").symlink_to(file.absolute())
            try:
                module, _ = load_model(
                    Path(links),
                    lazy=True,
                    model_config=config,
                    get_model_classes=get_model_classes,
                    trust_remote_code=trust_remote_code,
                )
            except ValueError as error:
                names, indexed = {f.name for f in files}, set(weight_files.indexed_names(folder))
                if names < indexed:
                    raise ValueError(f"{min(indexed - names)} is missing. {error}") from error
                raise
        return module

    def fingerprint(self) -> str:
        """Digest every tensor's name, type and shape, and its start, middle and end."""
        digest = hashlib.sha256()
        for file in weight_files.model_files(self.folder):
            header = weight_files.read_header(file)
            digest.update(" ".join(header).encode())
            digest.update(weight_files.sample(file, list(header.values())))
        return digest.hexdigest()[:12]


def _complete_files(folder: Path) -> list[Path]:
    # A sentence-transformers model keeps its heads in numbered folders.
    heads = [file for file in folder.glob("[0-9]_*/[!.]*") if file.is_file()]
    return [*weight_files.check_complete(folder), *heads]


def _load(files: Sequence[Path]) -> Weights:
    weight_files.check_unambiguous(files)
    return {name: tensor for file in files for name, tensor in load_safetensors(file).items()}


def open_checkpoint(path: Path) -> Checkpoint:
    """Return the reader for the checkpoint at a local path."""
    if source := read_source(path):
        from metal_plugin.models.gguf.checkpoint import GgufCheckpoint  # It imports this module.

        return GgufCheckpoint(path, source.paths[0])
    return SafetensorsCheckpoint(path)


def local_checkpoint(vllm_config: VllmConfig, model_config: ModelConfig) -> Checkpoint | None:
    """Return a model's checkpoint, or None if its weights are to come from the Hub."""
    folder, download_dir = Path(model_config.model), vllm_config.load_config.download_dir
    if not folder.is_dir() or ((source := read_source(folder)) and source.needs_download):
        return None
    # Offline, vLLM turns an id into its snapshot in the default cache, wherever the weights went.
    if download_dir and folder.parent.name == "snapshots":
        downloaded = Path(download_dir, *folder.parts[-3:]).expanduser()
        folder = downloaded if downloaded.is_dir() else folder
    return open_checkpoint(folder)


def fetch_checkpoint(
    vllm_config: VllmConfig, model_config: ModelConfig, sidecars: Sequence[str] = ()
) -> Checkpoint:
    """Return a model's checkpoint. An id is downloaded, with the files that match `sidecars`."""
    if checkpoint := local_checkpoint(vllm_config, model_config):
        return checkpoint
    if (source := read_source(Path(model_config.model))) and (download := source.download):
        options: dict[str, Any] = {"revision": download.commit, "cache_dir": download.cache_dir}
        for name in download.names:
            hf_hub_download(download.repo_id, name, token=model_config.hf_token, **options)
        return open_checkpoint(Path(model_config.model))
    code = ["*.py"] if model_config.trust_remote_code else []
    folder = snapshot_download(
        model_config.model,
        revision=model_config.revision,
        cache_dir=vllm_config.load_config.download_dir,
        token=model_config.hf_token,
        allow_patterns=["*.json", weight_files.WEIGHTS, *sidecars, *code],
        ignore_patterns=vllm_config.load_config.ignore_patterns,
    )
    return open_checkpoint(Path(folder))
