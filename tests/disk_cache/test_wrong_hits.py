"""Nothing hits that other weights, settings, adapters or users made, or that is damaged."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from metal_plugin.features.disk_cache import identity, saving
from metal_plugin.features.disk_cache.writer import Writer
from metal_plugin.models.checkpoint import open_checkpoint
from tests.support import disk_cache, poison
from tests.support.backends import BACKENDS, SHADERS
from tests.support.disk_cache import HYBRID, caching, crash, drain, entries, release, totals
from tests.support.engine import DEFAULTS, prompt, reference_logits

slow = pytest.mark.slow
TOKENS = prompt(0, 100)


def cached(model, folder, backend="portable", **options):
    with caching(model, folder, backend, **options) as running:
        return running.generate([TOKENS])[0].num_cached_tokens


def test_a_digest_sees_one_bit_and_reads_a_file_only_once(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    before = identity.checkpoint_digests(open_checkpoint(folder))
    assert before == identity.checkpoint_digests(open_checkpoint(checkpoint("llama")))
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_read_into", None)
        assert identity.checkpoint_digests(open_checkpoint(folder)) == before
    disk_cache.flip_a_bit_in_place(folder / "model.safetensors")
    assert identity.checkpoint_digests(open_checkpoint(folder)) != before


@slow
def test_other_weights_or_settings_miss(checkpoint, tmp_path):
    model, folder = shutil.copytree(checkpoint("llama"), tmp_path / "model"), tmp_path / "cache"
    assert cached(model, folder) == 0
    assert cached(model, folder, max_model_len=512, max_num_seqs=2) == 96
    for options in (
        {"hf_overrides": {"rope_theta": 777.0}},
        {"dtype": "float16"},
        {"dtype": "bfloat16"},  # Its pages are as large as float16's.
        {"kv_cache_dtype": "int8_affine"},
        {"block_size": 32},
        *({"backend": backend} for backend in SHADERS),
    ):
        assert cached(model, folder, **options) == 0, options
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 777.0}))
    assert cached(model, folder) == 0
    (model / "config.json").write_text(json.dumps(config))
    assert cached(model, folder) == 96
    disk_cache.flip_a_bit_in_place(model / "model.safetensors")
    assert cached(model, folder) == 0


@slow
def test_an_adapter_is_known_by_its_content(checkpoint, tmp_path):
    from tests.lora.adapters import save_mlx

    model, path = checkpoint("llama"), tmp_path / "adapter"
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)

    def ask(running, merged):
        adapter = LoRARequest("adapter", 1, str(path), load_inplace=True)
        inputs = {"prompt_token_ids": TOKENS}
        (output,) = running.llm.generate(inputs, params, lora_request=adapter, use_tqdm=False)
        expected = mx.array(reference_logits(merged, [*TOKENS, 0], len(TOKENS))[0])
        expected = (expected.max() - mx.logsumexp(expected)).item()
        assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=1e-3)
        return output.num_cached_tokens

    first = save_mlx(model, path, seed=1)
    with caching(model, tmp_path / "cache", enable_lora=True) as running:
        assert running.check([TOKENS])[0].num_cached_tokens == 0
        assert ask(running, first) == 0
    with caching(model, tmp_path / "cache", enable_lora=True) as running:
        assert ask(running, first) == 96
        shutil.rmtree(path)
        second = save_mlx(model, path, seed=2)
        assert ask(running, second) == 0
        release(running)
        assert ask(running, second) == 96


@slow
def test_an_adapter_that_changes_under_a_waiting_request_leaves_nothing(checkpoint, tmp_path):
    from tests.lora.adapters import save_mlx

    model, path = checkpoint("llama"), tmp_path / "adapter"
    adapter, inputs = LoRARequest("adapter", 1, str(path)), {"prompt_token_ids": TOKENS}
    with caching(model, tmp_path / "cache", enable_lora=True) as running:
        engine, params = running.llm.llm_engine, SamplingParams(max_tokens=40, ignore_eos=True)

        def load(seed):
            shutil.rmtree(path, ignore_errors=True)
            save_mlx(model, path, seed=seed)
            engine.add_lora(LoRARequest("adapter", 1, str(path), load_inplace=True))

        load(1)
        engine.add_request("waiting", inputs, params, lora_request=adapter)
        load(2)
        while engine.has_unfinished_requests():
            engine.step()
        load(1)
        (output,) = running.llm.generate(inputs, params, lora_request=adapter, use_tqdm=False)
        assert output.num_cached_tokens == 0


@slow
def test_a_state_that_is_not_finite_fails_only_one_request(checkpoint, tmp_path, monkeypatch):
    tokens, write = prompt(0, 200), Writer._write

    def write_nans(writer, what, block):
        if what.group in writer._pool._state_groups:
            for run in (run for page in block for run in page):
                run[:] = 0xFF
        write(writer, what, block)

    with caching(checkpoint("qwen3_5", **HYBRID), tmp_path) as running:
        running.generate([tokens], max_tokens=1)
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "_write", write_nans)
            release(running)
        (output,) = running.generate([tokens])
        assert output.outputs[0].finish_reason == "error"
        running.check([tokens])


def test_salts_and_damaged_entries(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MIN_GAP", 80)
    monkeypatch.setattr(saving, "_MIN_GAIN", 1)
    tokens, rng = prompt(0, 300), np.random.default_rng(0)
    with caching(checkpoint("qwen3_5", **HYBRID), tmp_path, max_num_batched_tokens=80) as running:
        for salt, expected in (("one", 0), ("other", 0), ("one", 288)):
            inputs = {"prompt_token_ids": tokens, "cache_salt": salt}
            (output,) = running.llm.generate(inputs, SamplingParams(max_tokens=1), use_tqdm=False)
            assert output.num_cached_tokens == expected
            release(running)
        assert running.llm.reset_prefix_cache(reset_connector=True)
        hits = []
        for damage in (*disk_cache.DAMAGES, None, None):
            hits.append(running.check([tokens], max_tokens=1)[0].num_cached_tokens)
            release(running)
            if damage:
                damage(entries(tmp_path), rng)
        # A shorter prefix stands in for a damaged one, and what was damaged is written again.
        assert hits[0] == 0 and any(0 < hit < 288 for hit in hits) and hits[-1] == 288
        assert totals(running)["failed_reads"]
        remote = SamplingParams(extra_args={"kv_transfer_params": {"do_remote_prefill": True}})
        with pytest.raises(VLLMValidationError, match="kv_transfer_params"):
            running.generate([tokens], remote)


@pytest.mark.parametrize(
    ("name", "backend", "cache_dtype"),
    [
        ("llama", "portable", "auto"),
        pytest.param("llama", "portable", "int8_affine", marks=slow),
        *(pytest.param("llama", backend, "auto", marks=slow) for backend in SHADERS),
        *(pytest.param("gpt_oss", backend, "auto", marks=slow) for backend in BACKENDS),
    ],
)
def test_a_request_that_is_not_finite_leaves_nothing(tmp_path, name, backend, cache_dtype):
    model, folder = poison.save(tmp_path / "model", name, value=mx.nan), tmp_path / "cache"
    tokens = [*prompt(0, 110), poison.POISON, *prompt(1, 300)]
    options = {"max_num_batched_tokens": 64, "kv_cache_dtype": cache_dtype}
    with caching(model, folder, backend, **options) as running:
        (output,) = running.generate([tokens])
        assert output.outputs[0].finish_reason == "error"
        release(running)
        running.runner.kv_transfer._store.flush()
        assert not entries(folder)
        # With an abort or a kill, no logits ever show the fault.
        engine = running.llm.llm_engine
        engine.add_request("aborted", {"prompt_token_ids": tokens}, SamplingParams())
        for _ in range(5):
            engine.step()
        engine.abort_request(["aborted"])
        crash(running)
        assert 4 <= len(entries(folder)) <= 110 // 16
        (output,) = running.generate([tokens[:110]])
        assert output.outputs[0].finish_reason == "length"
        drain(running.core)


def transfer(**fields):
    return {"kv_transfer_config": KVTransferConfig(**fields)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": 0}, "0.001 or more"),
        ({"kv_offloading_size": float("nan")}, "0.001 or more"),
        ({"kv_offloading_backend": "lmcache"}, "with --kv-offloading-backend lmcache"),
        ({"enable_prefix_caching": False}, "with --no-enable-prefix-caching"),
        ({"prefix_caching_hash_algo": "xxhash"}, "with --prefix-caching-hash-algo xxhash"),
        ({"tensor_parallel_size": 2}, "with --tensor-parallel-size"),
        ({"pipeline_parallel_size": 2}, "with --pipeline-parallel-size"),
        ({"data_parallel_size": 2}, "with --data-parallel-size"),
        ({"distributed_executor_backend": "mp"}, "with --distributed-executor-backend"),
        ({"runner": "pooling", "convert": "embed"}, "with a pooling model"),
        (transfer(kv_connector="NixlConnector", kv_role="kv_both"), "with kv_connector, kv_role"),
        (transfer(kv_connector_extra_config={"path": "a"}), "with path"),
        (transfer(kv_connector_extra_config={"root_dir": 1}), "must name a folder"),
        (transfer(kv_connector_extra_config={"root_dir": __file__}), "must name a folder"),
        (transfer() | {"kv_offloading_size": None}, "Add --kv-offloading-size"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(checkpoint, options, message):
    arguments = DEFAULTS | {"kv_offloading_size": 1} | options
    with pytest.raises(ValueError, match=message):
        EngineArgs(str(checkpoint("llama")), **arguments).create_engine_config()
