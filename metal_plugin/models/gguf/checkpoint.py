"""The reader of a model whose weights are in GGUF files."""

import copy
import hashlib
import re
from functools import cached_property, partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.hooks import Weights
from metal_plugin.models.checkpoint import FILL_WEIGHT, Checkpoint, GetModelClasses
from metal_plugin.models.configs import Config
from metal_plugin.models.families.gguf_tensors import HEAD_PREFIX
from metal_plugin.models.gguf.contents import num_bytes, read_contents
from metal_plugin.models.gguf.layout import Weight, find_weights
from metal_plugin.models.gguf.names import complete_parts
from metal_plugin.models.gguf.reading import UnreadWeight
from metal_plugin.models.weight_files import sample_range


class GgufCheckpoint(Checkpoint):
    """A generated folder with the config and the tokenizer, and the files that it stands for."""

    def __init__(self, folder: Path, first_file: Path) -> None:
        super().__init__(folder)
        self._first_file = first_file

    @cached_property
    def _weights(self) -> dict[str, Weight]:
        return find_weights(read_contents(self.files()), self.read_config())

    def files(self) -> list[Path]:
        return complete_parts(self._first_file)

    def check(self) -> None:
        """Check only that the files are there. Making the folder has checked their headers."""
        self._unchanged_files("model", self.files)

    def weights(self, part: re.Pattern[str] | None = None) -> Weights:
        """Return only the tensors that match `part`, since they are read at once."""
        self.check()
        arrays: Weights = {}
        for path, weight in self._weights.items():
            if part is None or part.search(path):
                unread = UnreadWeight(path, weight, mx.bfloat16)
                arrays |= unread.arrays
                unread.fill()
        return arrays

    def load_module(
        self,
        config: Config,
        dtype: mx.Dtype,
        get_model_classes: GetModelClasses,
        trust_remote_code: bool,
    ) -> nn.Module:
        build, args_class = get_model_classes(config=config)
        module = build(args_class.from_dict(copy.deepcopy(config)))  # type: ignore[attr-defined]
        weights: Weights = {}
        unread: dict[str, UnreadWeight] = {}
        for path, weight in self._weights.items():
            if not path.startswith(HEAD_PREFIX):
                each = UnreadWeight(path, weight, dtype)
                weights |= each.arrays
                unread |= dict.fromkeys(each.arrays, each)
        weights = module.sanitize(weights)
        settings = config.get("quantization") or {}
        nn.quantize(module, class_predicate=lambda path, _: settings.get(path, False))
        module.eval()
        module.load_weights(list(weights.items()))
        setattr(module, FILL_WEIGHT, partial(_fill, unread))
        return module

    def fingerprint(self) -> str:
        """Digest every tensor's name, type and shape, and its start, middle and end."""
        digest = hashlib.sha256()
        for path, weight in self._weights.items():
            tensor = weight.tensor
            digest.update(f"{path} {tensor.type_id} {tensor.shape}".encode())
            with tensor.file.open("rb") as stream:
                digest.update(sample_range(stream, tensor.offset, num_bytes(tensor)))
        return digest.hexdigest()[:12]


def _fill(unread: dict[str, UnreadWeight], path: str) -> None:
    unread[path].fill()
