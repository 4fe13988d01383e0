"""Every call that reaches a sleeping worker, and several engines in one process."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import openai
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from tests.lora.adapters import save_mlx
from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt
from tests.support.server import SMOL, serving

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def running(checkpoint):
    options = scenarios.OPTIONS | drafts.options("ngram", prompt_lookup_min=1)
    with engine(checkpoint("qwen3_5"), enable_sleep_mode=True, enable_lora=True, **options) as x:
        yield x


def add(running, req_id, token_ids):
    running.llm.llm_engine.add_request(req_id, {"prompt_token_ids": token_ids}, GREEDY)


def finish(running):
    llm_engine, finished = running.llm.llm_engine, {}
    while llm_engine.has_unfinished_requests():
        finished |= {x.request_id: x.outputs[0].token_ids for x in llm_engine.step() if x.finished}
    return finished


def alone(running, token_ids):
    return running.check([token_ids], max_tokens=GREEDY.max_tokens)[0].outputs[0].token_ids


@pytest.mark.parametrize("level", [0, 1, 2])
def test_requests_that_arrive_or_are_aborted_during_sleep(running, level):
    llm_engine, expected = running.llm.llm_engine, alone(running, prompt(1, 9))
    running.llm.sleep(level)
    add(running, "gives up", prompt(0, 9))
    add(running, "waits", prompt(1, 9))
    llm_engine.abort_request(["gives up"])
    running.steps.clear()
    for _ in range(3):
        assert not llm_engine.step()
    assert any(step.finished_req_ids for step in running.steps), "the worker heard of no abort"
    running.llm.wake_up()
    assert finish(running) == {"waits": expected}


def test_running_requests_that_are_kept_through_sleep(running):
    llm_engine, expected = running.llm.llm_engine, alone(running, prompt(2, 20))
    add(running, "kept", prompt(2, 20))
    add(running, "gives up", prompt(3, 20))
    for _ in range(5):
        llm_engine.step()
    while running.core.batch_queue:  # A server finishes the steps in flight before it sleeps.
        running.core.pause_scheduler("keep", clear_cache=False)
        llm_engine.step()
    running.llm.sleep(1, mode="keep")
    llm_engine.abort_request(["gives up"])
    llm_engine.step()
    running.llm.wake_up()
    assert finish(running) == {"kept": expected}


@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_sleep_while_the_sampling_of_a_step_is_deferred(checkpoint, mode):
    options = {"enable_sleep_mode": True, "async_scheduling_depth": 3, "skip_tokenizer_init": False}
    with engine(checkpoint("llama", vocab_size=49152), tokenizer=SMOL, **options) as running:
        llm_engine, expected = running.llm.llm_engine, alone(running, prompt(1, 9))
        digits = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[0-9]{9}"))
        llm_engine.add_request("grammar", {"prompt_token_ids": prompt(0, 9)}, digits)
        add(running, "plain", prompt(1, 9))
        while running.core.deferred_step is None:
            llm_engine.step()
        llm_engine.abort_request(["grammar", "plain"])
        running.llm.sleep(1, mode=mode)
        running.llm.wake_up()
        add(running, "later", prompt(1, 9))
        assert finish(running) == {"later": expected}


@pytest.mark.parametrize("tags", list(itertools.permutations(["weights", "kv_cache"])), ids=str)
def test_every_call_is_answered_while_anything_sleeps(running, tmp_path, tags):
    worker = running.worker
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    save_mlx(running.folder, tmp_path / "adapter", 0)
    running.llm.sleep()
    with pytest.raises(RuntimeError, match=r"asleep.*Wake it up"):
        worker.get_model()
    for tag in tags:
        assert worker.probe_forward() == "the engine is asleep"
        assert worker.get_supported_tasks() == ("generate",)
        assert worker.add_lora(adapter) and worker.list_loras() == {1} and worker.remove_lora(1)
        assert set(worker.memory_stats()) == {"active", "cached", "peak", "wired"}
        assert worker.take_draft_token_ids().req_ids == list(running.runner.requests)
        worker.reset_encoder_cache()
        worker.release_late_interaction_query_cache(["key"])
        worker.reset_mm_cache()
        running.llm.wake_up([tag])
    assert worker.probe_forward() is None
    running.check([prompt(0, 70)])


def test_the_kv_cache_alone_can_be_released(running):
    model = running.model
    running.core.pause_scheduler()
    while running.core.scheduler.has_requests() or running.core.batch_queue:
        running.core.step_fn()
    running.core.release_kv_cache_memory()
    assert running.runner.loaded.pool is None
    running.llm.wake_up()
    running.check([prompt(0, 70)])
    assert running.model is model


def test_a_scheduler_that_is_resumed_during_sleep_wakes_the_worker(running):
    running.llm.sleep()
    running.core.resume_scheduler()
    running.check([prompt(0, 70)])
    running.llm.wake_up()
    running.check([prompt(1, 70)])


def test_a_second_engine_leaves_the_first_ones_vocabulary(running, checkpoint):
    with engine(checkpoint("llama", vocab_size=64)) as second:
        running.check([[100, 127]])
        second.check([[5, 63]])
        with pytest.raises(VLLMValidationError, match="vocabulary"):
            second.generate([[100]])


def post(server, path):
    return urlopen(Request(f"{server.url}{path}", method="POST"), timeout=60).status


def test_clients_that_give_up_on_a_sleeping_server_leave_it_alive(checkpoint):
    flags = ("--enable-sleep-mode", "--dtype=float32", "--max-model-len=512", "--tokenizer", SMOL)
    with serving(checkpoint("qwen3_5"), BACKENDS[-1], *flags, VLLM_SERVER_DEV_MODE="1") as server:

        def complete(timeout=120, **options):
            fields = {"prompt": prompt(0, 9), "temperature": 0, "max_tokens": 6, "timeout": timeout}
            body = {"return_token_ids": True, "ignore_eos": True}
            return server.client.completions.create(
                model="model", **fields, **options, extra_body=body
            )

        expected = complete().choices[0].token_ids
        assert post(server, "/sleep") == 200
        with ThreadPoolExecutor(1) as client:
            waiting = client.submit(complete)
            with pytest.raises(openai.APITimeoutError):
                complete(timeout=1)
            complete(stream=True).close()
            with pytest.raises(openai.APITimeoutError):  # The engine has had time for the aborts.
                complete(timeout=1)
            assert urlopen(f"{server.url}/health").status == 200 and not waiting.done()
            assert post(server, "/wake_up") == 200
            assert waiting.result().choices[0].token_ids == expected
        assert complete().choices[0].token_ids == expected

        assert post(server, "/checkpoint/prepare") == post(server, "/checkpoint/restore") == 200
        assert complete().choices[0].token_ids == expected
        assert "Traceback" not in server.log
