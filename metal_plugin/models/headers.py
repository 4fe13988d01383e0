"""The front end's look at a model's tensors, before any weights are downloaded."""

from pathlib import Path

from vllm.transformers_utils.config import get_safetensors_params_metadata

from metal_plugin.models.gguf.source import read_source
from metal_plugin.models.weight_files import Header, model_files, read_header


def model_tensors(model: str, revision: str | None) -> Header:
    """Return the tensors of a folder or a Hub id, or none if they cannot be read."""
    try:
        if not Path(model).is_dir():
            return get_safetensors_params_metadata(model, revision=revision)
        if source := read_source(Path(model)):  # Only a head's tensors are looked for in GGUF.
            return {name: {} for name in source.head_weights}
        # vLLM's reader would also take hidden and leftover files.
        return {k: v for file in model_files(Path(model)) for k, v in read_header(file).items()}
    except (OSError, ValueError):
        return {}  # A damaged file is named later, when the weights are checked.
