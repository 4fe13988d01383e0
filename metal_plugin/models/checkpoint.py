"""Finds a checkpoint's files and checks them, before anything large is read."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from vllm.config import ModelConfig, VllmConfig

WEIGHTS = "model*.safetensors"  # the files that mlx-lm reads


def fetch(config: VllmConfig, model: ModelConfig | None = None, *more: str) -> Path:
    """The served checkpoint's folder, or `model`'s. An id is downloaded, with `more` files."""
    model, load = model or config.model_config, config.load_config
    return local_folder(config, model) or Path(
        snapshot_download(
            model.model,
            revision=model.revision,
            cache_dir=load.download_dir,
            token=model.hf_token,
            allow_patterns=[
                "*.json",
                WEIGHTS,
                *more,
                *(["*.py"] if model.trust_remote_code else []),
            ],
            ignore_patterns=load.ignore_patterns,
        )
    )


def local_folder(config: VllmConfig, model: ModelConfig) -> Path | None:
    folder, download_dir = Path(model.model), config.load_config.download_dir
    if not folder.is_dir():
        return None
    # Offline, vLLM turns an id into its snapshot in the default cache, wherever the weights went.
    if download_dir and folder.parent.name == "snapshots":
        twin = Path(download_dir, *folder.parts[-3:]).expanduser()
        return twin if twin.is_dir() else folder
    return folder


def check_weights(folder: Path) -> None:
    files = sorted(folder.glob(WEIGHTS))
    if not files:
        raise ValueError(
            f"{folder} has no {WEIGHTS} files. Download the checkpoint again (with the network "
            "on), or convert it: mlx_lm.convert --hf-path SOURCE --mlx-path FOLDER"
        )
    for file in files:
        try:
            with safe_open(file, "numpy"):
                pass
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"{file} is truncated or damaged ({error}). Delete it and download it again."
            ) from None
    # By the files' names, since a converted checkpoint often carries its source's index.
    if shard := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", files[-1].name):
        prefix, digits, suffix, count = shard.groups()
        names = (f"{prefix}{index:0{len(digits)}}{suffix}" for index in range(1, int(count) + 1))
        missing = [name for name in names if not (folder / name).exists()]
        if missing and len(files) < int(count):
            raise ValueError(f"{folder / missing[0]} is missing. Download the checkpoint again.")
