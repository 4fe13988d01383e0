"""Models in GGUF through the real engine."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from metal_plugin.arrays import named_parameters
from metal_plugin.features.disk_cache.identity import checkpoint_digests
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.gguf.checkpoint import GgufCheckpoint
from metal_plugin.models.seam import Tier
from tests.gguf.families import FAMILIES, folder_of, their_logits
from tests.gguf.writer import tiny
from tests.support.disk_cache import caching
from tests.support.engine import engine, prompt
from tests.support.server import serving


def check(running, model):
    """Generate, and hold each step's logits to those of transformers' model."""
    prompts = [prompt(0, 30), prompt(1, 9)]
    for tokens, output in zip(prompts, running.generate(prompts), strict=True):
        new = list(output.outputs[0].token_ids)
        expected = their_logits(model, tokens + new[:-1])[len(tokens) - 1 :]
        assert new == expected.argmax(-1).tolist()
        if not running.llm.llm_engine.vllm_config.speculative_config:
            recorded = running.logits[output.request_id]
            rows = [recorded[len(tokens) + index] for index in range(len(new))]
            actual = np.array([logits[row] for logits, row in rows])
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[pytest.mark.slow] * (x != "qwen3_5_moe")) for x in FAMILIES]
)
def test_a_family_runs_on_the_shaders_and_again_after_a_sleep(tmp_path, family):
    contents, model = tiny(family, Type.MXFP4 if family == "gpt_oss" else Type.Q4_1)
    with engine(contents.write(tmp_path / "a.gguf"), "emulated", enable_sleep_mode=True) as running:
        assert running.model.tier is Tier.PAGED
        check(running, model)
        running.llm.sleep()
        running.llm.wake_up()
        running.record()
        check(running, model)
        running.llm.sleep()
        contents.write(tmp_path / "a.gguf")
        with pytest.raises(ValueError, match=r"a\.gguf in .* has changed"):
            running.worker._checkpoint.check_still_same()


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_the_mtp_head_in_a_file_drafts_by_default(tmp_path, family):
    contents, model = tiny(family, Type.Q8_0)
    tensors, rng = contents.tensors, np.random.default_rng(0)
    for name in [name for name in tensors if name.startswith("blk.3.")]:
        tensors[name.replace("blk.3.", "blk.4.")] = tensors[name][::-1].copy()
    head = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    head = {f"nextn.{k}": v for k, v in (head | {"shared_head_norm": "norm"}).items()}
    for name in head:
        shape = (64, 128) if "proj" in name else 64
        tensors[f"blk.4.{name}.weight"] = rng.normal(size=shape).astype(np.float32)
    name = contents.metadata["general.architecture"]
    contents.metadata |= {f"{name}.block_count": 5, f"{name}.nextn_predict_layers": 1}
    file = contents.write(tmp_path / "a.gguf")
    with engine(file, additional_config={"auto_draft": True}) as running:
        assert running.llm.llm_engine.vllm_config.speculative_config.method == "mtp"
        check(running, model)
        weights = named_parameters(running.drafter.modules[0])
    head |= {"attn_q": "layers.0.self_attn.q_proj", "attn_norm": "layers.0.input_layernorm"}
    for name, path in head.items():
        weight, *scaling = (weights.get(f"{path}.{p}") for p in ("weight", "scales", "biases"))
        weight = weight if scaling[0] is None else mx.dequantize(weight, *scaling, 32, 8)
        np.testing.assert_allclose(weight, tensors[f"blk.4.{name}.weight"], atol=0.06)


@pytest.mark.slow
def test_a_draft_model_in_gguf(tmp_path):
    contents, model = tiny("qwen3", Type.Q8_0)
    file = contents.write(tmp_path / "a.gguf")
    drafts = {"method": "draft_model", "model": str(file), "num_speculative_tokens": 2}
    with engine(file, speculative_config=drafts) as running:
        check(running, model)
        drafter, target = (
            named_parameters(m) for m in (*running.drafter.modules, running.model.module)
        )
        assert all(mx.array_equal(drafter[path], weight) for path, weight in target.items())


@pytest.mark.slow
def test_pooling_reads_each_weight_once(tmp_path):
    contents, model = tiny("qwen3", Type.Q8_0)
    tokens, file = prompt(0, 12), contents.write(tmp_path / "a.gguf")
    with (
        mock.patch.object(GgufCheckpoint, "weights", side_effect=AssertionError),
        engine(file, record=False, runner="pooling", skip_tokenizer_init=False) as running,
    ):
        (output,) = running.llm.embed([{"prompt_token_ids": tokens}], use_tqdm=False)
    last = model.model(torch.tensor([tokens])).last_hidden_state[0, -1]
    np.testing.assert_allclose(output.outputs.embedding, last / last.norm(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--tensor-parallel-size=2", "--pipeline-parallel-size=2"])
def test_two_workers(tmp_path, flag):
    contents, model = tiny("qwen3", Type.Q8_0)
    tokens, file = prompt(0, 12), contents.write(tmp_path / "a.gguf", max_tensors=20)
    flags = (flag, "--dtype=float32", "--kv-cache-memory-bytes=20M")
    with serving(file, "portable", *flags) as server:
        reply = server.client.completions.create(
            model="model", prompt=tokens, temperature=0, max_tokens=1, logprobs=0
        )
    expected = torch.tensor(their_logits(model, tokens)[-1]).log_softmax(-1).max()
    assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(float(expected), abs=1e-4)]


def test_the_disk_cache_follows_every_byte_of_every_part(tmp_path):
    def digests(folder):
        first = contents.write(tmp_path / folder / "a.gguf", max_tensors=20)
        return checkpoint_digests(open_checkpoint(folder_of(first)))

    contents, _ = tiny("qwen3")
    before = digests("here")
    assert digests("there") == before
    contents.tensors["output.weight"][100, 7] += 1
    assert digests("here") != before


@pytest.mark.slow
def test_a_conversation_comes_back_from_the_disk(tmp_path):
    contents, model = tiny("qwen3", Type.Q8_0)
    file, tokens = contents.write(tmp_path / "a.gguf"), prompt(0, 300)
    with caching(file, tmp_path / "cache") as running:
        running.generate([tokens])
    with caching(file, tmp_path / "cache") as running:
        (output,) = running.generate([tokens], max_tokens=1)
    assert output.num_cached_tokens == 288
    assert output.outputs[0].token_ids[0] == their_logits(model, tokens)[-1].argmax()
