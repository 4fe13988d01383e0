"""Every architecture in mlx-lm, divided between two processes, against the whole model."""

import pytest

from tests.census import read_page
from tests.parallel.census import dividing
from tests.support.architectures import architectures

pytestmark = pytest.mark.parallel

# For each kind of parallelism, the architectures that it refuses and a part of the reason.
REFUSED = {
    # docs/parallel.md names these five.
    "pipeline": dict.fromkeys(
        ("iquestloopcoder", "kimi_k3", "nanbeige", "rwkv7", "talkie"), "a stage can start only at"
    ),
    # Half a row of this tiny model is less than one of its quantization groups.
    "tensor": {"prism_hadamard_qwen35": "mlx-lm cannot divide this model"},
}


@pytest.fixture(scope="module")
def divide():
    with dividing() as divide:
        yield divide


@pytest.mark.parametrize("name", architectures())
def test_architecture(divide, name, record_property):
    verdicts = divide(name)
    for kind, verdict in verdicts.items():
        record_property(kind, str(verdict))
    assert "pipeline" in verdicts
    for kind, verdict in verdicts.items():
        if "refused" in read_page().get(name, {}):
            assert verdict == "not served", kind
        elif name in REFUSED[kind]:
            assert verdict.startswith("refused: ") and REFUSED[kind][name] in verdict, kind
        else:
            assert verdict == "matches", kind
