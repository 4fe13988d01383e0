"""Adapters through the real engine, against their merged weights."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from transformers import AutoModelForCausalLM
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from tests.lora.adapters import save_mlx, save_peft
from tests.support import drafts, tiny
from tests.support.architectures import config_for
from tests.support.backends import SHADERS
from tests.support.engine import DEFAULTS, engine, prompt, reference_logits

LORA = {"enable_lora": True, "max_loras": 2, "max_num_batched_tokens": 48}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def generate(running, prompts, requests, params=GREEDY):
    inputs = [{"prompt_token_ids": tokens} for tokens in prompts]
    return running.llm.generate(inputs, params, lora_request=requests, use_tqdm=False)


def merged_logits(model, tokens, start):
    if isinstance(model, nn.Module):
        return reference_logits(model, tokens, start)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, start - 1 : -1].numpy()


def check(running, cases, prompts=None, params=GREEDY):
    """`cases` are pairs of a request's adapter and its merged model. They run together."""
    lengths = (7, 7, 40, 3, 21, 1)
    prompts = prompts or [prompt(seed, lengths[seed]) for seed in range(len(cases))]
    outputs = generate(running, prompts, [request for request, _ in cases], params)
    for tokens, output, (_, model) in zip(prompts, outputs, cases, strict=True):
        expected = merged_logits(model, [*tokens, *output.outputs[0].token_ids], len(tokens))
        rows = (running.logits[output.request_id][len(tokens) + i] for i in range(len(expected)))
        actual = np.array([np.array(logits[row]) for logits, row in rows])
        assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()
    return outputs


def mlx_cases(folder, tmp_path):
    cases = [(None, load_model(folder)[0])]
    for number, options in enumerate(({"rank": 4}, {"rank": 2, "num_layers": 3}), 1):
        path = tmp_path / f"adapter{number}"
        merged = save_mlx(folder, path, number, **options)
        cases.append((LoRARequest(path.name, number, str(path)), merged))
    return cases


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    folder, home = checkpoint("llama", num_hidden_layers=2), tmp_path_factory.mktemp("adapters")
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 30}}
    options = {
        "plain": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
        "patterns": {"r": 4, "target_modules": "all-linear", "use_rslora": True, **patterns},
        "pickled": {"r": 16, "target_modules": ["o_proj"], "safe": False},
    }
    cases = {"base": (None, base)}
    for number, (name, own) in enumerate(options.items(), 1):
        merged = save_peft(base, home / name, number, **own)
        cases[name] = (LoRARequest(name, number, str(home / name)), merged)
    with engine(folder, **LORA, max_cpu_loras=3, enable_sleep_mode=True, block_size=16) as running:
        yield SimpleNamespace(running=running, home=home, cases=cases, base=base)


def test_two_adapters_and_the_base_share_steps(llama):
    running, cases = llama.running, [llama.cases[name] for name in ("base", "plain", "patterns")]
    running.steps.clear()
    check(running, cases * 2)
    assert max(len(step.num_scheduled_tokens) for step in running.steps) == 6
    logits = [merged_logits(model, prompt(0, 8), 1) for _, model in cases]
    assert min(np.abs(logits[i] - logits[i - 1]).max() for i in range(3)) > 0.1


@pytest.mark.parametrize("name", ["patterns", "base", "pickled"])
def test_alone_where_projections_are_fused_and_compiled(llama, name):
    check(llama.running, [llama.cases[name]])


def test_only_the_same_adapter_hits_the_prefix_cache(llama):
    names = ("plain", "patterns", "base", "plain")
    outputs = [check(llama.running, [llama.cases[x]], [prompt(9, 36)])[0] for x in names]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 32]


def test_an_adapter_outlives_its_files_eviction_and_sleep(llama, tmp_path):
    running, core = llama.running, llama.running.llm.llm_engine
    request = LoRARequest("gone", 10, str(shutil.copytree(llama.home / "plain", tmp_path / "x")))
    core.add_lora(request)
    shutil.rmtree(request.path)
    case = (request, llama.cases["plain"][1])
    check(running, [case, *llama.cases.values()])
    assert len(running.worker.features[0].store.in_memory) == 3
    running.llm.sleep(2)
    running.llm.wake_up()
    check(running, [case, llama.cases["patterns"]])
    assert 10 in core.list_loras() and core.remove_lora(10) and 10 not in core.list_loras()
    with pytest.raises(VLLMValidationError, match="No adapter found"):
        generate(running, [[5]], request)


