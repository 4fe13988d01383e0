"""Refuses ranks that would not compute the same model."""

import hashlib
import json
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from metal_plugin.backend import VARIABLE, selected_backend
from metal_plugin.models.checkpoint import WEIGHTS, check_weights
from metal_plugin.parallel.ranks import Ranks

_PACKAGES = ("metal-plugin", "vllm", "mlx", "mlx-lm")
_SETTINGS = {
    "--revision": "model_config.revision",
    "--dtype": "model_config.dtype",
    "--hf-overrides": "model_config.hf_overrides",
    "--max-model-len": "model_config.max_model_len",
    "--seed": "model_config.seed",
    "--reasoning-parser or --reasoning-config": "reasoning_config",
    "--logprobs-mode": "model_config.logprobs_mode",
    "--masked-token-ids": "model_config.masked_token_ids",
    "--logits-processors": "model_config.logits_processors",
    "--enable-prompt-embeds": "model_config.enable_prompt_embeds",
    "--language-model-only": "model_config.supports_multimodal_inputs",
    "--block-size": "cache_config.block_size",
    "--kv-cache-dtype": "cache_config.cache_dtype",
    "--enable-prefix-caching": "cache_config.enable_prefix_caching",
    "--async-scheduling": "scheduler_config.async_scheduling",
    "--speculative-config": "speculative_config",
    "--tensor-parallel-size": "parallel_config.tensor_parallel_size",
}
_SAMPLE_BYTES = 1024


def check_agreement(ranks: Ranks, folder: Path, config: VllmConfig) -> None:
    if ranks.size == 1:
        return
    check_weights(folder)
    facts: dict[str, Any] = {f"the version of {name}": version(name) for name in _PACKAGES}
    facts |= {flag: repr(attrgetter(path)(config)) for flag, path in _SETTINGS.items()}
    saved = json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True)
    facts |= {
        VARIABLE: selected_backend().value,
        "VLLM_PP_LAYER_PARTITION": envs.VLLM_PP_LAYER_PARTITION,
        "config.json": hashlib.sha256(saved.encode()).hexdigest()[:12],
        "the weights": fingerprint(folder),
    }
    if speculation := config.speculative_config:
        facts["--speculative-config"] += (
            f"{speculation.prompt_lookup_min, speculation.prompt_lookup_max}"
        )
    first, *others = ranks.gather(facts)
    for rank, own in enumerate(others, 1):
        if found := [
            f"{x} ({own.get(x)} against {first[x]})" for x in first if own.get(x) != first[x]
        ]:
            raise ValueError(
                f"Rank {rank} differs from rank 0 in {', '.join(found)}. Give every node the same "
                "install, checkpoint and flags."
            )


def fingerprint(folder: Path) -> str:
    """Of the start, middle and end of every tensor. All of a large model would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob(WEIGHTS)):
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
