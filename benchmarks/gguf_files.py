"""What reading GGUF costs: the error of each type, and the memory of a load.

python -m benchmarks.gguf_files types LIBGGML    # the path of llama.cpp's libggml-base
python -m benchmarks.gguf_files memory FOLDER    # writes a file of 16 GiB there, and deletes it
"""

import argparse
import ctypes
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from math import prod
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import gguf
import mlx.core as mx
import numpy as np
import psutil
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM, AutoTokenizer

from metal_plugin.arrays import named_parameters, weight_bytes
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.families.gguf_tensors import Locator
from metal_plugin.models.gguf.blocks import FORMATS, convert
from metal_plugin.models.loading import build_module, read_weights
from metal_plugin.models.sketch import sketch_module
from tests.gguf.families import divergence, folder_of, their_logits
from tests.gguf.writer import settings_of, vocabulary
from tests.support.real_shapes import MODELS
from tests.support.server import SMOL

GIB = 2**30


def _quantize(library: ctypes.CDLL, kind: Type, weight: np.ndarray) -> np.ndarray:
    """Quantize with llama.cpp's own code, and an importance of 1 for every column."""
    blocks = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
    importance = np.ones(weight.shape[1], np.float32)
    source, target, last = (ctypes.c_void_p(a.ctypes.data) for a in (weight, blocks, importance))
    sizes = map(ctypes.c_int64, (0, *weight.shape))
    library.ggml_quantize_chunk(int(kind), source, target, *sizes, last)
    return blocks


def _in_memory(kind: Type, blocks: np.ndarray) -> np.ndarray:
    """Return the weights as they are held, with scales and biases in bfloat16."""
    packed, *scaling = map(mx.array, convert(kind, blocks))
    if (layout := FORMATS[kind]).mode == "affine":
        scaling = [part.astype(mx.bfloat16).astype(mx.float32) for part in scaling]
    words = packed.view(mx.uint32)
    return np.array(mx.dequantize(words, *scaling, **layout.settings, dtype=mx.float32))


def types(library_path: Path) -> None:
    """Round SmolLM2's down projections, the only ones that are wide enough for every type."""
    library = ctypes.CDLL(str(library_path))
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(text)[:1024]
    weights = [layer.mlp.down_proj.weight for layer in model.model.layers]
    originals = np.stack(weights)

    def logits(values: np.ndarray) -> np.ndarray:
        for weight, new in zip(weights, values, strict=True):
            weight.copy_(torch.from_numpy(new))
        return their_logits(model, token_ids)

    exact, rms = logits(originals), np.linalg.norm(originals)
    print("| Type | Bits in the file | in memory | Weight error | added | Divergence | added |")
    for kind, layout in FORMATS.items():
        blocks = [_quantize(library, kind, weight) for weight in originals]
        stored = np.stack([gguf.dequantize(each, kind) for each in blocks])
        held = np.stack([_in_memory(kind, each) for each in blocks])
        size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
        bits = layout.bits + (32 if layout.mode == "affine" else 8) / layout.group_size
        own, added = (np.linalg.norm(a - stored) / rms for a in (originals, held))
        of_file = logits(stored)
        cells = [
            kind.name,
            f"{8 * num_bytes / size:.3g}",
            f"{bits:g}",
            f"{own:.1%}",
            f"{added:.1%}",
        ]
        cells += [
            f"{divergence(*pair):.2g}" for pair in ((of_file, exact), (logits(held), of_file))
        ]
        print("|", " | ".join(cells), "|", flush=True)


def _q4_k_m(name: str, shape: tuple[int, ...], num_layers: int) -> Type:
    """Return the type that llama.cpp's Q4_K_M gives a tensor."""
    if len(shape) == 1 or "conv1d" in name:
        return Type.F32
    if name.split(".")[-2] in ("ffn_down", "attn_v", "attn_qkv"):
        index, edge = int(name.split(".")[1]), num_layers // 8
        if not edge <= index < num_layers - edge or (index - edge) % 3 == 2:
            return Type.Q6_K
    return Type.Q6_K if name == "output.weight" else Type.Q4_K


def _write_27b(file: Path) -> None:
    """Write a sparse file. Its zeros take as long to convert as any other bytes."""
    config = MODELS["Qwen3.5-27B"][0]
    config = {key: value for key, value in config.items() if key != "quantization"}
    text, locator = config["text_config"], Locator("qwen35", {}, (), config)
    writer = gguf.GGUFWriter(file, "qwen35")
    metadata = {f"qwen35.{key}": value for key, value in settings_of("qwen35", text)[0].items()}
    for key, value in (metadata | vocabulary(text["vocab_size"])).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    total = 0
    for path, weight in named_parameters(sketch_module(config, mx.bfloat16)).items():
        name, shape = locator.find(path, weight.shape).name, weight.shape[:2]
        kind = _q4_k_m(name, shape, text["num_hidden_layers"])
        size = prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.float32, size, kind)
        total += writer.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with file.open("ab") as stream:
        stream.truncate(writer.ggml_pad(stream.tell(), 32) + total)


def _own_memory() -> int:
    """Return the resident memory, less the pages of libraries, which the system can drop."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def _watch(samples: list[int]) -> None:
    while True:
        samples.append(_own_memory())
        time.sleep(0.01)


def _load(file: Path) -> None:
    warnings.simplefilter("ignore")  # The decays in a file of zeros have no logarithm.
    checkpoint, samples = open_checkpoint(folder_of(file)), [_own_memory()]
    Thread(target=_watch, args=(samples,), daemon=True).start()
    started, cpu = time.perf_counter(), time.process_time()
    module = build_module(checkpoint, mx.bfloat16)
    read_weights(module, progress=True)
    size, held = file.stat().st_size, weight_bytes(module)
    print(f"File {size / GIB:.2f} GiB, in memory {held / GIB:.2f} GiB, {held / size:.3f} times")
    print(f"Peak above that: MLX {mx.get_peak_memory() - held >> 20} MiB, ", end="")
    print(f"the process {max(*samples, _own_memory()) - samples[0] - held >> 20} MiB")
    print(f"{time.perf_counter() - started:.0f} s, {time.process_time() - cpu:.0f} s of CPU")


def memory(parent: Path) -> None:
    with TemporaryDirectory(dir=parent) as folder:
        _write_27b(file := Path(folder, "27b-Q4_K_M.gguf"))
        folder_of(file)  # The front end does this, in its own process.
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            fresh.submit(_load, file).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("types", "memory"))
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    {"types": types, "memory": memory}[options.what](options.path)
