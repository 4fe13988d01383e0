"""The families that people run on Macs, through the real engine, against mlx-lm."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.layers import recurrent
from tests import census
from tests.support import scenarios, tiny
from tests.support.architectures import WINDOW, config_for
from tests.support.backends import BACKENDS, SHADERS
from tests.support.engine import engine, prompt

ON_SHADERS_TOO = ["qwen3_5", "gemma4", "gpt_oss", "deepseek_v3"]
FAMILIES = [
    *ON_SHADERS_TOO,
    *("qwen3_5_moe", "qwen3_next", "gemma3", "kimi_k2", "glm4_moe_lite", "nemotron_h", "lfm2"),
]


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "portable") for name in FAMILIES]
    + [(name, backend) for name in ON_SHADERS_TOO for backend in SHADERS],
)
def test_family(checkpoint, name, backend):
    with engine(checkpoint(name), backend, **scenarios.OPTIONS) as running:
        assert running.model.tier == "paged"
        scenarios.alone_and_ragged(running)
        block = scenarios.block_size(running)
        unit = running.core.vllm_config.cache_config.prefix_match_unit or block
        for edge in sorted({WINDOW, block, 2 * block, block + unit, 2 * WINDOW}):
            for shared in (edge - 1, edge, edge + 1):
                continued, sibling = scenarios.prefix_hit(running, shared)
                assert continued >= sibling == shared // unit * unit
        scenarios.preemption(running)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "tier", "caches"),
    [
        ("gemma2", "paged", "full"),  # soft-capping, through an adapter
        ("mamba", "paged", "recurrent"),
        ("falcon_h1", "paged", "full, recurrent"),  # both kinds in one layer
        ("kimi_linear", "paged", "latent, recurrent"),
        ("mistral3", "paged", "full, sliding"),  # a window that only the mask shows
        ("llama4", "per sequence", "chunked, full"),
        (
            "deepseek_v32",
            "per sequence",
            "full, latent",
        ),  # a sparse indexer with keys and no values
    ],
)
def test_other_kinds_of_cache(checkpoint, name, tier, caches, backend):
    assert census.survey(checkpoint(name), backend) == (tier, caches)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options",
    [{"enable_prefix_caching": False}, {"async_scheduling": False}, {"block_size": None}],
    ids=lambda options: next(iter(options)),
)
def test_a_hybrid_under_other_flags(checkpoint, backend, options):
    with engine(checkpoint("qwen3_5"), backend, **scenarios.OPTIONS | options) as running:
        scenarios.alone_and_ragged(running)
        continued, _ = scenarios.prefix_hit(running, 200)
        assert bool(continued) == options.get("enable_prefix_caching", True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_heads_of_512_beside_smaller_ones(checkpoint, backend):
    folder = checkpoint("gemma4", head_dim=64, global_head_dim=512)
    with engine(folder, backend, **scenarios.OPTIONS) as running:
        assert {layer.layout.head_size for layer in running.model.layers} == {64, 512}
        scenarios.alone_and_ragged(running)


@pytest.mark.parametrize("name", ON_SHADERS_TOO)
def test_a_family_at_4_bits_in_bfloat16_stays_on_the_paged_tier(tmp_path, name):
    config = config_for(name) | {"quantization": {"group_size": 32, "bits": 4}}
    model = tiny.build(config)
    model.set_dtype(mx.bfloat16)
    fits = lambda _, layer: hasattr(layer, "to_quantized") and not layer.weight.shape[-1] % 32  # noqa: E731
    nn.quantize(model, 32, 4, class_predicate=fits)
    tiny.write(tmp_path, config, dict(tree_flatten(model.parameters())))
    with engine(tmp_path, BACKENDS[-1], dtype="auto", **scenarios.OPTIONS) as running:
        assert running.model.tier == "paged"
        running.check([prompt(0, 40), prompt(1, 3)], max_tokens=2, tolerance=0.15)


def test_all_decodes_of_a_recurrent_layer_are_one_call(checkpoint, monkeypatch):
    with engine(checkpoint("qwen3_5")) as running:
        sizes, opened = [], recurrent.StateCache.opened
        monkeypatch.setattr(
            recurrent.StateCache,
            "opened",
            lambda c, part, *args: sizes.append(len(part.spans)) or opened(c, part, *args),
        )
        running.generate([prompt(length, length) for length in range(2, 7)], max_tokens=3)
        layers = sum(not isinstance(x, AttentionLayer) for x in running.model.layers)
    assert layers
    assert sizes == [1] * 5 * layers + [5] * 2 * layers  # the prefills, then two decode steps


def test_a_sliding_layer_holds_a_window_and_two_chunks(checkpoint):
    options = scenarios.OPTIONS | {"max_model_len": 1024}
    with engine(checkpoint("gpt_oss"), **options) as running:
        managers = running.core.scheduler.kv_cache_manager.coordinator.single_type_managers
        (sliding,) = (m for m in managers if "Sliding" in type(m).__name__)
        runner, held = running.runner, []
        execute = runner.execute_model

        def counting(step):
            for blocks in sliding.req_to_blocks.values():
                held.append(16 * sum(not block.is_null for block in blocks))
            return execute(step)

        runner.execute_model = counting
        running.check([prompt(0, 950)], max_tokens=40)
    assert max(held) <= WINDOW + 2 * 64 + 16
    assert held[-1] <= WINDOW + 2 * 16


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ON_SHADERS_TOO)
def test_the_pool_takes_its_budget(checkpoint, name, backend):
    budget = 2**25
    with engine(checkpoint(name), backend, kv_cache_memory_bytes=budget) as running:
        mx.synchronize()
        with_pool = mx.get_active_memory()
        running.runner.loaded.pool = None
        allocated = with_pool - mx.get_active_memory()
    assert 0 < allocated <= 1.02 * budget
    if backend != "portable":  # which allocates recurrent state as it is used
        assert allocated >= 0.98 * budget
