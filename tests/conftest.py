import os
import re
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest

from tests.slow import SLOW
from tests.support import tiny

pytest.register_assert_rewrite("tests.census", "tests.parallel.census", "tests.soak", "tests.stops")
pytest.register_assert_rewrite("tests.parallel.matching")

# The markers of the long checks. A test with one of them runs only if `-m` names that marker.
_LONG = {
    "census",
    "transformers",
    "soak",
    "stops",
    "routes",
    "parallel",
    "browser",
    "agents",
    "llamacpp",
}
# These run many kinds of model, and on a CPU MLX calls a C++ compiler for each fused kernel.
# The census runs them compiled.
_UNCOMPILED = (
    *("test_families", "test_formats", "test_vlm_text", "test_images", "test_whisper"),
    *("test_encoders", "test_decoders", "test_drafters", "test_exactness", "test_quantized_cache"),
    *("test_comparison", "test_model_tier"),
    *("test_settings", "test_transformers_census", "test_warm_turns", "test_tuner"),
    *("test_fused_layers", "test_prefill", "test_mutations", "test_sharing"),
    *(
        "test_restoring",
        "test_wrong_hits",
        "test_saving",
        "test_reader",
        "test_served",
        "test_llama_cpp",
    ),
)


def pytest_addoption(parser):
    add = parser.getgroup("metal-plugin", "the long checks").addoption
    add(
        "--update-models-page",
        action="store_true",
        help="with -m census, write the results to docs/models.md instead of comparing with it",
    )
    add("--soak-requests", type=int, default=2000, help="how many requests -m soak sends")
    add("--speech-model", default="openai/whisper-tiny", help="the Whisper that -m routes serves")
    add("--speech-backend", default="portable", help="the backend that serves that Whisper")
    add("--llama-cpp", type=Path, help="the folder of llama.cpp's source, for -m llamacpp")
    add("--chat-template", help="the file of Qwen3.6's chat template, for -m agents")


def _requested_checks(config):
    return _LONG & set(re.findall(r"\w+", config.getoption("markexpr")))


def pytest_configure(config):
    if config.getoption("update_models_page") and "census" not in _requested_checks(config):
        raise pytest.UsageError("--update-models-page needs -m census.")
    # Engines that share vLLM's cache folder leave memory for each other, so each process of tests
    # has its own. The emulator's compiled kernels are kept from run to run.
    cache = tempfile.TemporaryDirectory(prefix="vllm-cache-")
    config.add_cleanup(cache.cleanup)
    kernels = Path(tempfile.gettempdir(), f"metal-plugin-test-kernels-{os.getuid()}")
    kernels.mkdir(exist_ok=True)
    Path(cache.name, "metal_emulator").symlink_to(kernels)
    os.environ["VLLM_CACHE_ROOT"] = cache.name
    if hasattr(config, "workerinput") and _requested_checks(config):
        # MLX builds its CPU kernels under TMPDIR with no lock, and in the long checks the workers
        # of pytest-xdist build the same ones at the same time. So each gets its own folder.
        folder = Path(tempfile.gettempdir(), f"mlx-{config.workerinput['workerid']}")
        folder.mkdir(exist_ok=True)
        os.environ["TMPDIR"] = str(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the slow tests, and deselect the long checks that `-m` does not name."""
    unwanted, kept, deselected = _LONG - _requested_checks(config), [], []
    for item in items:
        if re.search("|".join(SLOW), item.nodeid):
            item.add_marker(pytest.mark.slow)
        is_unwanted = any(marker.name in unwanted for marker in item.iter_markers())
        (deselected if is_unwanted else kept).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = kept


def pytest_terminal_summary(terminalreporter, config):
    """Print the figures that tests gave to `record_property`, and update the models page.

    Under pytest-xdist, only the process that prints the summary has every worker's reports.
    """
    if hasattr(config, "workerinput"):
        return
    passed, failed = (terminalreporter.stats.get(key, []) for key in ("passed", "failed"))
    if reports := [report for report in passed + failed if getattr(report, "user_properties", ())]:
        terminalreporter.section("figures")
    for report in sorted(reports, key=lambda report: report.nodeid):
        figures = "; ".join(f"{name}: {value}" for name, value in report.user_properties)
        terminalreporter.line(f"{report.nodeid.removeprefix('tests/')}  {figures}")
    if config.getoption("update_models_page"):
        from tests import census  # This imports vLLM, which the tests of the kernels do without.

        terminalreporter.line(census.update_page(passed))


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
