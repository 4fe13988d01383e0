import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
from huggingface_hub import constants

from metal_plugin import cli
from metal_plugin.memory.claims import MemoryClaim
from metal_plugin.memory.device import GIB, typical_mac
from tests.gateway.disk import write_model
from tests.gateway.support import environment
from tests.support.real_shapes import MODELS

LARGE = MODELS["Qwen3.5-27B"][0]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    variables = environment(tmp_path, VLLM_LOGGING_LEVEL="INFO")
    with mock.patch.dict(os.environ, variables, clear=True):
        yield tmp_path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, arguments)))
        return stop.value.code, *capsys.readouterr()

    return run


def write_config(home, text):
    (file := home / ".config/metal-plugin/config.toml").parent.mkdir(parents=True)
    file.write_text(text)


def test_with_no_models_it_says_how_to_get_one(run):
    code, output, _ = run("list")
    assert code == 0 and "hf download" in output


def test_a_broken_config_file_is_one_line(home, run):
    write_config(home, "version = 1\ndefault")
    code, output, errors = run("list")
    assert (code, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith("error: ") and "not valid TOML" in errors


@pytest.mark.slow
def test_the_context_is_the_doctors_whatever_else_is_loaded(home, run):
    folder = write_model(home / ".lmstudio/models/org/large", **LARGE)
    mac = typical_mac(32)
    with (
        mock.patch("metal_plugin.cli.planning.read_device", lambda: mac),
        mock.patch("metal_plugin.memory.device.read_device", lambda: mac),
    ):
        output = run("doctor", folder, "--json")[1]
        expected = json.loads(output[output.index("{\n") :])["plan"]["context"]
        assert 0 < expected < 262144
        MemoryClaim("other").publish(10 * GIB, is_allocated=True)
        mac = replace(mac, free=mac.free - 10 * GIB)
        (row,) = json.loads(run("list", "--json")[1])["models"]
    assert (row["id"], row["path"], row["max_model_len"]) == ("org/large", str(folder), expected)


@pytest.mark.slow
def test_a_bad_model_does_not_stop_the_list(home, checkpoint):
    tiny = json.loads((checkpoint("qwen3") / "config.json").read_text())
    shelf = home / "shelf"
    write_model(shelf / "a-unknown", model_type="unheard_of")
    write_model(shelf / "b-typo", **tiny)
    write_model(shelf / "c-short", size=3 * GIB, **tiny)
    write_model(shelf / "d-plain", **tiny | {"max_position_embeddings": 2048})
    write_model(shelf / "e-draft", model_type="qwen3_5_mtp")
    write_config(
        home,
        'version = 1\n[aliases]\nshort = "c-short"\n[flags]\nb-typo = "--max-modle-len 5"\n'
        'short = "--max_model_len 256 --enable-auto-tool-choice"',
    )
    command = [sys.executable, "-m", "metal_plugin.cli", "list", "--models-dir", shelf]
    del os.environ["VLLM_LOGGING_LEVEL"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    table, failed, left_out = result.stdout.split("\n\n")
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["chat", "0.0", "MiB", "none", "a-unknown"],
        ["chat", "0.0", "MiB", "none", "b-typo"],
        ["chat", "3.00", "GiB", "256", "c-short", "(short)"],
        ["chat", "0.0", "MiB", "2,048", "d-plain"],
    ]
    assert "unheard_of" in failed and "--max-modle-len" in failed
    assert left_out == "Left out:\n  e-draft is a drafter.\n"
