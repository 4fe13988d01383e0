"""Refuses ranks that would not compute the same model."""

import hashlib
import json
from importlib.metadata import version
from operator import attrgetter

from vllm import envs
from vllm.config import VllmConfig

from metal_plugin.backend import VARIABLE, selected_backend
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.options import AUTO_TIER, TIER
from metal_plugin.parallel.ranks import Ranks

_PACKAGES = ("metal-plugin", "vllm", "mlx", "mlx-lm")
# For each flag that every rank must be given alike, where it lands in VllmConfig.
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


def check_agreement(ranks: Ranks, checkpoint: Checkpoint, vllm_config: VllmConfig) -> None:
    """Raise if another rank has other versions, flags or weights than rank 0."""
    if ranks.size == 1:
        return
    checkpoint.check()
    facts: dict[str, object] = {f"the version of {name}": version(name) for name in _PACKAGES}
    facts |= {flag: repr(attrgetter(path)(vllm_config)) for flag, path in _SETTINGS.items()}
    saved = json.dumps(json.loads((checkpoint.folder / "config.json").read_bytes()), sort_keys=True)
    facts |= {
        VARIABLE: selected_backend().value,
        "VLLM_PP_LAYER_PARTITION": envs.VLLM_PP_LAYER_PARTITION,
        TIER: vllm_config.additional_config.get(TIER, AUTO_TIER),
        "config.json": hashlib.sha256(saved.encode()).hexdigest()[:12],
        "the weights": checkpoint.fingerprint(),
    }
    if spec_config := vllm_config.speculative_config:  # Its repr leaves out the n-gram lengths.
        lengths = (spec_config.prompt_lookup_min, spec_config.prompt_lookup_max)
        facts["--speculative-config"] = f"{spec_config!r}{lengths}"
    first, *others = ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        differing = [name for name in first if other.get(name) != first[name]]
        if found := [f"{name} ({other.get(name)} against {first[name]})" for name in differing]:
            raise ValueError(
                f"Rank {rank} differs from rank 0 in {', '.join(found)}. Give every node the same "
                "install, checkpoint and flags."
            )
