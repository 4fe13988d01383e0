"""How a model is divided, and what is refused."""

import pickle
import shutil

import mlx.core as mx
import pytest
from vllm import EngineArgs

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module
from metal_plugin.parallel.agreement import check_agreement
from metal_plugin.parallel.cuts import balanced_cuts, possible_cuts
from metal_plugin.parallel.links import rdma_devices
from metal_plugin.parallel.pipeline import PipelineStage
from metal_plugin.parallel.ranks import Ranks
from metal_plugin.parallel.setup import worker_device
from tests.parallel.census import survey
from tests.support.engine import DEFAULTS

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}


def configure(folder, **options):
    return EngineArgs(str(folder), **DEFAULTS | options).create_engine_config()


def pretended(rank, *values):
    """Ranks whose others answer each gather with `values`, given this one's."""

    class Pretended(Ranks):
        def gather(self, value):
            return [own(value) if callable(own) else own for own in values]

    return Pretended(rank, len(values))


def test_divided_models_match_whole_ones():
    # Sliding windows, MLA, keys shared between layers, and the per-sequence tier
    outcomes = list(survey(["gpt_oss", "deepseek_v3", "gemma4_text", "gptj", "llama4_text"]))
    assert [outcome for *_, outcome in outcomes] == ["matches"] * 7


def test_no_cut_parts_a_layer_from_the_keys_that_it_shares(checkpoint):
    types = ["sliding_attention", "full_attention"] * 4
    folder = checkpoint(
        "gemma4_text", num_hidden_layers=8, num_kv_shared_layers=2, layer_types=types
    )
    assert list(possible_cuts(build_module(open_checkpoint(folder), mx.float32))) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "sizes, memories, cuts, expected",
    [
        ([1] * 8, [64, 64], range(1, 8), [4]),
        ([1] * 8, [192, 64], range(1, 8), [6]),
        ([5, 1, 1, 1, 1, 1], [1, 1], range(1, 6), [1]),
        ([1] * 8, [1, 1], [1, 2], [2]),
        ([1] * 4, [1000, 1, 1], range(1, 4), [2, 3]),
    ],
)
def test_stages_follow_memory(sizes, memories, cuts, expected):
    assert balanced_cuts(sizes, memories, cuts) == expected


def test_a_chosen_partition(checkpoint, monkeypatch):
    def held(partition):
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
        module = build_module(open_checkpoint(checkpoint("llama")), mx.float32)
        PipelineStage(pretended(1, 1, 1), 1).drop_other_weights(module)
        return [bool(layer.mlp.up_proj.weight.size) for layer in module.layers]

    assert held("1,3") == [False, True, True, True]
    with pytest.raises(ValueError, match="VLLM_PP_LAYER_PARTITION"):
        held("4,0")


def test_workers_on_one_machine_divide_its_memory(checkpoint):
    whole = worker_device(configure(checkpoint("llama"))).working_set
    for options, count in ((TENSOR, 2), (PIPELINE | {"data_parallel_size": 2}, 4)):
        config = configure(checkpoint("llama"), **options)
        config.parallel_config.reconfigure_for_independent_dp_rank()
        assert worker_device(config).working_set == whole // count
    assert worker_device(configure(checkpoint("llama"), nnodes=2, **TENSOR)).working_set == whole


def test_rdma_needs_a_cable_between_every_pair():
    first = {"10.0.1.0/30": "rdma_en2", "10.0.2.0/30": "rdma_en3"}
    second = {"10.0.1.0/30": "rdma_en4", "10.0.3.0/30": "rdma_en5"}
    third = {"10.0.2.0/30": "rdma_en6", "10.0.3.0/30": "rdma_en7"}
    assert rdma_devices([first, second, third]) == [
        [None, "rdma_en2", "rdma_en3"],
        ["rdma_en4", None, "rdma_en5"],
        ["rdma_en6", "rdma_en7", None],
    ]
    assert rdma_devices([first, second, {"10.0.2.0/30": "rdma_en6"}]) is None
    assert rdma_devices([{}, {}]) is None


def test_a_change_to_any_tensor_changes_the_fingerprint(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama", num_hidden_layers=1), tmp_path / "copy")
    weights, seen = mx.load(folder / "model.safetensors"), {open_checkpoint(folder).fingerprint()}
    mx.eval(weights)
    for name, weight in weights.items():
        mx.save_safetensors(folder / "model", weights | {name: weight * 1.01}, {"format": "mlx"})
        seen.add(open_checkpoint(folder).fingerprint())
    assert len(seen) == 1 + len(weights)


@pytest.mark.parametrize("fact", ["the version of mlx", "--revision", "the weights", "--dtype"])
def test_ranks_that_differ(checkpoint, fact):
    folder = checkpoint("llama")
    config = configure(folder, **TENSOR)
    check_agreement(
        pretended(0, dict, lambda x: pickle.loads(pickle.dumps(x))), open_checkpoint(folder), config
    )
    with pytest.raises(ValueError, match=f"Rank 1 differs from rank 0 in {fact} .other against"):
        check_agreement(
            pretended(0, dict, lambda x: x | {fact: "other"}), open_checkpoint(folder), config
        )


@pytest.mark.parametrize(
    "model, options, message",
    [
        ("llama", TENSOR | PIPELINE, "tensor-parallel-size together with --pipeline-parallel-size"),
        ("llama", PIPELINE | NGRAM, "together with --speculative-config"),
        ("llama", TENSOR | {"enable_lora": True}, "--enable-lora"),
        ("llama", TENSOR | {"distributed_executor_backend": "ray"}, "does not support Ray"),
        ("llama", {"data_parallel_size": 2, "data_parallel_backend": "ray"}, "not support Ray"),
        ("gemma3_text", TENSOR, "cannot shard gemma3_text"),
    ],
)
def test_refused_combinations(checkpoint, model, options, message):
    with pytest.raises(ValueError, match=message):
        configure(checkpoint(model), **options)


def test_kv_heads_that_do_not_divide(checkpoint):
    with pytest.raises(ValueError, match="3 KV heads do not divide by --tensor-parallel-size 2"):
        configure(checkpoint("llama", num_attention_heads=9, num_key_value_heads=3), **TENSOR)
