"""Encoders in ragged batches, against transformers and sentence-transformers one text at a time."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from mlx.utils import tree_flatten
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import normalize
from vllm import PoolingParams
from vllm.config import PoolerConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import LateChunkingParams, LateInteractionParams

from metal_plugin.features.pooling.encoders import buckets
from tests.pooling.support import (
    TEXTS,
    alone,
    assert_close,
    change,
    pooled,
    pooling_engine,
    save,
    scores,
    text,
)


def test_buckets_cover_every_sequence_within_their_padding():
    lengths = [1, 1, 2, 5, 9, 9, 9, 10, 40, 100]
    runs = [lengths[bucket] for bucket in buckets(lengths, max_padding=4)]
    assert runs == [[1, 1, 2], [5, 9, 9, 9], [10], [40], [100]]


def test_a_sentence_transformers_checkpoint(tmp_path):
    save(tmp_path / "base", "BertModel")
    stages = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=80),
        modules.Pooling(64, "mean"),
        modules.Dense(64, 48),
        modules.Dense(48, 24, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    reference = SentenceTransformer(modules=stages, device="cpu")
    reference.save(str(tmp_path / "model"), create_model_card=False)
    expected = reference.encode([*TEXTS, long := text(0, 100)], convert_to_tensor=True)
    with pooling_engine(tmp_path / "model", hf_overrides={"is_matryoshka": True}) as running:
        with pytest.raises(VLLMValidationError, match="maximum context length is 80"):
            pooled(running, "embed", [long])
        with pytest.raises(VLLMValidationError, match="`colour`"):
            pooled(running, "embed", params=PoolingParams(extra_kwargs={"colour": 1}))
        cut = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}
        assert_close(pooled(running, "embed", [*TEXTS, long], **cut), expected)
        params = [PoolingParams(dimensions=8), PoolingParams(use_activation=False)]
        short, raw = pooled(running, "embed", TEXTS[:2], params)
        assert_close([short], [normalize(expected[0, :8], dim=0)])
        assert_close([raw / raw.norm()], [expected[1]])
        assert abs(raw.norm() - 1) > 0.1
        assert_close(scores(running, TEXTS[0]), expected[:-1] @ expected[:1].T)
        assert running.worker.probe_forward() is None


@pytest.mark.parametrize(
    ("family", "changes"),
    [("Bert", {}), ("XLMRoberta", {}), ("ModernBert", {"classifier_pooling": "mean"})],
)
def test_cross_encoders(tmp_path, family, changes):
    model = save(tmp_path, f"{family}ForSequenceClassification", num_labels=1, **changes)
    with pooling_engine(tmp_path) as running:
        expected = [alone(model, TEXTS[2], other).sigmoid() for other in TEXTS]
        assert_close(scores(running, TEXTS[2]), expected)
        assert running.llm.model_config.max_model_len == (128 if family == "XLMRoberta" else 130)


def test_token_classes(tmp_path):
    model = save(tmp_path, "ModernBertForTokenClassification", num_labels=3)
    with pooling_engine(tmp_path) as running:
        expected = [alone(model, own).softmax(-1) for own in TEXTS]
        assert_close(pooled(running, "token_classify"), expected)


def test_token_embeddings_late_chunks_and_late_interaction(tmp_path):
    model = save(tmp_path, "XLMRobertaModel")
    hidden = [alone(model, own) for own in TEXTS]
    expected = [normalize(rows) for rows in hidden]
    options = {"pooler_config": PoolerConfig(task="token_embed"), "async_scheduling": True}
    with pooling_engine(tmp_path, max_num_seqs=3, **options) as running:
        assert_close(pooled(running, "token_embed"), expected)
        params = PoolingParams(late_chunking_params=LateChunkingParams(4))
        means = [torch.stack([chunk.mean(0) for chunk in rows.split(4)]) for rows in hidden]
        assert_close(pooled(running, "token_embed", params=params), map(normalize, means))

        query = LateInteractionParams("cache_query", "key", len(TEXTS))
        pooled(running, "token_embed", TEXTS[2:3], PoolingParams(late_interaction_params=query))
        params = PoolingParams(late_interaction_params=LateInteractionParams("score_doc", "key"))
        best = [(expected[2] @ rows.T).amax(1).sum() for rows in expected]
        assert_close(pooled(running, "token_embed", params=params), best)


def test_padding_beyond_a_window_stays_finite_in_float16(tmp_path):
    model = save(tmp_path, "ModernBertModel")
    with pooling_engine(tmp_path, dtype="float16") as running:
        texts = [text(0, 1), text(1, 14)]
        expected = [normalize(alone(model, own))[0] for own in texts]
        assert_close(pooled(running, "embed", texts), expected, 5e-3)


def test_a_quantized_encoder_that_sleeps_and_keeps_to_its_plan(tmp_path):
    model = save(tmp_path, "BertModel")
    with pooling_engine(tmp_path) as running:
        module = running.worker.get_model()
    nn.quantize(module, 32, 4)
    weights = dict(tree_flatten(module.parameters()))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights, {"format": "mlx"})
    change(tmp_path / "config.json", quantization={"group_size": 32, "bits": 4})
    for path, layer in module.named_modules():
        if "scales" in layer:
            rounded = mx.dequantize(layer.weight, layer.scales, layer.biases, 32, 4)
            model.get_submodule(path).weight.copy_(torch.tensor(rounded.tolist()))
    with pooling_engine(tmp_path, enable_sleep_mode=True, max_num_batched_tokens=256) as running:
        running.llm.sleep()
        running.llm.wake_up()
        assert_close(pooled(running, "embed"), [normalize(alone(model, x))[0] for x in TEXTS])
        plan, before = running.worker.plan, mx.get_active_memory()
        mx.reset_peak_memory()
        pooled(running, "embed", [text(0, 126)] * 4)
        assert plan.activations / 10 < mx.get_peak_memory() - before < plan.activations
        assert plan.pool == 0
