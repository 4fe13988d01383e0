import mlx.core as mx
import pytest

from tests.support import tiny

# These run many kinds of model, and on a CPU MLX calls a C++ compiler for each fused kernel.
# The census runs them compiled.
_UNCOMPILED = ("test_families", "test_formats", "test_vlm_text", "test_images", "coders")


@pytest.fixture(scope="module", autouse=True)
def compiling(request):
    if request.path.stem.endswith(_UNCOMPILED) and mx.default_device() == mx.cpu:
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
