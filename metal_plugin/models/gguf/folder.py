"""Generates the small folder that vLLM takes for a GGUF model: its configs and its tokenizer."""

import hashlib
import json
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm import envs

from metal_plugin.log import logger
from metal_plugin.models.configs import Config
from metal_plugin.models.families.gguf_configs import model_config
from metal_plugin.models.families.gguf_tensors import HEAD_PREFIX
from metal_plugin.models.gguf.contents import Contents, Opener, open_local, read_contents
from metal_plugin.models.gguf.header import UnusableFile, damaged
from metal_plugin.models.gguf.layout import find_weights, quantization_config
from metal_plugin.models.gguf.source import FORMAT_VERSION, Source, write_source
from metal_plugin.models.gguf.tokenizer import eos_token_ids, save_tokenizer

# vLLM's name for each default of sampling that a file can have under `general.sampling`.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_LIBRARIES = ("metal-plugin", "gguf", "mlx-lm", "transformers")


def generated_folder(
    source: Source, needs_tokenizer: bool, sampling: Config, open_file: Opener = open_local
) -> Path:
    """Return the folder for these files, which is made once. `sampling` overrides their own."""
    stamps = source.download or [(p.stat().st_size, p.stat().st_mtime_ns) for p in source.paths]
    facts = [
        FORMAT_VERSION,
        *map(version, _LIBRARIES),
        source.files,
        stamps,
        needs_tokenizer,
        sampling,
    ]
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    folder = Path(envs.VLLM_CACHE_ROOT, "metal_gguf", name).absolute()
    if not (folder / "config.json").exists():
        logger.info("Reading the config and the tokenizer in %s", source.paths[0].name)
        contents = read_contents(source.paths, open_file)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=folder.parent) as unfinished:
            try:
                _write(Path(unfinished), source, contents, needs_tokenizer, sampling)
            except KeyError as error:
                raise damaged(contents.file, f"it lacks the setting {error}") from error
            except (UnusableFile, OSError):
                raise
            except Exception as error:  # Wrong settings can trip mlx-lm or a tokenizer in any way.
                raise damaged(contents.file, f"its settings make no model: {error}") from error
            # Several servers may get here at once, and all write the same. The config goes last.
            folder.mkdir(exist_ok=True)
            files = [file for file in Path(unfinished).rglob("*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.name == "config.json"):
                target = folder / file.relative_to(unfinished)
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
    return folder


def _write(
    folder: Path, source: Source, contents: Contents, needs_tokenizer: bool, sampling: Config
) -> None:
    config, metadata = model_config(contents), contents.metadata
    weights = find_weights(contents, config)
    generation = {
        name: metadata[f"general.sampling.{key}"]
        for key, name in _SAMPLING.items()
        if f"general.sampling.{key}" in metadata
    }
    generation |= sampling | {"eos_token_id": eos_token_ids(metadata)}
    with nullcontext() if needs_tokenizer else suppress(UnusableFile):
        save_tokenizer(contents, folder)
    source.head_weights = [path for path in weights if path.startswith(HEAD_PREFIX)]
    source.has_towers = contents.has_towers
    write_source(folder, source)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    (folder / "config.json").write_text(json.dumps(config | quantization_config(weights), indent=2))
