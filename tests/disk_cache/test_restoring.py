"""What the disk cache restores gives mlx-lm's logits, for every kind of layer and input."""

import numpy as np
import pytest
from vllm import SamplingParams

from metal_plugin.features.disk_cache import saving
from tests.support import block_drafters, drafts, pictures
from tests.support.backends import BACKENDS, SHADERS
from tests.support.disk_cache import HYBRID, caching, crash, drain, entries, release, totals
from tests.support.engine import prompt

slow = pytest.mark.slow


def cases(quick, others):
    """Every name on every backend. Only the pairs in `quick` always run."""
    return [
        pytest.param(name, backend, marks=[] if quick.get(name) == backend else slow)
        for name in (*quick, *others)
        for backend in BACKENDS
    ]


def tiny(checkpoint, name):
    return checkpoint(name, **HYBRID if name == "qwen3_5" else {})


@pytest.mark.parametrize(
    ("name", "backend"),
    cases(
        {"qwen3_5": BACKENDS[-1], "gpt_oss": "portable"},
        ("llama", "deepseek_v3", "gemma4", "llama4", "mamba2", "kimi_linear", "falcon_h1"),
    ),
)
def test_the_next_turn_hits_after_a_restart(checkpoint, tmp_path, name, backend):
    model, tokens = tiny(checkpoint, name), prompt(0, 300)
    with caching(model, tmp_path, backend) as running:
        (first,) = running.check([tokens])
        tokens += [*first.outputs[0].token_ids, *prompt(1, 20)]
    with caching(model, tmp_path, backend, num_gpu_blocks_override=400) as running:
        (second,) = running.check([tokens])
        unit = running.runner.kv_transfer.cache.restorer._prefixes.alignment
        assert first.num_cached_tokens == 0 and second.num_cached_tokens >= 299 // unit * unit > 0
        assert totals(running)["hit_tokens"] == second.num_cached_tokens


@pytest.mark.parametrize(
    ("name", "backend"), cases({"qwen3_5": "portable"}, ("llama", "gpt_oss", "jamba"))
)
@pytest.mark.parametrize("is_async", [True, pytest.param(False, marks=slow)])
def test_conversations_at_random_in_a_tight_pool(
    checkpoint, tmp_path, monkeypatch, name, backend, is_async
):
    """Blocks are given away before they are written, and requests are preempted and aborted."""
    monkeypatch.setattr(saving, "MIN_GAP", 48)
    monkeypatch.setattr(saving, "_MIN_GAIN", 1)
    blocks = {"qwen3_5": 16, "jamba": 40, "llama": 40, "gpt_oss": 70}[name]
    options = {"max_model_len": 400, "max_num_batched_tokens": 100, "async_scheduling": is_async}
    model, rng = tiny(checkpoint, name), np.random.default_rng(0)
    with caching(model, tmp_path, backend, num_gpu_blocks_override=blocks, **options) as running:
        histories, engine = [prompt(0, 90)] * 3, running.llm.llm_engine
        for turn in range(8):
            sizes = rng.integers(1, 45, 3)
            requests = [h + prompt(10 * turn + i + 1, sizes[i]) for i, h in enumerate(histories)]
            if turn % 2:
                params = SamplingParams(max_tokens=50)
                engine.add_request("aborted", {"prompt_token_ids": requests[0]}, params)
                for _ in range(rng.integers(1, 5)):
                    engine.step()
                engine.abort_request(["aborted"])
            outputs = running.check(requests, max_tokens=5)
            replies = (list(output.outputs[0].token_ids) for output in outputs)
            histories = [r + reply * int(rng.integers(2)) for r, reply in zip(requests, replies)]  # noqa: B905
            (release, crash, lambda _: None)[turn % 3](running)
        assert totals(running)["hit_tokens"] > 1000 and not totals(running)["failed_reads"]
        drain(running.core)
        assert running.core.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize(
    ("name", "blocks"), [("llama", 30), pytest.param("qwen3_5", 12, marks=slow)]
)
def test_conversations_that_do_not_fit_together_are_restored_in_turn(
    checkpoint, tmp_path, name, blocks
):
    requests = [prompt(seed, 300) for seed in range(3)]
    options = {"num_gpu_blocks_override": blocks, "max_model_len": 320}
    with caching(tiny(checkpoint, name), tmp_path, **options) as running:
        for tokens in requests:
            running.generate([tokens], max_tokens=1)
            release(running)
        # A request that has nothing on the disk must not take the room of those before it.
        outputs = running.check([*requests, prompt(3, 300)])
        assert [output.num_cached_tokens for output in outputs] == [288, 288, 288, 0]
        assert totals(running)["hit_tokens"] == 3 * 288, "a prefix was read twice"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["int4_affine", pytest.param("int8_affine", marks=slow)])
def test_a_quantized_cache_comes_back_bit_for_bit(checkpoint, tmp_path, backend, dtype):
    params, tokens = SamplingParams(temperature=0, max_tokens=3, logprobs=0), prompt(0, 100)
    with caching(checkpoint("llama"), tmp_path, backend, kv_cache_dtype=dtype) as running:
        running.generate([tokens], params)
        (in_memory,) = running.generate([tokens], params)
        release(running)
        (restored,) = running.generate([tokens], params)
    assert in_memory.num_cached_tokens == restored.num_cached_tokens == 96
    assert in_memory.outputs[0].cumulative_logprob == restored.outputs[0].cumulative_logprob


