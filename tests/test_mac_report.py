"""Tests `metal-plugin report`. What needs macOS or a GPU runs on injected facts."""

import json
import os
import socket
import sys
import time
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import psutil
import pytest
import yaml
from vllm.config import ProfilerConfig

from metal_plugin.backend import VARIABLE, Backend
from metal_plugin.cli import main
from metal_plugin.cli.mac_report import attention_checks, device_checks, engine_checks
from metal_plugin.cli.mac_report.checks import CHECKS, OUT_OF_REACH
from metal_plugin.cli.mac_report.command import run_check
from metal_plugin.cli.mac_report.privacy import Redactor
from metal_plugin.kernels import prefill
from metal_plugin.memory import pressure
from metal_plugin.memory.device import GIB
from tests.support.backends import SHADERS, needs_emulator

ROOT = Path(__file__).parent.parent
USER, HOST = "jdoe", "Janes-MacBook-Pro"


@pytest.fixture
def private(monkeypatch):
    """Give the user and the machine names that a report must not have."""
    monkeypatch.setenv("USER", USER)
    monkeypatch.setattr(socket, "gethostname", lambda: f"{HOST}.local")


@pytest.fixture
def model(checkpoint, monkeypatch):
    monkeypatch.setenv(VARIABLE, "portable")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # The checks set this.
    return str(checkpoint("qwen3", max_position_embeddings=64))


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["report", *map(str, arguments)])
    return stopped.value.code


def read_report(file):
    text = file.read_text()
    for secret in (USER, HOST, file.parent, ROOT, Path.home(), sys.prefix, "pytest-of-"):
        assert str(secret) not in text
    return json.loads(text)


@needs_emulator
@pytest.mark.parametrize(
    "names",
    [["engine"], pytest.param(list(CHECKS), marks=pytest.mark.slow)],
    ids=["engine", "all"],
)
def test_the_report_of_a_tiny_model(model, private, monkeypatch, tmp_path, names):
    monkeypatch.setenv(VARIABLE, "emulated")
    exit_code = command(model, "--output", tmp_path / "report.json", "--checks", *names)
    report = read_report(tmp_path / "report.json")
    assert (report["format_version"], report["model"]) == (1, "a local folder")
    need_a_mac = {"memory", "fused_attention", "attention_pieces", "wiring", "capture"}
    assert {name: entry["status"] for name, entry in report["checks"].items()} == {
        name: "passed" if name in set(names) - need_a_mac else "not run"
        for name in (*CHECKS, *OUT_OF_REACH)
    }, report
    figures = report["checks"]["engine"]["figures"]
    assert (exit_code, figures["backend"], figures["tier"]) == (0, "emulated", "paged")


@pytest.mark.slow
def test_a_failure_is_reported_without_its_paths(private, tmp_path):
    (folder := tmp_path / f"{USER}'s models, new").mkdir()
    assert command(folder, "--output", tmp_path / "report.json", "--checks", "engine") == 1
    entry = read_report(tmp_path / "report.json")["checks"]["engine"]
    assert entry["status"] == "failed" and "models, new" not in json.dumps(entry)
    assert any("metal_plugin.cli.mac_report.engine_checks" in line for line in entry["log"])


def test_bad_arguments_are_refused_before_any_check(tmp_path, capsys):
    assert "neither a folder nor a Hugging Face id" in command(tmp_path / "absent")
    assert "Choose another --output" in command("--output", tmp_path / "absent/report.json")
    for arguments in (["--checks", "speed"], ["--time-limit", "0"], ["--rounds=1"]):
        assert command(*arguments) == 2
        assert "metal-plugin report: error" in capsys.readouterr().err


SAVE = 'import sys; open(sys.argv[1], \'w\').write(\'{"status": "passed", "summary": "fine"}\')'


@pytest.mark.parametrize(
    ("code", "status", "summary"),
    [
        (SAVE, "passed", "fine"),
        (f"{SAVE}; import os; os.kill(os.getpid(), 9)", "failed", "it crashed with signal 9"),
        ("raise ValueError('wrong')", "failed", "ValueError: wrong"),
        ("pass", "failed", "it saved no outcome"),
    ],
)
def test_how_a_check_ends(code, status, summary):
    entry = run_check([sys.executable, "-c", code], os.environ, 60, Redactor())
    assert entry["status"] == status and entry["summary"].startswith(summary)


def test_a_check_that_hangs_is_ended_with_its_children():
    entry = run_check(["sh", "-c", "sleep 60 & echo $!; wait"], os.environ, 1, Redactor())
    assert entry["status"] == "failed" and "--time-limit" in entry["summary"]
    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if psutil.Process(pid := int(entry["log"][0])).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(pid)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/Users/Jane Doe/My Models/a.json'", "No such file: '<path>'"),
        ("Reading /Volumes/Jane's SSD/model, then ~/notes", "Reading <path>, then <path>"),
        ('File "/Users/x/.venv/lib/python3.12/site-packages/vllm/envs.py"', 'File "vllm.envs"'),
        ('File "/Users/x/secret/plan.py", line 3', 'File "<path>", line 3'),
        (f"{USER.upper()} on {HOST}.local", "<user> on <host>"),
        ("tcp://127.0.0.1:80 or 192.0.2.7 or 2001:db8::1", "<url> or <host> or <host>"),
        ("org/model at 12 tokens/s on 127.0.0.1", "org/model at 12 tokens/s on 127.0.0.1"),
    ],
)
def test_redaction(private, text, expected):
    assert Redactor().tree({"key": [text, 1]}) == {"key": [expected, 1]}


