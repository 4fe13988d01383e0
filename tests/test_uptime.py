"""A server's whole life: a short soak, a device error, and a kill."""

import signal

import openai
import pytest

from tests import soak, stops
from tests.support.backends import BACKENDS
from tests.support.server import started

pytestmark = pytest.mark.slow


def test_a_soak_and_then_a_device_error(checkpoint):
    folder = checkpoint("qwen3_5")
    with soak.soak_server(folder, BACKENDS[-1]) as server:
        assert soak.soak(server, folder, 120)["checked"] == 72
        for noise in ("Traceback", "CPU KV cache", "Triton", "Inductor", "NUMA"):
            assert noise not in server.log

        soak.rpc(server, "fail_next_step")
        with pytest.raises(openai.InternalServerError):
            server.client.completions.create(model="model", prompt=[5])
        assert server.process.wait(30) == 1
        assert "Command buffer execution failed" in server.log


def test_the_engine_ends_with_a_killed_api_server(checkpoint):
    with started(checkpoint("qwen3_5"), "portable", *stops.FLAGS) as server:
        stops.stop_in_stream(server, signal.SIGKILL)
        assert server.process.wait() == -signal.SIGKILL