@pytest.mark.parametrize(
    ("kind", "name", "backend"),
    [
        ("dflash2", "qwen3_5", "portable"),
        *(
            pytest.param(kind, name, backend, marks=slow)
            for kind, name in [("dflash2", "qwen3"), ("eagle3", "qwen3"), ("mtp", "qwen3_5")]
            for backend in BACKENDS
        ),
        *(pytest.param("dflash2", "qwen3_5", backend, marks=slow) for backend in SHADERS),
        *(pytest.param("draft_model", "llama", backend, marks=slow) for backend in SHADERS),
    ],
)
def test_a_drafter_drafts_as_it_did_from_memory(
    checkpoint, tmp_path, monkeypatch, kind, name, backend
):
    monkeypatch.setattr(saving, "_MIN_GAIN", 1)  # A tiny drafter's window saves too few tokens.
    if kind == "mtp":
        options = drafts.options(kind, drafts.save(tmp_path / "head", *drafts.qwen_head()))
    elif kind == "draft_model":
        options = drafts.options(kind, checkpoint(name, num_hidden_layers=2))
    else:
        folder = block_drafters.save(tmp_path / "head", block_drafters.config(kind, name))
        options = block_drafters.options(kind, folder)
    with caching(checkpoint(name), tmp_path / "cache", backend, **options) as running:
        end = running.core.scheduler.block_size
        end *= -(-160 // end)
        tokens = prompt(0, end - 6)
        truth = tokens + list(running.generate([tokens], max_tokens=12)[0].outputs[0].token_ids)
        assert running.llm.reset_prefix_cache(reset_connector=True)
        # The reply crosses a block's end with accepted drafts, which the state there must have.
        with drafts.eager(running, drafts.oracle([truth], lambda _: 3)):
            running.check([tokens], max_tokens=12)
        turns = []
        for lose_pool in (lambda _: None, release):
            lose_pool(running)
            with drafts.eager(running) as made:
                (output,) = running.check([truth], max_tokens=6)
            turns.append((output.num_cached_tokens, made))
        assert turns[0] == turns[1] and made and output.num_cached_tokens >= end
        assert totals(running)["hits"] == 1


@pytest.mark.parametrize("name", [pytest.param(x, marks=slow) for x in ("qwen3_5", "gemma4")])
def test_an_image_hits_and_another_does_not(tmp_path, name):
    folder, mark = tmp_path / "model", pictures.MODELS[name][1]
    theirs = pictures.save(folder, name)
    text = f"{pictures.words(0, 5)} {mark} {pictures.words(1, 200)}"
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=1, allowed_token_ids=[8, 9, 10])
    cached = []
    for colours in (["red"], ["red", "blue"]):
        with caching(folder, tmp_path / "cache", skip_tokenizer_init=False) as running:
            for image in map(pictures.picture, colours):
                inputs = {"prompt": text, "multi_modal_data": {"image": [image]}}
                (output,) = running.llm.generate(inputs, params, use_tqdm=False)
                reply = output.outputs[0]
                rows = pictures.their_logprobs(*theirs, text, [image], reply.token_ids)
                expected = sum(row[token] for row, token in zip(rows, reply.token_ids, strict=True))
                assert reply.cumulative_logprob == pytest.approx(float(expected), abs=2e-4)
                cached.append(output.num_cached_tokens)
    assert cached[0] == cached[2] == 0 and cached[1] > 190


def test_sleep_and_resets_keep_their_meaning(checkpoint, tmp_path):
    tokens = prompt(0, 200)
    with caching(tiny(checkpoint, "qwen3_5"), tmp_path) as running:
        llm = running.llm

        def cached():
            (output,) = running.check([tokens])
            drain(running.core)
            return output.num_cached_tokens

        assert cached() == 0
        llm.sleep(level=0)
        llm.release_kv_cache_memory(reset_connector=False)
        llm.wake_up()
        assert cached() == 192
        assert llm.reset_prefix_cache() and cached() == 192
        assert llm.reset_prefix_cache(reset_connector=True) and not entries(tmp_path)
        assert cached() == 0
        llm.sleep()
        assert not entries(tmp_path)
        llm.wake_up()
        assert cached() == 0
        llm.sleep(reset_connector=False)
        running.core.resume_scheduler()  # The request reaches the scheduler before any waking.
        assert cached() == 192
        llm.wake_up()
        # A request that wants its prompt's logprobs reads no cache.
        release(running)
        (output,) = running.generate([tokens], SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert output.num_cached_tokens == 0 and totals(running)["hits"] == 3


@pytest.mark.parametrize("num_steps", [1, *(pytest.param(n, marks=slow) for n in (0, 2, 3, 5))])
def test_a_request_that_sleep_interrupts_goes_on(checkpoint, tmp_path, num_steps):
    tokens, params = prompt(0, 400), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    model, backend = tiny(checkpoint, "qwen3_5"), BACKENDS[-1]
    with caching(model, tmp_path, backend, max_num_batched_tokens=80) as running:
        engine = running.llm.llm_engine
        (expected,) = running.check([tokens], max_tokens=6)
        running.llm.sleep()
        running.llm.wake_up()
        running.generate([tokens[:200]])
        release(running)
        engine.add_request("kept", {"prompt_token_ids": tokens}, params)
        for _ in range(num_steps):
            engine.step()
        running.llm.sleep(mode="keep", reset_connector=False)
        running.llm.wake_up()
        while engine.has_unfinished_requests():
            outputs = engine.step()
        # In one process, vLLM's pause drops the output of the step that it finishes.
        tokens = list(outputs[0].outputs[0].token_ids)
        assert len(tokens) >= 5 and tokens == list(expected.outputs[0].token_ids)[-len(tokens) :]
        assert totals(running)["hits"] >= 1
