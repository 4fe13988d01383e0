"""Each private name that we use still exists, and still means what we take it to mean."""

import argparse
import inspect
import sys
import threading
from datetime import timedelta
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm import utils
from mlx_lm.models import llama
from vllm import EngineArgs, SamplingParams
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.gemma3_mm import Gemma3ForConditionalGeneration
from vllm.v1.engine.core import EngineCoreProc

from metal_plugin import upstream
from metal_plugin.cache import specs
from metal_plugin.models.families.encoders import sketch_encoder
from metal_plugin.models.vlm import import_vlm
from metal_plugin.platform import arguments, requests
from tests.support import drafts
from tests.support.architectures import config_for
from tests.support.engine import DEFAULTS, engine, prompt


def test_every_function_has_a_test():
    functions = [
        name
        for name, value in vars(upstream).items()
        if inspect.isfunction(value) and value.__module__ == upstream.__name__ and name[0] != "_"
    ]
    assert len(functions) > 10
    assert [name for name in functions if f"test_{name}" not in vars(sys.modules[__name__])] == []


def test_actions_by_flag():
    parser = argparse.ArgumentParser(add_help=False)
    action = parser.add_argument("--fast", action=argparse.BooleanOptionalAction)
    assert upstream.actions_by_flag(parser) == {"--fast": action, "--no-fast": action}


def test_a_missing_name_is_named(monkeypatch):
    monkeypatch.delattr(utils, "_get_classes")
    with pytest.raises(upstream.UpstreamChanged, match="utils has no _get_classes"):
        upstream.model_class_finder()


def test_a_changed_signature_is_named(monkeypatch):
    monkeypatch.setattr(utils, "_get_classes", lambda config, source: None)
    with pytest.raises(upstream.UpstreamChanged, match="_get_classes no longer takes 1"):
        upstream.model_class_finder()


def test_an_attribute_that_nothing_would_read_is_not_set():
    with pytest.raises(upstream.UpstreamChanged, match="Identity has no _positional_embedding"):
        upstream.set_audio_positions(nn.Identity(), mx.zeros(1))


@pytest.mark.parametrize("function", [upstream.engine_args, upstream.request_origin])
def test_a_hook_that_is_called_from_elsewhere_fails(function):
    with pytest.raises(upstream.UpstreamChanged, match="was not called from"):
        function()


def test_engine_args(checkpoint, monkeypatch):
    seen = []
    monkeypatch.setattr(arguments, "warn_of_ignored_flags", seen.append)
    given = EngineArgs(str(checkpoint("llama")), **DEFAULTS)
    given.create_engine_config()
    assert len(seen) == 1 and seen[0] is given


@pytest.fixture(scope="module")
def running(checkpoint):
    with engine(checkpoint("gpt_oss"), enable_lora=True) as started:
        yield started


def test_request_origin(running, monkeypatch):
    seen, llm_engine = [], running.llm.llm_engine
    monkeypatch.setattr(requests, "validate_request", lambda *args: seen.append(args[-1]))
    adapter, inputs = LoRARequest("name", 1, "path"), {"type": "token", "prompt_token_ids": [5]}
    running.generate([prompt(0, 3)])
    llm_engine.input_processor.process_inputs(
        "id", inputs, SamplingParams(), ("generate",), lora_request=adapter
    )
    assert [origin[1:3] for origin in seen] == [(None, llm_engine), (adapter, None)]
    assert seen[0].vllm_config is llm_engine.vllm_config
    assert seen[1].input_processor is llm_engine.input_processor
    assert seen[1].fields["request_id"] == "id" and seen[1].fields["priority"] == 0


def test_is_engine_socket_thread():
    targets = (EngineCoreProc.process_input_sockets, EngineCoreProc.process_output_sockets, print)
    found = [upstream.is_engine_socket_thread(threading.Thread(target=x)) for x in targets]
    assert found == [True, True, False]


def test_kv_cache_groups_of_stage(running):
    groups = specs.cache_groups(running.worker.layers, running.worker.vllm_config)
    name = specs.layer_name(1)
    of_stage = upstream.kv_cache_groups_of_stage(groups, [name])
    assert len(groups) > 1 and [n for group in of_stage for n in group.layer_names] == [name]


def test_finish_sampling_params():
    params = SamplingParams()
    params.stop_token_ids = [7]
    assert 7 not in params.all_stop_token_ids
    upstream.finish_sampling_params(params)
    assert 7 in params.all_stop_token_ids


def test_hoists_system_messages():
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    check = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}"
    assert not upstream.hoists_system_messages(plain)
    assert upstream.hoists_system_messages(plain.replace("{{ m.c", check + "{{ m.c"))


