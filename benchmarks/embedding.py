"""Embedding 256 texts of mixed length, against the same MLX model on padded batches of 32.

Run from the repository's root: python -m benchmarks.embedding
Both sides start from text and end with vectors on the host. The rounds alternate.
"""

import sys
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import psutil
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.decode import DEVICE_BACKEND
from metal_plugin.models.vlm import import_vlm
from tests.support.server import serving

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS, BATCH, ROUNDS = 256, 32, 3
WORDS = ["the", "river", "city", "market", "small", "runs", "under", "quiet", "of", "and"]


def mixed_texts():
    """Lengths are log-uniform from 4 to 200 words, as from queries to passages."""
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log(4), np.log(200), TEXTS)).astype(int)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths]


def clocks():
    """Wall time, and the CPU time of this process and the server, which other work moves less."""
    processes = [own := psutil.Process(), *own.children(recursive=True)]
    return np.array([time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in processes)])


def main():
    texts = mixed_texts()
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    model = import_vlm("embedding_loader").load_embedding_model(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def padded(order):
        vectors = []
        for batch in order.reshape(-1, BATCH):
            inputs = tokenizer([texts[i] for i in batch], padding=True, return_tensors="np")
            vectors.append(model(**{k: mx.array(v) for k, v in inputs.items()}).text_embeds)
            mx.async_eval(vectors[-1])
        return np.concatenate(vectors)[np.argsort(order)]

    with serving(MODEL, DEVICE_BACKEND, "--dtype", "float32") as server:
        sides = {
            "vllm serve": lambda: [
                item.embedding
                for item in server.client.embeddings.create(model="model", input=texts).data
            ],
            "padded": lambda: padded(np.arange(TEXTS)),
            "padded, sorted by length": lambda: padded(np.argsort([len(x) for x in texts])),
        }
        seconds, expected = {name: [] for name in sides}, sides["vllm serve"]()
        for _ in range(ROUNDS):
            for name, run in sides.items():
                start = clocks()
                vectors = run()
                seconds[name].append(clocks() - start)
                np.testing.assert_allclose(vectors, expected, atol=1e-3)
    print(f"{TEXTS} texts, {sum(map(len, tokenizer(texts).input_ids))} tokens")
    medians = {name: np.median(times, axis=0) for name, times in seconds.items()}
    for name, (wall, cpu) in medians.items():
        rounds = ", ".join(f"{elapsed:.2f}" for elapsed, _ in seconds[name])
        print(f"{name}: {wall:.2f} s ({rounds}), {cpu:.2f} s of CPU time")
    return 0 if medians["vllm serve"][0] <= medians["padded"][0] else "The target was missed."


if __name__ == "__main__":
    sys.exit(main())