def test_a_user_called_max_keeps_the_name_of_the_chip(monkeypatch):
    monkeypatch.setenv("USER", "max")
    assert Redactor().text("max has an Apple M3 Max") == "<user> has an Apple M3 Max"


@pytest.mark.parametrize(
    ("wired_share", "level", "status"), [(0, 1, "passed"), (1, 1, "failed"), (0, 0, "failed")]
)
def test_the_memory_check_reads_vm_stat(monkeypatch, tmp_path, wired_share, level, status):
    wired = wired_share * psutil.virtual_memory().total // 16384
    (program := tmp_path / "vm_stat").write_text(
        "#!/bin/sh\necho 'Mach Virtual Memory Statistics: (page size of 16384 bytes)\n"
        f'Pages free:    900.\nPages wired down:  {wired}.\n"Translation faults":  7.\''
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(pressure, "macos_pressure_level", lambda: level)
    outcome = device_checks.check_memory("")
    assert outcome.status == status and outcome.figures["vm_stat"]["Translation faults"] == 7


@pytest.mark.parametrize("fault", [None, "window", "refusal"])
def test_the_check_of_fused_attention(monkeypatch, fault):
    attend = mx.fast.scaled_dot_product_attention

    def unfused(queries, *arrays, force_fused, window_size, **options):
        if fault == "refusal" and queries.shape[-1] == 64:
            raise ValueError("no kernel")
        window_size += fault == "window" and window_size > 0
        return attend(queries, *arrays, window_size=window_size, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", unfused)
    monkeypatch.setattr(attention_checks, "_HEAD_SIZES", (16, 64))
    mx.random.seed(0)
    outcome = attention_checks.compare_fused_attention()
    assert outcome.status == ("failed" if fault else "passed"), outcome
    assert len(outcome.figures["refused" if fault == "refusal" else "errors"]) == 6


@pytest.mark.parametrize(
    "backend", [Backend.PORTABLE, *(pytest.param(b, marks=pytest.mark.slow) for b in SHADERS)]
)
def test_each_piece_of_attention_is_timed(monkeypatch, backend):
    monkeypatch.setattr(prefill, "MAX_MULTIPLIES", 2**22)
    monkeypatch.setattr(attention_checks, "_MAX_PIECE_SECONDS", 0)
    outcome = attention_checks.time_pieces(backend, query_len=24, seq_len=32)
    assert outcome.status == "failed"
    assert [len(seconds) > 1 for seconds in outcome.figures["seconds"].values()] == [True] * 5


@pytest.fixture
def in_process(monkeypatch):
    """Keep each check's engine in this process, where a test can stand in for Metal."""
    start = engine_checks._engine

    @contextmanager
    def engine(model, in_process=True, profiler_config=None, **options):
        with start(model, **options) as llm:
            config = engine_checks._worker(llm).vllm_config
            config.profiler_config = ProfilerConfig(**profiler_config or {})
            yield llm

    monkeypatch.setattr(engine_checks, "_engine", engine)


@pytest.mark.parametrize(
    ("idle", "gpu", "status"),
    [
        (100 * GIB, "Apple M4", "passed"),
        (0, "Apple M4", "failed"),
        (0, "Apple Paravirtual device", "not run"),
    ],
)
def test_the_wiring_check_sees_a_lapse(model, in_process, monkeypatch, idle, gpu, status):
    info = mx.device_info() | {"device_name": gpu}
    monkeypatch.setattr(mx, "device_info", lambda: info)
    memory, wired = psutil.virtual_memory()._asdict() | {"wired": 0}, [0]
    reading = namedtuple("Memory", memory)(**memory)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: reading._replace(wired=wired[-1]))
    time_request = engine_checks._time_request
    monkeypatch.setattr(
        engine_checks, "_time_request", lambda llm: wired.append(100 * GIB) or time_request(llm)
    )
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds > 5 and wired.append(idle))
    assert engine_checks.check_wiring(model).status == status


def test_the_capture_check_measures_what_metal_wrote(model, in_process, monkeypatch):
    monkeypatch.setattr(engine_checks, "selected_backend", lambda: Backend.METAL)
    monkeypatch.setattr(mx.metal, "start_capture", lambda path: Path(path).write_text("trace"))
    monkeypatch.setattr(mx.metal, "stop_capture", lambda: None)
    outcome = engine_checks.check_capture(model)
    assert (outcome.status, outcome.figures) == ("passed", {"bytes": 5})


def test_the_engine_check_fails_on_other_logits(model, monkeypatch):
    build = engine_checks.build_module

    def without_a_layer(*arguments, **options):
        module = build(*arguments, **options)
        module.model.layers.pop()
        return module

    monkeypatch.setattr(engine_checks, "build_module", without_a_layer)
    assert engine_checks.check_engine(model).status == "failed"


def test_the_docs_list_each_check_and_the_workflow_skips_no_step():
    page = (ROOT / "docs/report.md").read_text()
    assert not [name for name in (*CHECKS, *OUT_OF_REACH) if f"`{name}`" not in page]
    workflow = yaml.safe_load((ROOT / ".github/workflows/macos.yml").read_text())
    steps = workflow["jobs"]["metal"]["steps"]
    after_install = steps[steps.index({"run": "scripts/install.sh"}) + 1 :]
    assert {step.get("if") for step in after_install} == {"${{ !cancelled() }}"}
