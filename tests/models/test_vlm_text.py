"""Text models that only mlx-vlm has: served if they pass the probe, or refused with the reason."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten
from vllm import EngineArgs

from metal_plugin.models import sources
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module
from metal_plugin.models.vlm import import_vlm
from tests.support import tiny
from tests.support.architectures import PLAIN, VOCAB, each
from tests.support.engine import DEFAULTS, engine, prompt
from tests.support.transformers_models import YARN, error

TEXT = PLAIN | {"num_hidden_layers": 2, "rope_theta": 1e6, "bos_token_id": 1, "eos_token_id": 2}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}


def llava_next():
    vision = TOWER | LAYER | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    text = TEXT | {"model_type": "llama"}
    return transformers.LlavaNextConfig(text_config=text, vision_config=vision)


def glm4v():
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    vision = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    text = TEXT | {"rope_parameters": rope | {"rope_type": "default"}}
    return transformers.Glm4vConfig(text_config=text, vision_config=vision)


def qwen3_5_moe_text():
    """Its recurrent layers use methods that only mlx-vlm's cache has."""
    sizes = each(32, "linear_key_head_dim linear_value_head_dim moe_intermediate_size")
    sizes |= each(2, "linear_num_key_heads linear_num_value_heads num_experts_per_tok")
    sizes |= {"num_experts": 4, "shared_expert_intermediate_size": 32}
    sizes |= {"layer_types": ["linear_attention", "full_attention"]}
    config = transformers.Qwen3_5MoeTextConfig(**TEXT, **sizes)
    config.full_attention_interval = 2  # mlx-vlm reads only this.
    return config


def saved(config, folder):
    torch.manual_seed(0)
    config.get_text_config().initializer_range = 0.15
    has_tower = hasattr(config, "vision_config")
    kind = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("config", [llava_next, glm4v, qwen3_5_moe_text])
def test_it_matches_transformers(tmp_path, config):
    reference = saved(config(), tmp_path)
    with engine(tmp_path, max_num_batched_tokens=32) as running:
        assert isinstance(running.model.module, sources.VlmText)
        assert running.model.tier == "paged"
        for prompts in ([prompt(0, 50), prompt(1, 1), prompt(2, 9)], [prompt(3, 5)]):
            for tokens, output in zip(prompts, running.generate(prompts), strict=True):
                whole = torch.tensor([[*tokens, *output.outputs[0].token_ids]])
                expected = reference(whole).logits[0, len(tokens) - 1 : -1].detach().numpy()
                rows = (running.logits[output.request_id][len(tokens) + i] for i in range(4))
                actual = np.array([np.array(logits[row]) for logits, row in rows])
                assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def test_yarn_matches_transformers(tmp_path):
    config, tokens = qwen3_5_moe_text(), [prompt(0, 40)]
    config.get_text_config().rope_parameters |= YARN
    expected = saved(config, tmp_path)(torch.tensor(tokens)).logits.detach().numpy()
    module = build_module(open_checkpoint(tmp_path), mx.float32)
    assert error(np.array(module(mx.array(tokens), module.make_cache())), expected) < 1e-4


def test_yarn_is_refused_where_the_rotary_module_cannot_be_replaced(tmp_path):
    saved(glm4v(), tmp_path)
    with pytest.raises(ValueError, match="Cannot serve glm4v with this RoPE scaling"):
        build_module(open_checkpoint(tmp_path), mx.float32, {"rope_scaling": YARN})


def test_a_quantized_one_loads_without_its_tower(tmp_path):
    saved(llava_next(), tmp_path / "source")
    whole = import_vlm("utils").load_model(tmp_path / "source", strict=False)
    nn.quantize(whole.language_model, 32, 4)
    config = json.loads((tmp_path / "source" / "config.json").read_text())
    config["quantization"] = {"group_size": 32, "bits": 4}
    folder = tiny.write(tmp_path / "small", config, dict(tree_flatten(whole.parameters())))
    module, tokens = build_module(open_checkpoint(folder), mx.float32), mx.array([prompt(0, 5)])
    assert list(module.parameters()) == ["language_model"]
    assert mx.allclose(module(tokens), whole.language_model(tokens).logits, atol=1e-5)


def test_one_that_looks_ahead_is_refused(tmp_path, monkeypatch):
    saved(llava_next(), tmp_path)
    monkeypatch.setattr(
        import_vlm("models.llava_next.language"), "create_attention_mask", lambda *_: None
    )
    with (
        pytest.raises(ValueError, match=r"Cannot serve llava_next.*token by token"),
        engine(tmp_path),
    ):
        pass


def test_one_that_looks_ahead_starts_on_a_named_tier(tmp_path, monkeypatch):
    saved(llava_next(), tmp_path)
    monkeypatch.setattr(
        import_vlm("models.llava_next.language"), "create_attention_mask", lambda *_: None
    )
    with engine(tmp_path, additional_config={"model_tier": "paged"}) as running:
        (output,) = running.generate([prompt(0, 5)])
        assert running.model.tier == "paged" and len(output.outputs[0].token_ids) == 4


def configure(folder, model_type, **config):
    config |= {"model_type": model_type, "architectures": ["AnyForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    EngineArgs(str(folder), **DEFAULTS).create_engine_config()


QWEN4 = {
    **PLAIN,
    **each(4, "linear_num_value_heads linear_num_key_heads linear_conv_kernel_dim num_experts"),
    **each(32, "linear_key_head_dim linear_value_head_dim moe_intermediate_size"),
    **{"model_type": "qwen4_exp_text", "head_dim": 256, "vocab_size": VOCAB},
    **{"num_experts_per_tok": 2, "shared_expert_intermediate_size": 32},
}


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("deepseek_v4", {"num_hidden_layers": 4}, "a cache of its own kind, PoolingCache"),
        ("glm5_next", {"text_config": {"num_hidden_layers": 4}}, "its own kind, PoolingCache"),
        ("qwen4_exp", {"text_config": QWEN4}, "its own kind, QSAKVCache"),
    ],
)
def test_refused_before_any_weights(tmp_path, model_type, config, reason):
    with pytest.raises(ValueError, match=f"Cannot serve {model_type}.*mlx-vlm.*{reason}"):
        configure(tmp_path, model_type, **config)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "has_vlm", lambda: False)
    with pytest.raises(ValueError, match=r"deepseek_v4.*pip install 'metal-plugin\[vlm\]'"):
        configure(tmp_path, "deepseek_v4")