def test_loading_in_place(llama):
    for name in ("plain", "patterns"):
        request = LoRARequest("moving", 11, str(llama.home / name), load_inplace=True)
        check(llama.running, [(request, llama.cases[name][1])])


def test_pins_leave_room_for_a_step(llama):
    core = llama.running.llm.llm_engine
    for name in ("plain", "patterns"):
        core.add_lora(llama.cases[name][0])
    assert core.pin_lora(1)
    with pytest.raises(ValueError, match="--max-cpu-loras 4"):
        core.pin_lora(2)
    assert core.remove_lora(1)


def test_an_untrained_layer_need_not_be_adaptable(llama, tmp_path):
    folder, name = (
        shutil.copytree(llama.home / "plain", tmp_path / "x"),
        "adapter_model.safetensors",
    )
    idle = {key: 0 * x for key, x in pair("model.layers.0.indexer").items()}
    mx.save_safetensors(str(folder / name), mx.load(str(llama.home / "plain" / name)) | idle)
    check(llama.running, [(LoRARequest("idle", 13, str(folder)), llama.cases["plain"][1])])


def test_a_config_as_an_editor_saves_it(llama, tmp_path):
    folder = shutil.copytree(llama.home / "plain", tmp_path / "x")
    config, request = folder / "adapter_config.json", LoRARequest("edited", 14, str(folder))
    text = config.read_text()
    config.write_text(f"// tuned\n{text}")
    with pytest.raises(VLLMValidationError, match=r"adapter_config\.json is not valid.*line 1"):
        generate(llama.running, [[5]], request)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    check(llama.running, [(request, llama.cases["plain"][1])])


def test_an_asynchronous_caller_must_load_first(llama):
    processor = llama.running.llm.llm_engine.input_processor
    inputs = {"type": "token", "prompt_token_ids": [5]}

    def process(request):
        call = processor.process_inputs_async
        return asyncio.run(call("id", inputs, GREEDY, ("generate",), lora_request=request))

    request = LoRARequest("later", 12, str(llama.home / "plain"))
    with pytest.raises(VLLMValidationError, match=r"later is not loaded.*add_lora"):
        process(request)
    llama.running.llm.llm_engine.add_lora(request)
    assert process(request).lora_request == request


def pair(name, inputs=64, outputs=64):
    shapes = {"A": (8, inputs), "B": (outputs, 8)}
    return {f"{name}.lora_{side}.weight": mx.ones(shape) for side, shape in shapes.items()}


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, pair(Q_PROJ, inputs=48), r"q_proj has the wrong shape.*\(48, 8\).*\(64, 8\)"),
        ({}, pair(Q_PROJ, outputs=1), "q_proj has the wrong shape"),
        ({}, pair(Q_PROJ.replace(".0.", ".7.")), r"layers\.7\.self_attn\.q_proj, which this model"),
        ({}, pair("base_model.model.lm_head", outputs=128), "adapts lm_head"),
        ({}, pair("model.vision_tower.layers.0.self_attn.q_proj"), "adapts model.vision_tower"),
        ({}, {f"{Q_PROJ}.lora_B.weight": mx.full((64, 8), mx.nan)}, "not finite"),
        ({}, {"model.embed_tokens.lora_embedding_A": mx.ones((8, 128))}, "lora_embedding_A"),
        ({}, {"model.norm.lora_A.weight": mx.ones((8, 64))}, "only one of its two factors"),
        ({"r": 4}, {}, "gives it rank 4"),
        ({"r": 32}, {}, "greater than max_lora_rank"),
        ({"lora_alpha": "high"}, {}, 'lora_alpha is "high" in adapter_config.json'),
        ({"lora_alpha": None}, {}, "no number for lora_alpha"),
        ({"r": "8"}, {}, 'r is "8" in adapter_config.json. Make it an integer, with no quotes'),
        ({"use_rslora": "false"}, {}, "use_rslora .*true or false"),
        ({"use_dora": True}, {}, "DoRA"),
        ({"bias": "all"}, {}, "bias"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, {}, "target_parameters"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"fine_tune_type": "dora"}, {}, "fine_tune_type is 'dora'"),
        ({"lora_parameters": {"scale": "2"}}, {}, "no number for scale"),
        ({"lora_parameters": {"scale": float("nan")}}, {}, "no number for scale"),
        ({"lora_parameters": {"scale": 2}}, {}, r"has no adapters\.safetensors"),
        ({}, None, "truncated or damaged"),
    ],
)
def test_a_broken_adapter_fails_only_its_request(llama, tmp_path, config, tensors, message):
    folder = shutil.copytree(llama.home / "plain", tmp_path / "broken")
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    if tensors is None:
        weights.write_bytes(weights.read_bytes()[:-100])
    else:
        stored = mx.load(str(llama.home / "plain" / weights.name))
        mx.save_safetensors(str(weights), stored | tensors)
    core = llama.running.llm.llm_engine
    core.add_request("other", {"type": "token", "prompt_token_ids": [5, 6]}, GREEDY)
    outputs = core.step()
    with pytest.raises(VLLMValidationError, match=f"adapter broken from .*{message}"):
        generate(llama.running, [[5]], LoRARequest("broken", 20, str(folder)))
    while core.has_unfinished_requests():
        outputs = core.step() or outputs
    assert len(outputs[0].outputs[0].token_ids) == 4


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3_5_moe", "portable"),  # recurrent layers, and experts both sorted and not
        ("llama4", "portable"),  # the per-sequence tier
        *(("qwen3", backend) for backend in SHADERS),
    ],
)
def test_mlx_lms_format(checkpoint, tmp_path, name, backend):
    cases = mlx_cases(checkpoint(name), tmp_path)
    with engine(checkpoint(name), backend, **LORA) as running:
        check(running, [*cases, cases[1]])
        check(running, cases[2:])