@pytest.mark.parametrize("pooling_type", [None, "LAST"])
def test_user_chose_pooling_type(checkpoint, pooling_type):
    options = {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type=pooling_type)}
    model_config = EngineArgs(str(checkpoint("llama")), **DEFAULTS, **options).create_model_config()
    assert upstream.user_chose_pooling_type(model_config) == bool(pooling_type)


def test_multimodal_processor_members():
    members = upstream.multimodal_processor_members(Gemma3ForConditionalGeneration)
    assert members["_processor_factory"].processor.__name__ == "Gemma3MultiModalProcessor"
    assert members["get_placeholder_str"]("image", 0) == "<start_of_image>"


def test_model_class_finder():
    assert upstream.model_class_finder()({"model_type": "llama"}) == (llama.Model, llama.ModelArgs)


def test_unpack_awq_weights():
    stored = {
        "x.qweight": mx.full((32, 1), 0x33333333, mx.int32),
        "x.qzeros": mx.full((1, 1), 0x11111111, mx.int32),
        "x.scales": mx.full((1, 8), 0.5),
    }
    layer = upstream.unpack_awq_weights(stored)
    weight = mx.dequantize(layer["x.weight"], layer["x.scales"], layer["x.biases"], 32, 4)
    np.testing.assert_array_equal(weight, np.full((8, 32), (3 - 1) * 0.5))


def test_expert_sorter():
    rows, experts = mx.array([10, 20]).reshape(2, 1, 1), mx.array([[3, 0], [1, 2]])
    assert upstream.expert_sorter()(rows, experts)[0].flatten().tolist() == [10, 20, 20, 10]


def test_reset_mrope():
    package = import_vlm("models.qwen2_vl")
    config = package.TextConfig.from_dict(
        config_for("qwen2")
        | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "rope_theta": 1e4}
    )
    model, deltas = package.LanguageModel(config, SimpleNamespace()), mx.zeros((1, 1), mx.int32)
    assert "self._position_ids" in inspect.getsource(type(model).__call__)
    upstream.reset_mrope(model, deltas)
    assert model._rope_deltas is deltas and model._position_ids is None
    del model["_rope_deltas"]
    with pytest.raises(upstream.UpstreamChanged, match="_rope_deltas"):
        upstream.reset_mrope(model, deltas)


def test_mtp_hidden_states():
    forward = upstream.mtp_hidden_states(drafts.qwen_head()[1])
    cache = import_vlm("models.cache").KVCache()
    assert forward(mx.ones((1, 1, 64)), mx.ones((1, 1, 64)), [cache], mx.array([[0]])).size == 64
    assert cache.offset == 1


def test_autoregressive_mtp_states():
    package = import_vlm("speculative.drafters.mellum_mtp")
    text = config_for("mellum", num_nextn_predict_layers=1)
    head, x = package.Model(package.ModelConfig(text_config=text)), mx.ones((1, 1, 64))
    caches = head.make_cache()
    for_logits, carried = upstream.autoregressive_mtp_states(head)(x, x, mx.array([[1]]), caches)
    assert for_logits is carried and carried.size == 64 and caches[0].offset == 1


def test_clustered_logits():
    head = drafts.assistant(use_ordered_embeddings=True)[1]
    x, weight = mx.random.normal((1, 1, 32)), head.model.embed_tokens.weight
    ids, logits = upstream.clustered_logits(head.masked_embedding)(x, weight)
    np.testing.assert_allclose(logits.flatten(), weight[ids.flatten()] @ x.flatten(), atol=1e-5)


def test_set_encoder_masks():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = {"model_type": "modernbert", "num_hidden_layers": 2, "vocab_size": 16} | sizes
    encoder, calls = sketch_encoder(config), []
    upstream.set_encoder_masks(
        encoder, lambda mask, dtype: calls.append(mask.shape) or (None, None)
    )
    encoder(mx.ones((1, 3), mx.int32), mx.ones((1, 3), mx.bool_))
    assert calls == [(1, 3)]


def test_set_audio_positions():
    from mlx_audio.stt.models.whisper.whisper import AudioEncoder

    encoder, mel = AudioEncoder(4, 2, 8, 2, 1, mx.float32), mx.ones((1, 4, 4))
    before = encoder(mel)
    upstream.set_audio_positions(encoder, mx.random.normal((2, 8)))
    assert not mx.allclose(encoder(mel), before)


def test_gloo_options():
    options = upstream.gloo_options("127.0.0.1", timedelta(seconds=7))
    assert (len(options._devices), options._timeout) == (1, timedelta(seconds=7))
