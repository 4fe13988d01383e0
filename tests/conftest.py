import re

import mlx.core as mx
import pytest

from tests.support import tiny

# These run many kinds of model, and on a CPU MLX calls a C++ compiler for each fused kernel.
# The census runs them compiled.
_UNCOMPILED = (
    *("test_families", "test_formats", "test_vlm_text", "test_images", "test_whisper"),
    *("test_encoders", "test_decoders", "test_drafters", "test_exactness", "test_quantized_cache"),
)
# Long runs, and second variants of tests that stay
_SLOW = (
    r"test_uptime\.py",
    r"test_serve\.py::.*portable",
    r"test_two_ranks_answer_as_one\[tensor",
    r"test_long_conversations_stay_cached_with_no_flags\[gpt_oss",
    r"test_sampled_tokens_follow_the_targets_distribution\[probabilistic",
    r"test_greedy_output_is_mlx_lms\[draft_model.*emulated",
    r"test_the_same_memory_holds_more_tokens\[emulated",
    r"test_nothing_is_retained_from_step_to_step\[portable",
    r"test_other_kinds_of_cache.*portable",
    r"test_peak_memory_grows_no_faster_than_the_context",
    r"test_the_adapter_in_the_docs_installs",
    r"test_300_shards_load",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("|".join(_SLOW), item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def compiling(request):
    if request.path.stem in _UNCOMPILED and mx.default_device() == mx.cpu:
        mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(model_type, **config) gives the folder of a tiny random model."""
    made = {}

    def get(model_type, **changes):
        key = repr((model_type, changes))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(model_type), model_type, **changes)
        return made[key]

    return get
