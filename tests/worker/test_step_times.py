"""The tuner's table of what steps cost, from which the pacing of drafts starts."""

import json

import mlx.core as mx
import pytest

from metal_plugin import cli
from metal_plugin.backend import VARIABLE
from metal_plugin.cli import doctor
from metal_plugin.tuning import steps, store, timing
from tests.support import drafts
from tests.support.backends import SHADERS
from tests.support.engine import engine, prompt


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """A step takes 10 ms, 1 more for each further row, and 2 more at a long context."""
    labels, elapsed = [], []

    def run_once(label, workload):
        if label not in labels:
            mx.eval(workload())
        labels.append(label)
        seconds = 0.009 + 0.001 * int(label.split()[0]) + 0.002 * ("tokens" in label)
        elapsed.append(seconds + 0.1 * (labels.count(label) == 1))  # The first run compiles.
        return elapsed[-1]

    monkeypatch.setattr(store, "envs", type("Envs", (), {"VLLM_CACHE_ROOT": str(tmp_path / "c")}))
    monkeypatch.setattr(timing, "now", lambda: sum(elapsed))
    monkeypatch.setattr(timing, "run_once", run_once)
    monkeypatch.setattr(steps, "LONG_CONTEXT", 256)
    return labels


@pytest.mark.parametrize("backend", SHADERS)
def test_steps_are_timed_once_and_shown(checkpoint, runs, monkeypatch, capsys, backend):
    monkeypatch.setenv(VARIABLE, str(backend))
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # The doctor would turn logging off.
    monkeypatch.setattr(doctor, "_shaders", lambda: "left out")
    folder = checkpoint("qwen3_5")

    def shown(*flags):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["doctor", str(folder), "--json", *flags])
        output = capsys.readouterr().out
        rows = json.loads(output[output.index('{\n  "system"') :])["tuning"]
        return [row["milliseconds"] for row in rows if row["contest"].startswith("Steps")]

    with engine(folder, backend, dtype="auto", **drafts.options("ngram")) as running:
        config, pool = running.worker.vllm_config, running.runner.loaded.pool

        def times(seconds):
            return steps.step_times(running.model, pool, config, seconds)

        store.forget(steps.result_name(config))  # A Mac has timed them at start-up.
        runs.clear()
        assert not times(1).is_timed and not runs  # Too little time is left for this start.
        table = times(16)
        assert table.is_timed and table.by_rows[8] == pytest.approx(1.7) and 48 in table.by_rows
        assert table.by_query_len == pytest.approx(dict.fromkeys((1, 4, 8, 16), 0.2))
        running.check([prompt(0, 30), prompt(1, 4)])  # What the timing wrote does no harm.
        runs.clear()
        assert times(16) == table and not runs
        assert shown()[0]["16 rows"] == 25

        assert not shown("--tuning", "skip") and not times(16).is_timed and not runs
        shown("--tuning", "redo")
        monkeypatch.setattr(steps, "_MAX_SECONDS", 0.7)
        started = timing.now()
        assert list(times(16).by_rows) == [1, 8] and timing.now() - started < 0.9
