"""Two ranks under a real `vllm serve`. test_servers.py has the long checks of several workers."""

import pytest

from tests.parallel import matching
from tests.support.backends import BACKENDS
from tests.support.server import serving

NGRAM = '--speculative-config={"method": "ngram", "num_speculative_tokens": 3}'


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = matching.save(tmp_path_factory.mktemp("hybrid"), "hybrid")
    return folder, matching.from_one_worker(folder)


@pytest.mark.parametrize(
    "flags",
    [["-pp=2"], pytest.param(["-tp=2", NGRAM], marks=pytest.mark.slow)],
    ids=["pipeline", "tensor"],
)
def test_two_ranks_answer_as_one(hybrid, flags):
    folder, expected = hybrid
    with serving(folder, BACKENDS[-1], *flags, *matching.FLAGS) as server:
        matching.check(server, expected)
        assert server.log.count(f"Serving on the {BACKENDS[-1]} backend") == 2
