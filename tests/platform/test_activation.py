import platform
import subprocess
import sys

import mlx.core as mx
import pytest

import metal_plugin
from metal_plugin.backend import VARIABLE
from metal_plugin.platform.install import check_install
from tests.support.server import environment, serve_command


@pytest.mark.parametrize(
    ("system", "machine", "setting", "active"),
    [
        ("darwin", "arm64", "", True),
        ("darwin", "arm64", "off", False),
        ("darwin", "x86_64", "", False),
        ("linux", "aarch64", "", False),
        ("linux", "x86_64", " Portable ", True),
        ("linux", "x86_64", "misspelt", True),  # so that our platform can say so
    ],
)
def test_activation(monkeypatch, system, machine, setting, active):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setenv(VARIABLE, setting)
    assert (metal_plugin.register() is not None) == active


def test_when_inactive_it_imports_nothing_heavy():
    program = """import sys, importlib.metadata as metadata
for group in ("vllm.platform_plugins", "vllm.general_plugins"):
    assert metadata.entry_points(group=group)["metal"].load()() is None
print(sorted({"mlx", "torch", "numpy", "vllm"} & set(sys.modules)))"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment("off")) == b"[]\n"
    )


@pytest.mark.parametrize(
    ("setting", "message"), [("gpu", "not a backend"), ("metal", "no Metal GPU")]
)
def test_a_backend_that_cannot_run_is_named(monkeypatch, setting, message):
    monkeypatch.setenv(VARIABLE, setting)
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    with pytest.raises((ValueError, RuntimeError), match=message):
        check_install()


def test_a_broken_mlx_ends_start_up(checkpoint, tmp_path):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx/__init__.py").write_text("raise ImportError('libmlx is damaged')")
    command, _ = serve_command(checkpoint("llama"), "--skip-tokenizer-init")
    env = environment("portable", PYTHONPATH=str(tmp_path))
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode != 0
    assert "metal-plugin cannot use MLX: ImportError('libmlx is damaged')" in done.stderr
