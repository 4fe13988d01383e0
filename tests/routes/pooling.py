"""Pooling through a real `vllm serve`, against sentence-transformers and transformers.

Run from the repository's root: python -m tests.routes.pooling [part ...]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.nn.functional import normalize

from metal_plugin.backend import Backend
from tests.pooling import support
from tests.support.backends import SHADERS
from tests.support.server import serving

BACKEND = Backend.METAL if Backend.METAL in SHADERS else Backend.PORTABLE
SENTENCES = [
    "Rain.",
    "The ferry leaves at six, unless the fog has not lifted.",
    "Sourdough needs a lively starter, a long rest and a very hot oven.",
    "Où est la gare ? Je l'ai cherchée toute la matinée.",
    "A compiler turns source code into instructions that a processor can run.",
]
TEXTS = [" ".join((SENTENCES * 4)[i % 5 :][: 1 + 7 * i % 13]) for i in range(24)]
QUERY = "When does the boat depart?"
failures = []


def report(what, figure, met):
    print(f"{'ok' if met else 'FAILED':6} {what}: {figure}", flush=True)
    if not met:
        failures.append(what)


def compare(what, actual, expected, tolerance):
    error = np.abs(np.ravel(actual) - np.ravel(expected)).max()
    report(f"{what}, largest difference", f"{error:.1e}", error <= tolerance)


def server_for(model, *flags):
    return serving(model, BACKEND, "--dtype", "float32", *flags)


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=300, trust_env=False)


def data(server, route, field, **body):
    return [item[field] for item in post(server, route, **body).raise_for_status().json()["data"]]


def embed(server, texts, **options):
    reply = server.client.embeddings.create(model="model", input=texts, **options)
    return np.array([item.embedding for item in reply.data])


def embeddings(name):
    reference, long = SentenceTransformer(name, device="cpu"), " ".join(SENTENCES * 20)
    *expected, cut = reference.encode([*TEXTS, long])
    with server_for(name) as server, ThreadPoolExecutor() as threads:
        others = threads.submit(embed, server, TEXTS)
        try:
            embed(server, [long])
            report("an over-long input", "accepted", False)
        except openai.BadRequestError as error:
            message = error.body["message"]
            report(
                "an over-long input", f"400, {message}", str(reference.max_seq_length) in message
            )
        actual = others.result()
        norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        worst = ((actual * expected).sum(1) / norms).min()
        report(f"{name}, least cosine", f"{worst:.8f}", worst >= 0.9999)
        truncated = embed(server, [long], extra_body={"truncate_prompt_tokens": -1})
        compare("truncated", truncated, cut, 1e-4)
        compare("/pooling", data(server, "/pooling", "data", input=TEXTS), expected, 1e-4)
        scores = data(server, "/score", "score", queries=TEXTS[0], documents=TEXTS)
        compare("/score", scores, np.dot(expected, expected[0]), 1e-4)


def cross_encoder(name="cross-encoder/ms-marco-MiniLM-L6-v2"):
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in TEXTS])
    with server_for(name) as server:
        refused = post(server, "/score", queries=QUERY, documents=" ".join(SENTENCES * 20))
        message = f"{refused.status_code}, {refused.json()['error']['message']}"
        report("an over-long pair", message, refused.status_code == 400 and "512" in message)
        scores = data(server, "/score", "score", queries=QUERY, documents=TEXTS)
        compare(f"{name}, /score", scores, expected, 1e-3)
        ranked = post(server, "/rerank", query=QUERY, documents=TEXTS).json()["results"]
        scores = [item["relevance_score"] for item in ranked]
        compare("/rerank", scores, expected[[item["index"] for item in ranked]], 1e-3)


def tiny_decoder():
    texts, chunked = support.TEXTS, ("--max-num-batched-tokens", "24", "--max-num-seqs", "8")
    with tempfile.TemporaryDirectory() as scratch:
        model = support.save(Path(scratch), "Qwen3ForSequenceClassification", num_labels=1)
        model.model.tokenizer = model.tokenizer
        with server_for(scratch, *chunked) as server:
            expected = [support.alone(model, text).sigmoid() for text in texts]
            classes = data(server, "/classify", "probs", input=texts)
            compare("a tiny decoder, /classify", classes, expected, 1e-4)
            expected = [support.alone(model, texts[2], text).sigmoid() for text in texts]
            scores = data(server, "/score", "score", queries=texts[2], documents=texts)
            compare("a tiny decoder, /score", scores, expected, 1e-4)
        with server_for(scratch, "--convert", "embed", *chunked) as server:
            expected = [normalize(support.alone(model.model, text))[-1] for text in texts]
            compare("a tiny decoder, /v1/embeddings", embed(server, texts), expected, 1e-4)


PARTS = {
    "minilm": lambda: embeddings("sentence-transformers/all-MiniLM-L6-v2"),
    "e5": lambda: embeddings("intfloat/e5-small-v2"),
    "cross-encoder": cross_encoder,
    "decoder": tiny_decoder,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
    sys.exit(f"Failed: {'; '.join(failures)}" if failures else 0)
