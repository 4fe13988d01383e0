"""Undoes what llama.cpp's converter does to each family's tensors.

It renames them, joins some, reorders rows or columns of others, and stores a few as a function of
their values.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np

from metal_plugin.models.configs import Config, text_config
from metal_plugin.models.gguf.header import Metadata

HEAD_PREFIX = "mtp."
Shapes = dict[str, tuple[int, ...]]
_Function = Callable[[np.ndarray], np.ndarray]

# The `gguf` package knows transformers' names. These are the ones that differ in mlx-lm, or that
# the converter handles by itself.
_IN_LAYER = {
    r".*\.(?:switch_mlp|switch_glu|experts)\.(gate|up|down)_proj\.(\w+)": r"ffn_\1_exps.\2",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"layer_scalar": "layer_output_scale.weight",
}
# The file has an MTP head as one more layer, with these tensors besides.
_IN_HEAD = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}
# For a tensor that may be joined with others: their name, and its place among them. A negative
# place counts parts of its own size from the end.
_JOINED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
}
_LAYER = re.compile(r"(?:model|mtp)\.layers\.(\d+)\.(.*)")
_BLOCK = re.compile(r"blk\.(\d+)\.(\w+)(.*)")


class Stored(NamedTuple):
    """The tensor that holds a weight, and the way back from it."""

    name: str
    row_orders: tuple[_Function, ...] = ()  # Each selects from the numbers of the tensor's rows.
    column_order: np.ndarray | None = None  # This reorders equal runs of columns.
    restore: _Function | None = None  # This maps each stored value to the weight's.


class Locator:
    """Finds the weights of one model among the names of a file's tensors."""

    def __init__(
        self, architecture: str, metadata: Metadata, names: Collection[str], config: Config
    ) -> None:
        self._architecture, self._names, self._config = architecture, names, text_config(config)
        self._num_layers = self._config["num_hidden_layers"]
        self._has_tiled_heads = metadata.get(f"{architecture}.ssm.v_head_reordered", True)
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        self._name_map = gguf.get_tensor_name_map(kinds[architecture], self._num_layers + 1)

    def head_shapes(self, shapes: Shapes) -> Shapes:
        """Return the weights of the file's MTP head, whose layer is like the model's full ones."""
        if not self._config.get("mtp_num_hidden_layers"):
            return {}
        size, full = self._config["hidden_size"], self._config["full_attention_interval"] - 1
        head: Shapes = dict.fromkeys(_IN_HEAD, (size,)) | {"fc.weight": (size, 2 * size)}
        for path, shape in shapes.items():
            if rest := path.partition(f".layers.{full}.")[2]:
                head[f"layers.0.{rest}"] = shape
        return {HEAD_PREFIX + path: shape for path, shape in head.items()}

    def is_spare(self, name: str) -> bool:
        """Return whether a tensor that no weight needs is one that files are known to carry."""
        if not (block := _BLOCK.fullmatch(name)):
            return name.startswith(HEAD_PREFIX)
        index, num_shared = int(block[1]), self._config.get("num_kv_shared_layers", 0)
        is_of_keys = block[2] in ("attn_k", "attn_v", "attn_k_norm")
        return index >= self._num_layers - (num_shared if is_of_keys else 0)

    def find(self, path: str, shape: tuple[int, ...]) -> Stored:
        """Return where a weight should be. The file may lack that tensor."""
        name = self._name(path.removeprefix("language_model."))
        is_shifted = self._architecture == "gemma3" and name.endswith("norm.weight")
        stored = Stored(name, restore=(lambda values: values - 1) if is_shifted else None)
        if not (block := _BLOCK.fullmatch(name)):
            return stored
        index, kind, suffix = block.groups()
        if name not in self._names and kind in _JOINED:
            joined, place = _JOINED[kind]
            if (joined := f"blk.{index}.{joined}{suffix}") in self._names:
                stored = Stored(joined, (partial(_part, place, shape[-2:][0]),))
        if self._architecture in ("llama", "mistral3") and kind in ("attn_q", "attn_k"):
            halves = partial(_rotary_halves, self._config["head_dim"])
            return stored._replace(row_orders=(*stored.row_orders, halves))
        return self._in_delta_layer(stored, kind) if ".linear_attn." in path else stored

    def _name(self, path: str) -> str:
        if (rest := path.removeprefix(HEAD_PREFIX)) in _IN_HEAD:
            return f"blk.{self._num_layers}.{_IN_HEAD[rest]}"
        if layer := _LAYER.fullmatch(path):
            index = int(layer[1]) + self._num_layers * path.startswith(HEAD_PREFIX)
            path = f"model.layers.{index}.{layer[2]}"
            for pattern, name in _IN_LAYER.items():
                if found := re.fullmatch(pattern, layer[2]):
                    return f"blk.{index}.{found.expand(name)}"
        return self._name_map.get_name(path, (".weight", ".bias")) or path

    def _in_delta_layer(self, stored: Stored, kind: str) -> Stored:
        """The file takes one value head of each key head in turn. The model keeps them together."""
        if kind == "ssm_a":
            stored = stored._replace(restore=lambda values: np.log(-values))
        if kind == "ssm_norm" or not self._has_tiled_heads:
            return stored
        num_heads = self._config["linear_num_value_heads"]
        order = np.arange(num_heads).reshape(-1, self._config["linear_num_key_heads"]).T.ravel()
        if kind == "ssm_out":
            return stored._replace(column_order=order)
        is_by_head = kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
        size = 1 if is_by_head else self._config["linear_value_head_dim"]
        return stored._replace(row_orders=(*stored.row_orders, partial(_last_heads, order, size)))


def _part(place: int, size: int, rows: np.ndarray) -> np.ndarray:
    return rows[..., place * size :][..., :size]


def _rotary_halves(head_dim: int, rows: np.ndarray) -> np.ndarray:
    """The file puts two features that rotate together side by side, not half a head apart."""
    return rows.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


def _last_heads(order: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
    """Reorder the heads of `size` rows at the end. Any queries and keys come before them."""
    start = len(rows) - len(order) * size
    return np.concatenate([rows[:start], rows[start:].reshape(len(order), size)[order].ravel()])
