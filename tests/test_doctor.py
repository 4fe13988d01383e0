import json
import subprocess
import sys

import pytest

from metal_plugin import cli
from tests.support.backends import BACKENDS
from tests.support.real_shapes import MODELS
from tests.support.server import environment


def doctor(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(["doctor", *map(str, arguments)])
    return stop.value.code, capsys.readouterr()


@pytest.fixture(autouse=True)
def keep_the_log_level(monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # The doctor would silence later tests.


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Qwen3.5-27B"][0]))
    return tmp_path


def test_it_checks_the_shaders(capsys, monkeypatch):
    monkeypatch.setenv("METAL_PLUGIN_BACKEND", BACKENDS[-1])
    code, output = doctor(capsys, "--json")
    report = json.loads(output.out[output.out.index("{\n") :])
    assert code == 0
    assert BACKENDS[-1] in report["checks"]["install"]["detail"]
    assert ("match" in report["checks"]["shaders"]["detail"]) == (len(BACKENDS) > 1)


def test_it_draws_a_plan_for_another_mac_without_weights(capsys, config_only):
    code, output = doctor(capsys, config_only, "--mac", "48GB")
    assert code == 0
    (bar,) = (line for line in output.out.splitlines() if line.startswith("[#"))
    assert bar.count("#") == 25  # 14.1 of 36 GiB, in 64 columns
    assert bar.index("]") == 65
    assert "Contexts of up to" in output.out


@pytest.mark.parametrize(("size", "is_short"), [(24, True), (36, False)])
def test_it_warns_of_a_context_that_is_too_short_for_an_agent(capsys, config_only, size, is_short):
    code, output = doctor(capsys, config_only, "--mac", size)
    assert code == 0
    assert ("too short for a coding agent" in output.out) == is_short


def test_it_says_when_a_model_does_not_fit(capsys, config_only):
    code, output = doctor(capsys, config_only, "--mac", "16")
    assert code == 1
    assert "FAILED  plan: The model does not fit: its weights take 14." in output.out


@pytest.mark.parametrize("arguments", [["m", "--mac", "big"], ["--mac", "16GB"]])
def test_bad_arguments(capsys, arguments):
    code, output = doctor(capsys, *arguments)
    assert code == 2
    assert "--mac" in output.err.splitlines()[-1]


def test_it_reports_a_broken_mlx_as_json(tmp_path):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx/__init__.py").write_text("raise ImportError('libmlx is damaged')")
    command = [
        sys.executable,
        "-c",
        "from metal_plugin.cli import main; main()",
        "doctor",
        "--json",
    ]
    env = environment("off", PYTHONPATH=str(tmp_path))
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "libmlx is damaged" in json.loads(done.stdout)["checks"]["install"]["detail"]
