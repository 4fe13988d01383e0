"""The one reader of checkpoints. Each file format is a subclass of `Checkpoint`."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.nn as nn
from huggingface_hub import snapshot_download
from mlx_lm.utils import load_config, load_model
from safetensors import SafetensorError, safe_open
from vllm.config import ModelConfig, VllmConfig

from metal_plugin.arrays import load_safetensors
from metal_plugin.hooks import Weights
from metal_plugin.models.configs import Config

# Gives the function that builds a config's model, and the class of that function's argument.
GetModelClasses = Callable[..., tuple[Callable[..., nn.Module], type]]

_WEIGHTS = "model*.safetensors"  # These are the files that mlx-lm reads.
_SAMPLE_BYTES = 1024


class Checkpoint(ABC):
    """A model's config and weights on the local disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # It holds `config.json`.

    def read_config(self) -> Config:
        """Return the config as it was saved, without --hf-overrides."""
        return load_config(self.folder)

    @abstractmethod
    def check(self) -> None:
        """Raise an error that names the file, if one is missing or damaged. This reads little."""

    @abstractmethod
    def weights(self, sidecars: bool = False) -> Weights:
        """Return the tensors as lazy arrays. `sidecars` adds those that lie beside the model's."""

    @abstractmethod
    def load_module(
        self, config: Config, get_model_classes: GetModelClasses, trust_remote_code: bool
    ) -> nn.Module:
        """Build a model that follows mlx-lm's conventions, and give it the lazy weights."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a short digest that changes with the weights, without reading all of them."""


class SafetensorsCheckpoint(Checkpoint):
    """A folder as transformers or MLX saves it."""

    def check(self) -> None:
        files = self._files()
        if not files:
            raise ValueError(
                f"{self.folder} has no {_WEIGHTS} files. Download the checkpoint again (with the "
                "network on), or convert it: mlx_lm.convert --hf-path SOURCE --mlx-path FOLDER"
            )
        for file in files:
            try:
                with safe_open(file, "numpy"):
                    pass
            except (SafetensorError, OSError) as error:
                raise ValueError(
                    f"{file} is truncated or damaged ({error}). Delete it and download it again."
                ) from None
        # Go by the files' names, since a converted checkpoint often carries its source's index.
        if shard := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", files[-1].name):
            prefix, digits, suffix, count = shard.groups()
            names = (f"{prefix}{i:0{len(digits)}}{suffix}" for i in range(1, int(count) + 1))
            missing = [name for name in names if not (self.folder / name).exists()]
            if missing and len(files) < int(count):
                raise ValueError(
                    f"{self.folder / missing[0]} is missing. Download the checkpoint again."
                )

    def weights(self, sidecars: bool = False) -> Weights:
        files = self._files("*.safetensors" if sidecars else _WEIGHTS)
        return {name: tensor for file in files for name, tensor in load_safetensors(file).items()}

    def load_module(
        self, config: Config, get_model_classes: GetModelClasses, trust_remote_code: bool
    ) -> nn.Module:
        module, _ = load_model(
            self.folder,
            lazy=True,
            model_config=config,
            get_model_classes=get_model_classes,
            trust_remote_code=trust_remote_code,
        )
        return module

    def fingerprint(self) -> str:
        """Digest the headers, and the start, middle and end of every tensor."""
        digest = hashlib.sha256()
        for path in self._files():
            with path.open("rb") as file:
                header = file.read(int.from_bytes(file.read(8), "little"))
                digest.update(header)
                base = file.tell()
                for tensor in json.loads(header).values():
                    start, stop = tensor.get("data_offsets", (0, 0))
                    for offset in (start, (start + stop) // 2, max(start, stop - _SAMPLE_BYTES)):
                        file.seek(base + offset)
                        digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:12]

    def _files(self, pattern: str = _WEIGHTS) -> list[Path]:
        return sorted(self.folder.glob(pattern))


def open_checkpoint(path: Path) -> Checkpoint:
    """Return the reader for the checkpoint at a local path."""
    return SafetensorsCheckpoint(path)


def local_checkpoint(vllm_config: VllmConfig, model_config: ModelConfig) -> Checkpoint | None:
    """Return a model's checkpoint, or None if the model is a Hugging Face id."""
    folder, download_dir = Path(model_config.model), vllm_config.load_config.download_dir
    if not folder.is_dir():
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
    code = ["*.py"] if model_config.trust_remote_code else []
    folder = snapshot_download(
        model_config.model,
        revision=model_config.revision,
        cache_dir=vllm_config.load_config.download_dir,
        token=model_config.hf_token,
        allow_patterns=["*.json", _WEIGHTS, *sidecars, *code],
        ignore_patterns=vllm_config.load_config.ignore_patterns,
    )
    return open_checkpoint(Path(folder))
