"""Thousands of mixed requests from 16 clients, to one real server."""

import pytest

from tests import soak
from tests.support.backends import BACKENDS

pytestmark = pytest.mark.soak


def test_answers_stay_right_and_memory_stays_flat(checkpoint, pytestconfig, record_property):
    folder = checkpoint("qwen3_5")
    with soak.soak_server(folder, BACKENDS[-1]) as server:
        figures = soak.soak(server, folder, pytestconfig.getoption("soak_requests"))
    for name, value in figures.items():
        record_property(name, value)
