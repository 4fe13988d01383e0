"""Holds an adapter to the model's layers and to vLLM's flags."""

import re
from pathlib import Path

import mlx.core as mx
from vllm.config.lora import LoRAConfig

import shim_torch
from metal_plugin.tasks.lora.formats import MERGE, read_factors
from metal_plugin.tasks.lora.rows import Adapter, Factors
from metal_plugin.tasks.lora.targets import Target

# transformers and mlx-lm nest the same layers in these, each in its own way.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer|backbone)\.)+")
# vLLM's names for layers that it has joined
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Fitter:
    def __init__(self, targets: dict[str, Target], limits: LoRAConfig) -> None:
        self._limits, self._dtype = limits, shim_torch.mlx_dtype(limits.lora_dtype)
        self._paths = {_WRAPPERS.sub("", path): path for path in targets}
        self.targets = targets if limits.target_modules is None else {}
        for name in limits.target_modules or ():
            if not (chosen := {p: x for p, x in targets.items() if _is_named(p, x, name)}):
                known = {"experts" if x.experts else p.split(".")[-1] for p, x in targets.items()}
                raise ValueError(
                    f"metal-plugin cannot adapt {name} in this model. Take it out of "
                    f"--lora-target-modules. These work: {', '.join(sorted(known))}."
                )
            self.targets |= chosen

    @property
    def largest_bytes(self) -> int:
        targets = self.targets.values()
        return sum(x.size(self._max_rank(x)[0]) * self._dtype_of(x).size for x in targets)

    def read(self, folder: Path) -> Adapter:
        factors = {}
        for name, (a, b) in read_factors(folder, self._limits).items():
            # Training leaves a layer that no gradient reaches, such as an indexer, at zero.
            if _WRAPPERS.sub("", name) not in self._paths and not b.any():
                continue
            path = self._find(name)
            self._check(name, self.targets[path], a.shape, b.shape)
            dtype = self._dtype_of(self.targets[path])
            factors[path] = Factors(*(mx.contiguous(x.astype(dtype)) for x in (a, b)))
        if not factors:
            raise ValueError("it adapts no layer of this model. Serve the one it was trained on.")
        finite = mx.stack(
            [mx.isfinite(a).all() & mx.isfinite(b).all() for a, b in factors.values()]
        )
        if not finite.all():
            raise ValueError(
                f"{list(factors)[finite.argmin().item()]} has weights that are not finite in "
                f"{self._dtype}. Train it again, or pass --lora-dtype bfloat16 if they overflow."
            )
        return Adapter(factors)

    def _dtype_of(self, target: Target) -> mx.Dtype:
        """On a CPU, MLX gathers a product only in float32."""
        return mx.float32 if target.experts and mx.default_device() == mx.cpu else self._dtype

    def _find(self, name: str) -> str:
        if (path := self._paths.get(_WRAPPERS.sub("", name))) is None:
            raise ValueError(
                f"it adapts {name}, which this model lacks or cannot adapt for each request. "
                f"Is this its base model? If so: {MERGE}"
            )
        if path not in self.targets:
            raise ValueError(f"it adapts {name}. Add that to --lora-target-modules.")
        return path

    def _check(self, name: str, target: Target, a: tuple[int, ...], b: tuple[int, ...]) -> None:
        rank, (most, flag) = a[-1] if a else 0, self._max_rank(target)
        wanted = ((*target.experts, target.inputs, rank), (*target.experts, rank, target.outputs))
        if (a, b) != wanted or not rank:
            raise ValueError(
                f"{name} has the wrong shape: its factors are {a} and {b}, and the model's layer "
                f"takes {wanted[0]} and {wanted[1]}. Serve the model that it was trained on."
            )
        if rank > most:
            raise ValueError(f"{name} has rank {rank}. Raise {flag}, which is {most}.")

    def _max_rank(self, target: Target) -> tuple[int, str]:
        if target.experts and self._limits.max_expert_lora_rank:
            return self._limits.max_expert_lora_rank, "--max-expert-lora-rank"
        return self._limits.max_lora_rank, "--max-lora-rank"


def _is_named(path: str, target: Target, name: str) -> bool:
    if name == "experts":
        return bool(target.experts)
    return any(f".{path}".endswith(f".{own}") for own in (name, *_JOINED.get(name, ())))
