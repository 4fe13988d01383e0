"""Requests at and around every limit, after each of which a plain one gets the right answer."""

import json
import random
import re
import shutil
from types import SimpleNamespace

import httpx
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from tokenizers import decoders
from vllm import LLM, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import (
    BeamSearchParams,
    RepetitionDetectionParams,
    StructuredOutputsParams,
)

from metal_plugin.platform.serving.beam_search import DROPPED, dropped_by_beam_search
from tests.lora.adapters import save_mlx
from tests.pooling.support import WORDS, tokenizer
from tests.support import poison
from tests.support.engine import engine, prompt, reference_logits
from tests.support.poison import POISON
from tests.support.server import serving

VOCAB, CONTEXT, PLAIN = POISON + 1, 64, prompt(0, 5)
NAN, INF = float("nan"), float("inf")
INTEGERS = [-(2**63) - 1, -(2**31) - 1, -2, -1, 0, 1, 2**31, 2**63 - 1, 2**63, 2**64, 2.0, 1.5]
FLOATS = [-INF, -2.01, -2, -1e-300, 0, 1e-300, 1, 1 + 1e-9, 2, 2.01, 1e300, INF, NAN]
IDS = [[], [-1], [0], [5, 5], [VOCAB - 2], [VOCAB], [2**63], [1.5], *(
    list(range(3, 3 + count)) for count in (124, 125, 126)
), list(range(128)), list(range(129))]  # fmt: skip
TEXTS = ["", " ", "w1", "\0", "\ud800", "x" * 70_000]
LISTS = [[], *([text] for text in TEXTS), *([f"w{i}" for i in range(n)] for n in (4, 5, 128, 129))]
LENGTHS = [*INTEGERS, CONTEXT - 6, CONTEXT - 5, CONTEXT - 4, CONTEXT + 1]
FLAGS = [True, False, 2]
# These are fields of both `SamplingParams` and the HTTP API.
SHARED = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), FLOATS),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), FLOATS),
    **dict.fromkeys(("seed", "thinking_token_budget", "stream_interval"), INTEGERS),
    **dict.fromkeys(("top_k", "logprobs", "prompt_logprobs"), (*INTEGERS, 20, 21, VOCAB + 1)),
    **dict.fromkeys(("max_tokens", "min_tokens", "routed_experts_prompt_start"), LENGTHS),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids"), IDS),
    **dict.fromkeys(("stop", "bad_words"), LISTS),
    **dict.fromkeys(("ignore_eos", "watermarking", "include_stop_str_in_output"), FLAGS),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), FLAGS),
    "n": [-1, 0, 2, 1.5, 16385, 2**64],
    "logit_bias": [{}, *({5: x} for x in FLOATS), {-1: 1}, {VOCAB: 1}, {2**64: 1}],
    "repetition_detection": [
        {"max_pattern_size": size, "min_count": count} for size in (1, 2**64) for count in (0, 2)
    ],
    "structured_outputs": [
        *({"regex": text} for text in ("", "(", "w1", "w{99999}")),
        *({"choice": choices} for choices in ([], [""], ["w1"], ["not a word"])),
        *({"json": schema} for schema in ({}, {"type": 7}, {"$ref": "#"}, {"enum": []})),
        {"grammar": "root ::= root"},
    ],
}
OFFLINE = SHARED | {
    **dict.fromkeys(("flat_logprobs", "detokenize", "skip_clone"), FLAGS),
    "skip_reading_prefix_cache": FLAGS,
    **dict.fromkeys(("prompt_logprob_start", "output_text_buffer_length"), LENGTHS),
    "prompt_logprob_token_ids": [[ids] * 4 for ids in IDS],
    "trace_decode_token_ids": IDS,
    "extra_args": [{"a": 2**64}, {"a": object()}, {1: 2}, {"a": NAN}],
    "output_kind": [7],
    "priority": INTEGERS,
    "cache_salt": [*TEXTS, 7],
    "prompt": [*IDS, *(prompt(1, n) for n in (CONTEXT - 1, CONTEXT, CONTEXT + 1))],
}
HTTP = SHARED | {
    **dict.fromkeys(("echo", "stream", "use_beam_search", "add_special_tokens"), FLAGS),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), FLAGS),
    **dict.fromkeys(("return_weight_versions", "return_token_offsets", "return_mm_kwargs"), FLAGS),
    **dict.fromkeys(("cache_salt", "request_id", "session_id", "user", "suffix"), TEXTS),
    **dict.fromkeys(("model", "truncation_side", "mm_payload", "prompt_embeds"), TEXTS),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs"), ({}, {"a": 2**64})),
    "n": [*SHARED["n"], 128, 129],
    "priority": INTEGERS,
    "length_penalty": FLOATS,
    "truncate_prompt_tokens": LENGTHS,
    "stream_options": [{"include_usage": True}],
    "response_format": [{"type": "json_object"}, {"type": "json_schema"}, {"type": "other"}],
    "prompt": [*OFFLINE["prompt"], *TEXTS, [[]], [[5]] * 1025],
}
CHAT = {name: HTTP[name] for name in HTTP if name in ChatCompletionRequest.model_fields} | {
    **dict.fromkeys(("top_logprobs", "max_completion_tokens"), LENGTHS),
    **dict.fromkeys(("include_reasoning", "parallel_tool_calls", "return_prompt_text"), FLAGS),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), FLAGS),
    **dict.fromkeys(("tool_choice", "reasoning_effort", "chat_template"), (*TEXTS, "required")),
    **dict.fromkeys(("tools", "documents"), ([], [{}])),
    **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({}, {"a": 2**64})),
    "media_io_kwargs": [{}, {"image": {"a": 1}}],
    "messages": [[], *([{"role": "user", "content": text}] for text in TEXTS)],
}
RECORDS = {
    "repetition_detection": RepetitionDetectionParams,
    "structured_outputs": StructuredOutputsParams,
}