def test_over_a_quantized_base(tmp_path):
    config = config_for("qwen3_moe") | {"quantization": {"group_size": 32, "bits": 4}}
    model = tiny.build(config)
    nn.quantize(model, 32, 4)
    folder = tiny.write(tmp_path / "base", config, dict(tree_flatten(model.parameters())))
    with engine(folder, **LORA) as running:
        check(running, cases := mlx_cases(folder, tmp_path))
    params = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=0)
    with engine(folder, dtype="bfloat16", **LORA) as running:
        outputs = generate(running, [prompt(0, 9)] * 3, [request for request, _ in cases], params)
    assert len({repr(output.prompt_logprobs) for output in outputs}) == 3


def test_recurrent_state_is_replayed_with_its_adapter(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5")
    cases, prompts = mlx_cases(folder, tmp_path), [prompt(seed, 5) for seed in range(3)]
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    options = drafts.options("ngram", None, prompt_lookup_min=1) | {"max_num_seqs": 4}
    with engine(folder, **LORA | options) as running:
        outputs = generate(running, prompts, [request for request, _ in cases], params)
        truths = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in outputs]
        with drafts.eager(running, drafts.oracle(truths, lambda _: 1)) as made:
            check(running, cases, prompts, params)
        assert made


def test_limits_bound_the_adapters_and_the_plan(llama, checkpoint):
    folder = checkpoint("llama", num_hidden_layers=2)
    limits = {"lora_target_modules": ["qkv_proj"], "max_lora_rank": 8, "lora_dtype": "float16"}
    with engine(folder, **LORA, **limits) as running:
        base = sum(x.nbytes for _, x in tree_flatten(running.model.module.parameters()))
        each = 2 * 8 * (128 + 96 + 96) * 2  # layers, rank, the sizes of Q, K and V, and bytes
        assert running.worker.plan.weights == base + 4 * each  # two held, and those two joined
        assert generate(running, [[5]], llama.cases["plain"][0])[0].finished
        with pytest.raises(VLLMValidationError, match=r"down_proj.*--lora-target-modules"):
            generate(running, [[5]], llama.cases["patterns"][0])
        copies = running.worker.features[0].store.copies[1].parent
        assert copies.exists()
    assert not copies.exists()


@pytest.mark.parametrize("option", ["enable_lora_embedding_modules", "fully_sharded_loras"])
def test_refused_flags(checkpoint, option):
    arguments = EngineArgs(str(checkpoint("llama")), **DEFAULTS | LORA | {option: True})
    with pytest.raises(ValueError, match=f"does not support --{option.replace('_', '-')}"):
        arguments.create_engine_config()
