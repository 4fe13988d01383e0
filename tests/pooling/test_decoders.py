"""Decoders on the packed step, against transformers."""

import mlx.core as mx
import pytest
import torch
from mlx_lm.convert import convert
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize
from vllm.config import PoolerConfig

from tests.pooling.support import (
    TEXTS,
    WORDS,
    alone,
    assert_close,
    change,
    pooled,
    pooling_engine,
    save,
    scores,
)
from tests.support.backends import BACKENDS

CHUNKED = {"max_num_batched_tokens": 24, "block_size": 16}
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_embeddings_in_chunks_and_from_the_prefix_cache(tmp_path, backend):
    model = save(tmp_path, "Qwen3Model")  # no prefix, and no head to untie
    change(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    with pooling_engine(tmp_path, backend, runner="pooling", **CHUNKED) as running:
        expected = [normalize(alone(model, own))[-1] for own in TEXTS]
        assert_close(pooled(running, "embed"), expected)
        (again,) = running.llm.embed(TEXTS[0], use_tqdm=False)
        assert again.num_cached_tokens == 64
        assert_close([torch.tensor(again.outputs.embedding)], expected[:1])


def test_mean_pooling_of_a_language_model(tmp_path):
    model = save(tmp_path, "LlamaForCausalLM")
    model.model.tokenizer = model.tokenizer
    settings = PoolerConfig(pooling_type="MEAN", use_activation=False)
    with pooling_engine(tmp_path, convert="embed", pooler_config=settings) as running:
        assert_close(pooled(running, "embed"), [alone(model.model, x).mean(0) for x in TEXTS])


def test_calibrated_classes(tmp_path):
    model = save(tmp_path, "Qwen3ForSequenceClassification", num_labels=3)
    settings = PoolerConfig(logit_mean=0.5, logit_sigma=2)
    with pooling_engine(tmp_path, pooler_config=settings, **CHUNKED) as running:
        expected = [((alone(model, own) - 0.5) / 2).softmax(-1) for own in TEXTS]
        assert_close(pooled(running, "classify"), expected)


def test_token_classes_under_preemption(tmp_path):
    model = save(tmp_path, "Qwen3ForTokenClassification", num_labels=3)
    texts, preempted = [TEXTS[0], TEXTS[3], TEXTS[0]], []
    tight = {"num_gpu_blocks_override": 7, "max_model_len": 80, "long_prefill_token_threshold": 8}
    with pooling_engine(tmp_path, scheduler_reserve_full_isl=False, **CHUNKED, **tight) as running:
        execute = running.runner.execute_model
        running.runner.execute_model = lambda step: (
            preempted.extend(step.preempted_req_ids or ()) or execute(step)
        )
        expected = [alone(model, own).softmax(-1) for own in texts]
        assert_close(pooled(running, "token_classify", texts), expected)
        assert preempted


def test_the_qwen3_reranker_recipe(tmp_path):
    model = save(tmp_path, "Qwen3ForCausalLM", tie_word_embeddings=True)
    with pooling_engine(tmp_path, hf_overrides=RERANKER) as running:
        logits = [alone(model, "w1 " + own)[-1] for own in TEXTS]
        assert_close(scores(running, "w1 "), [row[4:6].softmax(0)[1:] for row in logits])


def test_a_quantized_reranker(tmp_path):
    model, folder = save(tmp_path / "floats", "Qwen3ForCausalLM"), tmp_path / "quantized"
    convert(str(tmp_path / "floats"), str(folder), quantize=True, q_group_size=32, q_bits=4)
    tokens = mx.array([model.tokenizer("w1 " + TEXTS[2]).input_ids])
    logits = torch.tensor(load_model(folder)[0](tokens)[0, -1].tolist())
    with pooling_engine(folder, hf_overrides=RERANKER) as running:
        assert_close(scores(running, "w1 ", TEXTS[2:3]), [logits[4:6].softmax(0)[1:]])


def test_a_reward_for_each_step(tmp_path):
    model, nn = save(tmp_path, "Qwen2Model"), torch.nn
    head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).requires_grad_(False)
    weights = {f"model.{k}": v for k, v in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | head.state_dict(prefix="score."), tmp_path / "model.safetensors")
    change(tmp_path / "config.json", architectures=["Qwen2ForProcessRewardModel"])
    settings = PoolerConfig(step_tag_id=WORDS.index("yes"))
    with pooling_engine(tmp_path, pooler_config=settings) as running:
        texts = ["w1 w2 yes w3 yes w4", "w5"]
        rewards = [head(alone(model, own)).softmax(-1) for own in texts]
        actual = pooled(running, "token_classify", model.tokenizer(texts).input_ids)
        assert_close(actual, [rewards[0][[3, 5]], rewards[1][:0]])
