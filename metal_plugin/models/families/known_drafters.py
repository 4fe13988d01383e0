"""The drafters that have been published for particular models, and how a config names its own."""

import re
from typing import NamedTuple

from metal_plugin.models.configs import Config, text_config


class KnownDrafter(NamedTuple):
    method: str  # vLLM's name for it in --speculative-config.
    model: str  # Its id on Hugging Face.


# By the id under which each model's makers released it.
KNOWN_DRAFTERS = {
    "Qwen/Qwen3.8-27B": KnownDrafter("dflash", "z-lab/Qwen3.8-27B-DFlash2"),
    "Qwen/Qwen3.6-35B-A3B": KnownDrafter("dflash", "incoai/Qwen3.6-35B-A3B-DFlash2"),
    **{
        model: KnownDrafter("dflash", f"z-lab/{model.partition('/')[2]}-DFlash")
        for model in (
            *("Qwen/Qwen3.6-27B", "Qwen/Qwen3.5-27B", "Qwen/Qwen3.5-35B-A3B"),
            *("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-122B-A10B"),
            *("openai/gpt-oss-20b", "openai/gpt-oss-120b"),
        )
    },
    **{
        f"google/gemma-4-{size}-it": KnownDrafter(
            "mtp", f"mlx-community/gemma-4-{size}-it-assistant-bf16"
        )
        for size in ("E2B", "E4B", "26B-A4B", "31B")
    },
}
# A build of the same weights adds only such words to the name. A fine-tune adds others.
_FORMAT = r"(-(mlx|\dbit|bf16|fp16|fp8|mxfp[48]|nvfp4|q\d|dwq|optiq|mtp|gguf))*"
_BUILDERS = ("mlx-community", "lmstudio-community", "ggml-org", "unsloth")


def known_drafter(repo_id: str) -> KnownDrafter | None:
    """Return the drafter of a model's release, or of a well-known builder's conversion of it."""
    for release, drafter in KNOWN_DRAFTERS.items():
        maker, name = release.split("/")
        pattern = f"({'|'.join((maker, *_BUILDERS))})/{re.escape(name)}{_FORMAT}"
        if re.fullmatch(pattern, repo_id, re.IGNORECASE):
            return drafter
    return None


def declares_mtp(config: Config) -> bool:
    """Return whether a model was trained with an MTP head, which its files may still lack."""
    settings = config | text_config(config)
    return any(value and re.search("mtp|nextn", key) for key, value in settings.items())
