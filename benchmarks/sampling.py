"""What sampling costs beside greedy decoding, on SmolLM2 and on its shape with 150,000 tokens.

Run from the repository's root: python -m benchmarks.sampling
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.decode import DEVICE_BACKEND, compare, ours
from tests.support import tiny
from tests.support.engine import engine, prompt
from tests.support.server import SMOL

SHAPE = {
    "vocab_size": 150_000,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 0}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.save(Path(scratch), "llama", **SHAPE)
        with engine(folder, DEVICE_BACKEND, record=False) as running:
            met = []
            for streams, least in ((1, 0.9), (16, 1 / 1.05)):
                run = partial(ours, running, prompt(0, 8), 16, streams)
                title = f"{streams} streams, all greedy over one sampled"
                met.append(compare(title, run, partial(run, **SAMPLED), least, same=False))
    with engine(SMOL, DEVICE_BACKEND, record=False) as running:
        run = partial(ours, running, prompt(0, 32), 24)
        sampled = partial(run, temperature=0.7, top_p=0.9, seed=0)
        met.append(compare("SmolLM2-135M, greedy over sampled", run, sampled, 0.95, same=False))
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
