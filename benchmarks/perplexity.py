"""What a quantized KV cache does to SmolLM2-135M's perplexity, beside mlx-lm's own.

The text is the first 2,048 tokens of the licence. Every key is read back quantized.
Run from the repository's root: python -m benchmarks.perplexity
"""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from huggingface_hub import snapshot_download
from mlx_lm import load
from mlx_lm.models.cache import KVCache, QuantizedKVCache
from vllm import SamplingParams

from metal_plugin.options import KV_BITS
from tests.support.backends import BACKENDS
from tests.support.engine import engine
from tests.support.server import SMOL

TOKENS = 2048


def ours(folder, tokens, dtype):
    options = {"kv_cache_dtype": dtype, "max_model_len": TOKENS + 1, "max_num_seqs": 1}
    with engine(folder, BACKENDS[-1], record=False, **options) as running:
        (output,) = running.generate([tokens], SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
    return np.exp(-np.mean([own[token].logprob for own, token in scores]))


def theirs(model, tokens, bits):
    cache = [QuantizedKVCache(bits=bits) if bits else KVCache() for _ in model.layers]
    logits = model(mx.array([tokens[:-1]]), cache=cache)[0]
    chosen = mx.take_along_axis(logits, mx.array(tokens[1:])[:, None], -1)[:, 0]
    return mx.exp((mx.logsumexp(logits, -1) - chosen).mean()).item()


def main():
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    model, tokenizer = load(folder)
    model.set_dtype(mx.float32)
    tokens = tokenizer.encode(" ".join(Path("LICENSE").read_text().split()))[:TOKENS]
    plain, rises = theirs(model, tokens, 0), {}
    print(
        f"{len(tokens)} tokens. Unquantized: {ours(folder, tokens, 'auto'):.4f}, mlx-lm {plain:.4f}"
    )
    for dtype, bits in KV_BITS.items():
        rises[bits] = (
            ours(folder, tokens, dtype) / plain - 1,
            theirs(model, tokens, bits) / plain - 1,
        )
        print(f"{dtype}: {rises[bits][0]:+.2%}, mlx-lm {rises[bits][1]:+.2%}", flush=True)
    return 0 if rises[8][0] < 0.01 and rises[4][0] <= rises[4][1] else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