def cases(limits, num_mixed):
    """Yield each value of each field alone, and then seeded mixtures of three."""
    rng = random.Random(0)
    yield from ({name: value} for name, values in limits.items() for value in values)
    for _ in range(num_mixed):
        yield {name: rng.choice(limits[name]) for name in rng.sample(sorted(limits), 3)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has two end-of-sequence ids. `answer` is mlx-lm's next token after the plain prompt."""
    folder = poison.save(tmp_path_factory.mktemp("model"), num_hidden_layers=1, eos_token_id=[1, 2])
    words = tokenizer(with_types=False)
    words.eos_token, words.chat_template = WORDS[2], "{{ messages[-1].content }}"
    words.backend_tokenizer.decoder = decoders.ByteLevel()  # Some grammar backends need one.
    words.save_pretrained(folder)
    logits = reference_logits(load_model(folder)[0], [*PLAIN, 0], len(PLAIN))
    return SimpleNamespace(folder=folder, answer=[int(logits.argmax())])


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ["--dtype=float32", f"--max-model-len={CONTEXT}", "--enable-lora"]
    flags += [
        f"--masked-token-ids={POISON}",
        "--worker-extension-cls=tests.support.extension.Inspection",
    ]
    variables = dict.fromkeys(("VLLM_COMPUTE_NANS_IN_LOGITS", "VLLM_SERVER_DEV_MODE"), "1")
    variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    variables |= {"VLLM_CACHE_ROOT": str(cache := tmp_path_factory.mktemp("cache"))}
    with (
        serving(model.folder, "portable", *flags, **variables) as running,
        httpx.Client(base_url=running.url, timeout=120) as running.http,
    ):
        running.cache = cache
        yield running


def post(server, path="/v1/completions", **fields):
    first = (
        {"messages": [{"role": "user", "content": "w1"}]} if "chat" in path else {"prompt": PLAIN}
    )
    body = json.dumps({"model": "model", "max_tokens": 2} | first | fields)
    return server.http.post(path, content=body, headers={"content-type": "application/json"})


def assert_well(server, model, after=None):
    reply = post(server, temperature=0, max_tokens=1, return_token_ids=True)
    assert reply.is_success and reply.json()["choices"][0]["token_ids"] == model.answer, after


def test_the_tables_have_every_field():
    public = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert public <= set(OFFLINE)
    assert set(CompletionRequest.model_fields) == set(HTTP)
    assert set(ChatCompletionRequest.model_fields) == set(CHAT)


@pytest.mark.parametrize(
    ("path", "limits"),
    [("/v1/completions", HTTP), pytest.param("/v1/chat/completions", CHAT, marks=pytest.mark.slow)],
    ids=["completions", "chat"],
)
def test_every_limit_over_http(server, model, record_property, path, limits):
    statuses, errors = [], []
    for fields in cases(limits, num_mixed=100):
        reply = post(server, path, **fields)
        statuses.append(reply.status_code)
        # vLLM itself ends a request with HTTP 500 if its schema turns out to match nothing.
        if reply.status_code >= 500 and "$ref" not in str(fields):
            errors.append(f"{fields!a:.100}: {reply.text:.200}")
        assert_well(server, model, after=f"{fields!a:.200}")
    record_property("requests, and those served", (len(statuses), statuses.count(200)))
    assert not errors
    assert 100 < statuses.count(200) < len(statuses) - 100


def submit(llm, fields):
    fields = {"max_tokens": 2} | fields
    request = {"prompt_token_ids": fields.pop("prompt", PLAIN)}
    request |= {"cache_salt": fields.pop("cache_salt")} if "cache_salt" in fields else {}
    fields |= {name: kind(**fields[name]) for name, kind in RECORDS.items() if name in fields}
    priority = [fields.pop("priority", 0)]
    return llm.generate([request], SamplingParams(**fields), priority=priority, use_tqdm=False)


@pytest.mark.parametrize("own_process", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_every_limit_offline(model, monkeypatch, record_property, own_process):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", own_process)
    llm = LLM(str(model.folder), dtype="float32", max_model_len=CONTEXT, enable_trace_replay=True)
    served = refused = 0
    try:
        for fields in cases(OFFLINE, num_mixed=100):
            try:
                served += len(submit(llm, fields))
            except (VLLMClientError, ValueError, TypeError, OverflowError):
                refused += 1
            (output,) = submit(llm, {"temperature": 0, "max_tokens": 1})
            assert list(output.outputs[0].token_ids) == model.answer, f"{fields!a:.200}"
    finally:
        llm.llm_engine.engine_core.shutdown()
    record_property("served and refused", (served, refused))
    assert served > 100 and refused > 100


def test_an_engine_in_this_process_takes_numpy_numbers_and_any_extra_args(model):
    with engine(model.folder) as running:
        params = SamplingParams(max_tokens=np.int64(1), temperature=0, extra_args={"a": object()})
        assert list(running.generate([PLAIN], params)[0].outputs[0].token_ids) == model.answer


def test_the_models_own_stop_ids_count_towards_the_limit(server):
    assert post(server, stop_token_ids=list(range(1, 129))).is_success
    reply = post(server, stop_token_ids=list(range(2, 130)))
    assert reply.status_code == 400 and "there are 129 stop_token_ids" in reply.text


def test_large_requests_are_refused_early(server, model):
    chunks = (b" " * 2**20 for _ in range(33))
    for reply, cause in (
        (post(server, prompt="x" * 2**25), "33,554,432 bytes"),
        (server.http.post("/v1/completions", content=chunks), "33,554,432 bytes"),
        (post(server, prompt=[5] * (2**21 + 9)), "2,097,152 token ids"),
    ):
        assert reply.status_code == 413 and cause in reply.json()["error"]["message"]
    assert "VLLM_MAX_N_SEQUENCES" in post(server, n=4000).text
    assert "1026 sequences" in post(server, n=9, prompt=[PLAIN] * 114).text
    assert "1026 sequences" in post(server, n="9", prompt=[PLAIN] * 114).text
    assert_well(server, model)


@pytest.mark.parametrize(
    "field",
    [
        {"stop": "0"},
        {"bad_words": ["w1"]},
        {"logit_bias": {"5": 1}},
        {"structured_outputs": {"choice": ["w1"]}},
        {"response_format": {"type": "json_object"}},
        {"prompt_logprobs": 0},
    ],
    ids=str,
)
def test_beam_search_refuses_what_it_would_drop(server, field):
    neutral = {"use_beam_search": True, "n": 2, "top_p": 1, "stop": [], "presence_penalty": 0}
    for path in ("/v1/completions", "/v1/chat/completions"):
        assert post(server, path, **neutral).is_success
        reply = post(server, path, **neutral | field)
        assert reply.status_code == 400 and f"would ignore {next(iter(field))}." in reply.text


def test_beam_search_in_a_form_and_every_field_that_it_lacks():
    form = {"use_beam_search": "true", "response_format": "json", "top_p": "1.0", "min_p": "0.2"}
    assert dropped_by_beam_search(form) == ["min_p"]
    assert dropped_by_beam_search(form | {"use_beam_search": "false"}) == []
    lacking = set(SHARED) - set(BeamSearchParams.__struct_fields__) - set(DROPPED)
    checked_apart = {"prompt_logprobs", "thinking_token_budget", "logprob_token_ids"}
    cannot_change_a_beam = {"n", "seed", "logprobs", "stream_interval"}
    only_text = {"spaces_between_special_tokens", "routed_experts_prompt_start"}
    assert lacking == checked_apart | cannot_change_a_beam | only_text


def test_logits_that_are_not_finite_give_the_cause_and_are_counted(server, model):
    reply = post(server, prompt=[5, POISON])
    assert reply.status_code == 500 and "--dtype bfloat16" in reply.text
    assert "--dtype bfloat16" in post(server, prompt=[5, POISON], stream=True).text
    metrics = server.http.get("/metrics").text
    assert re.search(r"^vllm:corrupted_requests_total\S* 2\.0$", metrics, re.MULTILINE)
    assert_well(server, model)


def test_a_wrong_adapter_is_the_clients_mistake(server, model, tmp_path):
    save_mlx(model.folder, tmp_path / "adapter", 0, num_layers=1)
    file = str(tmp_path / "adapter/adapters.safetensors")
    weights = {name: x[1:] for name, x in mx.load(file).items()}
    mx.eval(weights)
    mx.save_safetensors(file, weights)
    body = {"lora_name": "wrong", "lora_path": str(tmp_path / "adapter")}
    reply = server.http.post("/v1/load_lora_adapter", json=body)
    assert reply.status_code == reply.json()["error"]["code"] == 400
    assert reply.json()["error"]["message"].startswith("Cannot load the adapter wrong")


def test_emptying_the_cache_folder_while_an_adapters_request_waits(server, model, tmp_path):
    save_mlx(model.folder, tmp_path / "adapter", 0, num_layers=1)
    body = {"lora_name": "tuned", "lora_path": str(tmp_path / "adapter"), "load_inplace": True}
    assert server.http.post("/v1/load_lora_adapter", json=body).is_success
    assert server.http.post("/sleep?level=0").is_success
    request = {"model": "tuned", "prompt": PLAIN, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=request) as waiting:
        shutil.rmtree(server.cache)
        assert server.http.post("/wake_up").is_success
        assert b"was deleted or damaged" in waiting.read()
    assert_well(server, model)
    assert server.http.post("/v1/load_lora_adapter", json=body).is_success
    assert post(server, model="tuned").is_success


def test_a_server_whose_engine_takes_no_more_requests_stops(server):
    """This comes last, since it ends the server."""
    server.http.post("/collective_rpc", json={"method": "break_the_input_thread"})
    assert post(server).status_code == 500
    assert server.process.wait(60) == 1
