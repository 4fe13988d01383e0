"""What a pooling model would get wrong is refused at start-up, by name."""

import json
from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.config import PoolerConfig

from tests.pooling.support import change, pooling_engine, save

MEAN = {"pooler_config": PoolerConfig(pooling_type="MEAN")}
UNKNOWN = {"classifier_from_token": ["no", "maybe"], "method": "no_post_processing"}


def configure(folder, **options):
    return EngineArgs(str(folder), **options).create_engine_config()


@pytest.mark.parametrize(
    ("architecture", "saved", "options", "cause"),
    [
        ("BertModel", {}, {"enable_prefix_caching": True}, "--enable-prefix-caching"),
        ("BertModel", {}, {"enable_chunked_prefill": True}, "--enable-chunked-prefill"),
        ("BertModel", {}, {"kv_cache_memory_bytes": 2**20}, "--kv-cache-memory-bytes"),
        ("BertModel", {}, {"pooler_config": PoolerConfig(task="classify")}, "choose embed"),
        ("BertModel", {}, {"pooler_config": PoolerConfig(logit_mean=1)}, "logit_mean"),
        ("BertModel", {"position_embedding_type": "alibi"}, {}, "position_embedding_type 'alibi'"),
        ("BertModel", {"architectures": ["HF_ColBERT"]}, {}, "head of HF_ColBERT"),
        ("XLMRobertaModel", {}, {"max_model_len": 130}, "128 positions"),
        ("Qwen3Model", {"is_causal": False}, {}, "bidirectional"),
        ("Qwen3Model", {}, MEAN | {"enable_prefix_caching": True}, "--enable-prefix-caching"),
        ("Qwen3ForSequenceClassification", UNKNOWN, {}, "maybe.*tokenizer lacks"),
    ],
)
def test_settings(tmp_path, architecture, saved, options, cause):
    save(tmp_path, architecture)
    change(tmp_path / "config.json", **saved)
    with pytest.raises(ValueError, match=cause):
        configure(tmp_path, **options)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("Pooling", {"pooling_mode": "max"}, "pooling mode 'max'"),
        ("Pooling", {"pooling_mode_mean_sqrt_len_tokens": True}, "mean_sqrt_len_tokens"),
        ("Pooling", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("Pooling", {}, "lacks 1/config.json"),
        ("Dense", {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("LSTM", {}, "Transformer LSTM"),
    ],
)
def test_sentence_transformers_modules(tmp_path, kind, settings, cause):
    save(tmp_path, "BertModel")
    listed = [
        {"type": f"sentence_transformers.models.{name}", "path": path}
        for name, path in (("Transformer", ""), (kind, "1"))
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    if settings:
        (tmp_path / "1").mkdir()
        (tmp_path / "1/config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=cause):
        configure(tmp_path)


def test_a_missing_extra(tmp_path):
    save(tmp_path, "BertModel")
    with (
        mock.patch("metal_plugin.models.vlm.find_spec", return_value=None),
        pytest.raises(ValueError, match=r"need mlx-vlm.*pip install 'metal-plugin\[vlm\]'"),
    ):
        configure(tmp_path)


def test_a_missing_head(tmp_path):
    save(tmp_path, "Qwen3ForCausalLM")
    with (
        pytest.raises(ValueError, match=r"(?s)lacks the head.*score\.weight"),
        pooling_engine(tmp_path, convert="classify"),
    ):
        pass
