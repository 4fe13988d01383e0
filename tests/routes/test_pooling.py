"""Pooling through a real `vllm serve`, against sentence-transformers and transformers."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.nn.functional import normalize

from tests.pooling import support
from tests.support.backends import DEFAULT_BACKEND
from tests.support.server import serving

pytestmark = pytest.mark.routes

SENTENCES = [
    "Rain.",
    "The ferry leaves at six, unless the fog has not lifted.",
    "Sourdough needs a lively starter, a long rest and a very hot oven.",
    "Où est la gare ? Je l'ai cherchée toute la matinée.",
    "A compiler turns source code into instructions that a processor can run.",
]
TEXTS = [" ".join((SENTENCES * 4)[i % 5 :][: 1 + 7 * i % 13]) for i in range(24)]
QUERY = "When does the boat depart?"
OVER_LONG = " ".join(SENTENCES * 20)
CHUNKED = ("--max-num-batched-tokens", "24", "--max-num-seqs", "8")


@pytest.fixture
def compare(record_property):
    """compare(route, actual, expected, tolerance) records and bounds the largest difference."""

    def compare(route, actual, expected, tolerance):
        error = np.abs(np.ravel(actual) - np.ravel(expected)).max()
        record_property(f"{route} within", f"{error:.1e}")
        assert error <= tolerance, route

    return compare


def server_for(model, *flags):
    return serving(model, DEFAULT_BACKEND, "--dtype", "float32", *flags)


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=300, trust_env=False)


def data(server, route, field, **body):
    return [item[field] for item in post(server, route, **body).raise_for_status().json()["data"]]


def embed(server, texts, **options):
    reply = server.client.embeddings.create(model="model", input=texts, **options)
    return np.array([item.embedding for item in reply.data])


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"], ids=["minilm", "e5"]
)
def test_embeddings(name, compare, record_property):
    reference = SentenceTransformer(name, device="cpu")
    *expected, cut = reference.encode([*TEXTS, OVER_LONG])
    with server_for(name) as server, ThreadPoolExecutor() as threads:
        others = threads.submit(embed, server, TEXTS)
        with pytest.raises(openai.BadRequestError) as refusal:
            embed(server, [OVER_LONG])
        record_property("an over-long input", refusal.value.body["message"])
        assert str(reference.max_seq_length) in refusal.value.body["message"]
        actual = others.result()
        norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        worst = ((actual * expected).sum(1) / norms).min()
        record_property("least cosine", f"{worst:.8f}")
        assert worst >= 0.9999
        truncated = embed(server, [OVER_LONG], extra_body={"truncate_prompt_tokens": -1})
        compare("a truncated input", truncated, cut, 1e-4)
        compare("/pooling", data(server, "/pooling", "data", input=TEXTS), expected, 1e-4)
        scores = data(server, "/score", "score", queries=TEXTS[0], documents=TEXTS)
        compare("/score", scores, np.dot(expected, expected[0]), 1e-4)


def test_a_cross_encoder(compare, record_property):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in TEXTS])
    with server_for(name) as server:
        refused = post(server, "/score", queries=QUERY, documents=OVER_LONG)
        assert refused.status_code == 400
        record_property("an over-long pair", refused.json()["error"]["message"])
        assert "512" in refused.json()["error"]["message"]
        scores = data(server, "/score", "score", queries=QUERY, documents=TEXTS)
        compare("/score", scores, expected, 1e-3)
        ranked = post(server, "/rerank", query=QUERY, documents=TEXTS).json()["results"]
    order, scores = ([item[key] for item in ranked] for key in ("index", "relevance_score"))
    compare("/rerank", scores, expected[order], 1e-3)
    assert sorted(order) == list(range(len(TEXTS))) and scores == sorted(scores, reverse=True)


@pytest.fixture
def decoder(tmp_path):
    """transformers' model of a tiny classifier, which is saved in `tmp_path`."""
    model = support.save(tmp_path, "Qwen3ForSequenceClassification", num_labels=1)
    model.model.tokenizer = model.tokenizer
    return model


def test_a_tiny_decoder_classifies_and_scores(decoder, tmp_path, compare):
    texts = support.TEXTS
    with server_for(tmp_path, *CHUNKED) as server:
        expected = [support.alone(decoder, text).sigmoid() for text in texts]
        compare("/classify", data(server, "/classify", "probs", input=texts), expected, 1e-4)
        expected = [support.alone(decoder, texts[2], text).sigmoid() for text in texts]
        scores = data(server, "/score", "score", queries=texts[2], documents=texts)
        compare("/score", scores, expected, 1e-4)


def test_a_tiny_decoder_embeds(decoder, tmp_path, compare):
    expected = [normalize(support.alone(decoder.model, text))[-1] for text in support.TEXTS]
    with server_for(tmp_path, "--convert", "embed", *CHUNKED) as server:
        compare("/v1/embeddings", embed(server, support.TEXTS), expected, 1e-4)
