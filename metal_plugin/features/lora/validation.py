"""Matches an adapter's layers to the model's, and refuses one that does not fit it or the flags."""

import re
from pathlib import Path
from typing import cast

import mlx.core as mx
from vllm.config.lora import LoRAConfig

import shim_torch
from metal_plugin.features.lora.formats import MERGE, read_lora_weights
from metal_plugin.features.lora.layers import TargetModule
from metal_plugin.features.lora.weights import Adapter, LoRAWeights

# transformers and mlx-lm nest the same layers in different wrappers, so paths are compared
# without these.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer|backbone)\.)+")
# --lora-target-modules takes vLLM's names for the layers that it packs into one.
_PACKED_MODULES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class AdapterValidator:
    def __init__(self, targets: dict[str, TargetModule], lora_config: LoRAConfig) -> None:
        self._lora_config, self._dtype = lora_config, shim_torch.mlx_dtype(lora_config.lora_dtype)
        self._paths = {_WRAPPERS.sub("", path): path for path in targets}
        # These are the layers that --lora-target-modules allows.
        self.targets = targets if lora_config.target_modules is None else {}
        for name in lora_config.target_modules or ():
            chosen = {path: t for path, t in targets.items() if _has_name(path, t, name)}
            if not chosen:
                known = {
                    "experts" if target.expert_axis else path.split(".")[-1]
                    for path, target in targets.items()
                }
                raise ValueError(
                    f"metal-plugin cannot adapt {name} in this model. Take it out of "
                    f"--lora-target-modules. These work: {', '.join(sorted(known))}."
                )
            self.targets |= chosen

    @property
    def max_adapter_bytes(self) -> int:
        """The size of an adapter of the largest rank on every allowed layer."""
        return sum(
            target.num_weights(self._max_rank(target)[0]) * self._dtype_of(target).size
            for target in self.targets.values()
        )

    def read(self, folder: Path) -> Adapter:
        """Return the adapter in the user's folder, or raise `ValueError` to say what is wrong."""
        layers = {}
        for name, (a, b) in read_lora_weights(folder, self._lora_config).items():
            # Training leaves a layer that no gradient reaches, such as an indexer, at zero.
            if _WRAPPERS.sub("", name) not in self._paths and not b.any():
                continue
            path = self._find(name)
            self._check_shapes(name, self.targets[path], a.shape, b.shape)
            dtype = self._dtype_of(self.targets[path])
            layers[path] = LoRAWeights(*(mx.contiguous(x.astype(dtype)) for x in (a, b)))
        if not layers:
            raise ValueError("it adapts no layer of this model. Serve the one it was trained on.")
        finite = mx.stack([mx.isfinite(a).all() & mx.isfinite(b).all() for a, b in layers.values()])
        if not finite.all():
            path = list(layers)[cast(int, finite.argmin().item())]
            raise ValueError(
                f"{path} has weights that are not finite in {self._dtype}. Train it again, or pass "
                "--lora-dtype bfloat16 if they overflow."
            )
        return Adapter(layers)

    def _dtype_of(self, target: TargetModule) -> mx.Dtype:
        """Return the type of a layer's factors. On a CPU, MLX's `gather_mm` takes only float32."""
        return mx.float32 if target.expert_axis and mx.default_device() == mx.cpu else self._dtype

    def _find(self, name: str) -> str:
        """Return the model's path for a layer that the adapter's file calls `name`."""
        if (path := self._paths.get(_WRAPPERS.sub("", name))) is None:
            raise ValueError(
                f"it adapts {name}, which this model lacks or cannot adapt for each request. "
                f"Is this its base model? If so: {MERGE}"
            )
        if path not in self.targets:
            raise ValueError(f"it adapts {name}. Add that to --lora-target-modules.")
        return path

    def _check_shapes(
        self, name: str, target: TargetModule, a: tuple[int, ...], b: tuple[int, ...]
    ) -> None:
        rank, (max_rank, flag) = a[-1] if a else 0, self._max_rank(target)
        wanted_a = (*target.expert_axis, target.input_dims, rank)
        wanted_b = (*target.expert_axis, rank, target.output_dims)
        if (a, b) != (wanted_a, wanted_b) or not rank:
            raise ValueError(
                f"{name} has the wrong shape: its factors are {a} and {b}, and the model's layer "
                f"takes {wanted_a} and {wanted_b}. Serve the model that it was trained on."
            )
        if rank > max_rank:
            raise ValueError(f"{name} has rank {rank}. Raise {flag}, which is {max_rank}.")

    def _max_rank(self, target: TargetModule) -> tuple[int, str]:
        """Return the largest rank that a layer may have, and the flag that sets it."""
        if target.expert_axis and self._lora_config.max_expert_lora_rank:
            return self._lora_config.max_expert_lora_rank, "--max-expert-lora-rank"
        return self._lora_config.max_lora_rank, "--max-lora-rank"


def _has_name(path: str, target: TargetModule, name: str) -> bool:
    """Return whether an entry of --lora-target-modules covers the layer at `path`."""
    if name == "experts":
        return bool(target.expert_axis)
    return any(f".{path}".endswith(f".{part}") for part in (name, *_PACKED_MODULES.get(name, ())))
