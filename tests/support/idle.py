"""Watches a real server that has `idle_seconds`, through its metrics."""

import time

import httpx
from prometheus_client.parser import text_string_to_metric_families


def idle_flags(seconds):
    return "--additional-config", f'{{"idle_seconds": {seconds}}}'


def vitals(server):
    """Return the state of idle release, and MLX's bytes by kind."""
    lines = httpx.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    ours = "\n".join(line for line in lines if line.startswith("metal_"))
    samples = [x for family in text_string_to_metric_families(ours) for x in family.samples]
    (state,) = (x.labels["state"] for x in samples if x.name == "metal_idle_state" and x.value)
    return state, {x.labels["kind"]: x.value for x in samples if x.name == "metal_memory_bytes"}


def wait_for(server, *states, seconds=60):
    """Return the first of these states that the server is seen in."""
    deadline = time.monotonic() + seconds
    while (state := vitals(server)[0]) not in states:
        assert time.monotonic() < deadline, f"the server is still {state}"
        time.sleep(0.005)
    return state


class SlowWaking:
    """A worker extension that makes the next waking take as long as a large model's."""

    def slow_down_waking(self, seconds):
        def wake_up(tags):
            del self.residency.wake_up
            time.sleep(float(seconds))
            self.residency.wake_up(tags)

        self.residency.wake_up = wake_up
