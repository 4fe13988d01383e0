"""Makes the end-of-sequence ids in `config.json` stop generation.

vLLM stops at the tokenizer's and the generation config's. It reads `config.json` only when there
is no generation config, and then takes the top level's ids or the text model's, not both.
"""

import functools
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm.config import ModelConfig

from metal_plugin.log import logger
from metal_plugin.models.configs import Config
from metal_plugin.models.hf_config import checkpoint_config


def add_eos_ids(model: ModelConfig) -> None:
    """Point vLLM at a generation config that has them all, if the checkpoint's does not."""
    config, generation = checkpoint_config(model), model.try_get_generation_config()
    ids = _ids(config) | _ids(config.get("text_config") or {}) | _ids(generation)
    if ids == _ids(generation):
        return
    defaults = {} if model.generation_config == "vllm" else generation
    # vLLM takes our folder for one that the user chose, and then treats this default as a limit.
    if model.generation_config == "auto" and (length := defaults.pop("max_new_tokens", None)):
        logger.warning(
            "The checkpoint's default of max_new_tokens=%s is not applied. To keep it, list the "
            "end-of-sequence ids %s in its generation_config.json.",
            length,
            sorted(ids),
        )
    model.generation_config = _saved(json.dumps(defaults | {"eos_token_id": sorted(ids)})).name


def _ids(config: Config) -> set[int]:
    value = config.get("eos_token_id")
    ids = {token for token in (value if isinstance(value, list) else [value]) if token is not None}
    if not all(isinstance(token, int) for token in ids):
        raise ValueError(
            f"eos_token_id is {value!r} in config.json or generation_config.json. "
            "Make it an integer or a list of integers."
        )
    return ids


@functools.cache  # The cache keeps each folder until the process ends.
def _saved(text: str) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory(prefix="metal-plugin-")
    Path(folder.name, "generation_config.json").write_text(text)
    return folder
