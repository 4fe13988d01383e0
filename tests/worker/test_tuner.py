"""The tuner under injected timings, on a fake clock."""

import json
import logging
from dataclasses import replace

import mlx.core as mx
import pytest

from metal_plugin import cli
from metal_plugin.backend import VARIABLE
from metal_plugin.cache.specs import page_sizes
from metal_plugin.cli import doctor
from metal_plugin.kernels import prefill
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.tuning import attention, float16, store, timing, tuner
from metal_plugin.tuning.contest import Contest
from tests.kernels.real_layers import break_shader
from tests.support.backends import SHADERS
from tests.support.engine import engine, prompt


class Clock:
    """Each run of a candidate takes the time that `seconds` gives it."""

    def __init__(self, monkeypatch):
        self.time, self.runs, self.seconds, self.evaluates = 0.0, [], {}, False
        monkeypatch.setattr(timing, "now", lambda: self.time)
        monkeypatch.setattr(timing, "run_once", self.run_once)

    def run_once(self, name, workload):
        if self.evaluates and name not in self.runs:
            mx.eval(workload())
        self.runs.append(name)
        seconds = self.seconds.get(name, 0.01)
        seconds = seconds(len(self.runs)) if callable(seconds) else seconds
        self.time += seconds
        return seconds


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "envs", type("Envs", (), {"VLLM_CACHE_ROOT": str(tmp_path / "c")}))
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return Clock(monkeypatch)


class Scale(Contest):
    candidates = ("1", "2", "4")

    def __init__(self, name="scale", broken=()):
        self.name, self.broken = name, broken

    def apply(self, candidate, tuning):
        return replace(tuning, piece_scale=int(candidate))

    def check(self, candidate):
        if candidate in self.broken:
            raise RuntimeError("it is off by 1")

    def workload(self, tuning):
        return list


def scale(*contests):
    return tuner.tune(contests or [Scale()], can_time=True).piece_scale


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [((10, 9.6, 9.7), 1), ((10, 9.5, 9.7), 2), ((10, 9, 8), 4), ((10, 12, 11), 1)],
)
def test_a_candidate_must_win_by_five_percent(clock, seconds, expected):
    clock.seconds = {name: s / 1000 for name, s in zip(Scale.candidates, seconds, strict=True)}
    assert scale() == expected


def test_compiling_a_spike_and_a_gpu_that_warms_up_decide_nothing(clock):
    def warming(run):
        return 0.02 * 0.98**run

    clock.seconds = dict.fromkeys(Scale.candidates, warming)
    assert scale() == 1
    assert clock.runs[:6] == ["1", "2", "4", "4", "2", "1"]
    clock.runs.clear()
    clock.seconds = {"2": lambda run: 1.0 if run in (2, 8) else 0.005}
    assert scale(Scale("another")) == 2


def test_a_result_is_kept_for_its_mac_and_its_shapes(clock, monkeypatch):
    clock.seconds = {"4": 0.001}
    assert tuner.tune([Scale()], can_time=False) == UNTUNED and not clock.runs
    assert scale() == 4
    clock.seconds, clock.runs = {}, []
    assert scale() == 4 and not clock.runs
    assert scale(Scale("other shapes")) == 1
    mac = store.this_mac()
    for key in ("chip", "macos", "mlx", "shaders"):
        monkeypatch.setattr(store, "this_mac", lambda key=key: mac | {key: "another"})
        assert scale() == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: text.replace('"format_version": 1', '"format_version": 2'),
        lambda text: text.replace('"choice": "4"', '"choice": "3"'),
        lambda text: text.replace('"scale"', '"another"'),
    ],
)
def test_a_damaged_file_is_a_miss(clock, tmp_path, damage):
    clock.seconds = {"4": 0.001}
    scale()
    (path,) = tmp_path.rglob("*.json")
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert tuner.tune([Scale()], can_time=False) == UNTUNED
    assert scale() == 4 and json.loads(path.read_text())["format_version"] == 1


def test_a_folder_that_cannot_be_written_costs_one_warning(clock, tmp_path, caplog):
    (tmp_path / "c").write_text("This is a file.")
    clock.seconds = {"4": 0.001}
    assert scale(Scale("a"), Scale("b")) == 4
    assert caplog.text.count("Could not keep the tuner's results") == 1


def test_a_failing_candidate_costs_only_the_default(clock, caplog):
    clock.seconds = {"2": 0.005, "4": 0.001}
    assert scale(Scale(broken=["4"])) == 2 and "4" not in clock.runs
    assert "off by 1" in caplog.text
    assert scale(Scale(broken=["2"])) == 1  # A stored choice is checked at every start.
    crashing = Scale("crashing")
    crashing.workload = lambda tuning: mx.zeros(2) + mx.zeros(3)
    assert scale(crashing) == 1


