"""Every process of a server ends within ten seconds of a signal, with no traceback of ours."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from tests import stops
from tests.support.server import SMOL, started

pytestmark = [
    pytest.mark.stops,
    pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGKILL], ids=lambda number: number.name),
]


def test_a_signal_while_loading(number, record_property):
    # A tiny model would finish loading before the signal arrived.
    with started(SMOL, "portable", *stops.FLAGS) as server:
        record_property("all gone after", f"{stops.stop_in_load(server, number):.1f} s")


def test_a_signal_while_streaming(checkpoint, number, record_property):
    with started(checkpoint("qwen3_5"), "portable", *stops.FLAGS) as server:
        record_property("all gone after", f"{stops.stop_in_stream(server, number):.1f} s")