@pytest.mark.parametrize("seconds", [0.1, 0.4, 1.3])
def test_a_slow_mac_is_tuned_for_at_most_20_seconds_once(clock, caplog, seconds):
    caplog.set_level(logging.INFO, "vllm.metal_plugin")
    clock.seconds = dict.fromkeys(Scale.candidates, seconds)
    contests = [Scale(str(index)) for index in range(20)]
    scale(*contests)
    assert 10 < (spent := clock.time) <= tuner.MAX_SECONDS and "(2 of 20)" in caplog.text
    assert tuner.stored_result(contests[-1]).note == "there was no time left"
    scale(*contests)
    assert clock.time == spent


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize(("piece_seconds", "expected"), [(0.2, 1), (0.05, 4), (0.01, 8)])
def test_a_piece_grows_only_while_it_stays_short(
    clock, monkeypatch, backend, piece_seconds, expected
):
    layout = PageFormat(1, 64, 64, mx.bfloat16)
    contest = attention.PieceSize(backend, layout, AttentionParams(2, 0.1), (16, 16 * 256))
    monkeypatch.setattr(prefill, "MAX_MULTIPLIES", 2**32)
    clock.seconds = {"1x": piece_seconds} | dict.fromkeys(("2x", "4x", "8x"), piece_seconds / 2)
    assert tuner.tune([contest], can_time=True).piece_scale == expected


def timed_contests(running):
    worker = running.worker
    pages = page_sizes(worker.layers, worker.vllm_config)
    return tuner.model_contests(worker.backend, running.model, worker.layers, pages)


@pytest.mark.parametrize("backend", SHADERS)
def test_a_model_is_tuned_served_and_shown(checkpoint, clock, monkeypatch, capsys, backend):
    """The first engine stands for a Mac's first start, since no other backend times anything."""
    monkeypatch.setenv(VARIABLE, str(backend))
    monkeypatch.setattr(attention.Tail, "seq_len", 100)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # The doctor would turn logging off.
    monkeypatch.setattr(doctor, "_shaders", lambda: "left out")
    folder = checkpoint("qwen3_5_moe", quantized={"bits": 4, "group_size": 32}, num_hidden_layers=2)
    clock.evaluates = True
    clock.seconds = {"fused layer": 0.005, "gathered": 0.005, "fused router": 0.008}
    # The experts' kernels win for up to 8 rows, and then lose.
    clock.seconds["fused router and experts"] = lambda run: 0.005 if run <= 80 else 0.02
    few, every = frozenset(range(1, 9)), frozenset(range(1, 41))
    tuned = Tuning(
        max_paged_len=16, fused_delta_rows=every, fused_router_rows=every, fused_expert_rows=few
    )
    with engine(folder, backend) as running:
        assert tuner.tune(timed_contests(running), can_time=True) == tuned
    clock.runs.clear()
    with engine(folder, backend) as running:
        assert running.worker.tuning == tuned and not clock.runs
        running.check([prompt(0, 30), prompt(1, 4)])
        with monkeypatch.context() as patches:
            break_shader(patches, "route", "NORMALIZE ?", "false ?")
            without_router = replace(
                tuned, fused_router_rows=frozenset(), fused_expert_rows=frozenset()
            )
            assert tuner.tune(timed_contests(running), can_time=True) == without_router

    def choices(*flags):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["doctor", str(folder), "--json", *flags])
        output = capsys.readouterr().out
        return json.loads(output[output.index('{\n  "system"') :])["tuning"]

    shown = choices()
    assert [row["choice"] for row in shown[:2]] == ["fused layer", "fused router and experts"]
    assert len(shown) == 7 and all(len(row["milliseconds"]) > 1 for row in shown)
    assert {row["note"] for row in choices("--tuning", "skip")} == {"skipped"}
    assert {row["choice"] for row in choices()} == {"the model's own", "in the pages"}
    assert not any(row["note"] == "skipped" for row in choices("--tuning", "redo"))


@pytest.mark.parametrize(
    ("chip", "model_type", "dtype", "seconds", "gain"),
    [
        ("Apple M1 Max", "qwen3_5", mx.bfloat16, 0.008, 1.25),
        ("Apple M2", "llama", mx.bfloat16, 0.008, 1.25),
        ("Apple M2", "llama", mx.bfloat16, 0.0097, None),
        ("Apple M2", "llama", mx.float16, 0.008, None),
        ("Apple M2", "gemma4", mx.bfloat16, 0.008, None),
        ("Apple M3 Pro", "llama", mx.bfloat16, 0.008, None),
        ("Apple M10", "llama", mx.bfloat16, 0.008, None),
    ],
)
def test_float16_is_suggested_where_it_wins_and_is_safe(
    clock, chip, model_type, dtype, seconds, gain
):
    clock.seconds = {"float16": seconds}
    assert float16.float16_gain(chip, model_type, dtype) == pytest.approx(gain)


def test_a_decode_costs_the_host_or_the_gpu_and_a_prefill_both(monkeypatch):
    for results, expected in ((timing.Overlapped([]), 5), ([], 7)):
        monkeypatch.setattr(timing, "now", iter([0, 2, 7]).__next__)
        assert timing.run_once("any", lambda results=results: results) == expected
