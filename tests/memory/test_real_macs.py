"""The plans of real models on Macs in daily use, with the Mac's facts injected."""

import functools
import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest
from vllm import EngineArgs

from metal_plugin import loader
from metal_plugin.backend import Backend
from metal_plugin.cache.defaults import fit_block_size
from metal_plugin.cache.specs import LAYOUT
from metal_plugin.cli import doctor
from metal_plugin.features import enabled_features
from metal_plugin.memory import device, macos
from metal_plugin.memory import system as system_memory
from metal_plugin.memory.device import GIB, typical_mac
from metal_plugin.options import PLAN_ONLY
from metal_plugin.platform.auto_draft import choose_drafts
from metal_plugin.worker import planning
from tests.support import dry, replay
from tests.support.real_shapes import MODELS

NAMES = [name for name in MODELS if name != "Kimi-K2"]
# These GiB are made up, in the proportions of `vm_stat` figures that owners have published: free,
# file-backed, anonymous, purgeable, wired and taken by the compressor.
IN_DAILY_USE = {
    16: (0.2, 3.6, 6.6, 0.2, 2.3, 3.3),
    24: (0.3, 6.0, 10.7, 0.3, 2.8, 4.2),
    36: (0.6, 10.5, 18.0, 0.6, 3.2, 3.7),
    64: (2.5, 22.0, 32.0, 1.0, 4.3, 3.2),
    128: (12.0, 55.0, 52.0, 2.0, 6.0, 3.0),
}


def vm_stat(size):
    free, files, anonymous, purgeable, wired, compressor = (
        int(gib * GIB) // 16384 for gib in IN_DAILY_USE[size]
    )
    lines = {
        "Pages free": free,
        "Pages active": (files + anonymous) // 2,
        "Pages inactive": (files + anonymous) // 2,
        "Pages speculative": 0,
        "Pages wired down": wired,
        "Pages purgeable": purgeable,
        '"Translation faults"': 2372711040,
        "Pages purged": 9876543,
        "File-backed pages": files,
        "Anonymous pages": anonymous,
        "Pages stored in compressor": 3 * compressor,
        "Pages occupied by compressor": compressor,
    }
    rows = (f"{name + ':':<30}{pages:>15}." for name, pages in lines.items())
    return "\n".join(["Mach Virtual Memory Statistics: (page size of 16384 bytes)", *rows])


@contextmanager
def on_a_mac(size):
    info = {
        "device_name": "Apple M4",
        "max_recommended_working_set_size": typical_mac(size).working_set,
        "max_buffer_length": typical_mac(size).max_buffer,
    }
    system = SimpleNamespace(total=size * GIB, available=int(0.45 * size * GIB))
    with (
        mock.patch.object(device, "sys", SimpleNamespace(platform="darwin")),
        mock.patch.object(device, "psutil", SimpleNamespace(virtual_memory=lambda: system)),
        mock.patch.object(system_memory, "sys", SimpleNamespace(platform="darwin")),
        mock.patch.object(system_memory, "psutil", SimpleNamespace(virtual_memory=lambda: system)),
        mock.patch.object(macos, "vm_stat", lambda: vm_stat(size)),
        mock.patch.object(mx, "device_info", lambda: info),
        mock.patch("metal_plugin.cli.planning.selected_backend", lambda: Backend.METAL),
    ):
        yield


@functools.cache
def model(name):
    return dry.served(MODELS[name][0])


@functools.cache
def block_peak(model, num_tokens):
    return replay.prefill_peak(model, num_tokens, wait_after_blocks=True)


def server_profile(name, vllm_config):
    """Return what a worker would measure on a GPU, with the replay in place of MLX's counter."""
    with (
        mock.patch.object(loader, "_block_peak", block_peak),
        mock.patch.object(mx, "default_device", lambda: mx.gpu),
    ):
        return loader.ModelLoader(vllm_config).measure_memory(model(name))


def engine_config(name, folder):
    (folder / "config.json").write_text(json.dumps(MODELS[name][0]))
    arguments = EngineArgs(str(folder), dtype="bfloat16", additional_config={PLAN_ONLY: True})
    return arguments.create_engine_config()


def server_plan(name, folder):
    vllm_config = engine_config(name, folder)
    profile = server_profile(name, vllm_config)
    assert choose_drafts(vllm_config, backend=Backend.METAL).method == "ngram"
    for feature in enabled_features(vllm_config):
        profile = feature.add_memory_needs(profile)
    vllm_config.cache_config.kv_cache_layout = LAYOUT
    fit_block_size(profile.layers, vllm_config)
    return asdict(planning.apply_plan(profile, Backend.METAL, device.read_device(), vllm_config)[0])


def doctor_plan(folder, mac):
    report = {"notes": []}
    doctor._plan(str(folder), mac, report)
    return report["plan"]


def total(plan):
    return plan["weights"] + plan["activations"] + plan["pool"]


def test_free_memory_is_what_macos_can_discard_or_compress():
    with on_a_mac(36):
        facts = device.read_device()
    assert facts.free / GIB == pytest.approx(0.6 + 10.5 + 0.6 + (18 - 0.6) * 2 / 3, abs=1e-3)
    assert facts.ram == 36 * GIB
    with pytest.raises(ValueError, match="vm_stat has no 'Anonymous pages:'"):
        macos.reclaimable_bytes(vm_stat(36).replace("Anonymous", "Other"))


@pytest.mark.parametrize(
    "result", [PermissionError(), subprocess.TimeoutExpired("vm_stat", 10), "Another format."]
)
def test_a_mac_starts_without_vm_stat(result):
    with (
        on_a_mac(36),
        mock.patch.object(macos, "vm_stat", side_effect=[result]),
        mock.patch.object(system_memory, "logger") as logger,
    ):
        assert device.read_device().free == int(0.45 * 36 * GIB)
    logger.warning.assert_called_once()


@pytest.mark.parametrize("size", IN_DAILY_USE)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * ("27B" not in x)) for x in NAMES]
)
def test_the_server_plans_as_the_doctor_does(tmp_path, record_property, name, size):
    with on_a_mac(size):
        try:
            served = server_plan(name, tmp_path)
        except ValueError as error:
            assert "does not fit" in str(error)
            for mac in (None, size):
                with pytest.raises(ValueError, match="does not fit"):
                    doctor_plan(tmp_path, mac)
            return
        here, imagined = doctor_plan(tmp_path, None), doctor_plan(tmp_path, size)
    contexts = [plan["context"] for plan in (served, here, imagined)]
    record_property("contexts of the server, the doctor and --mac", contexts)
    assert served == pytest.approx(here, rel=0.15)
    assert total(served) == pytest.approx(total(imagined), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("step", [128, 512, 2048])
@pytest.mark.parametrize("name", NAMES)
def test_activations_are_planned_as_metal_holds_them(tmp_path, record_property, name, step):
    vllm_config = engine_config(name, tmp_path)
    needs = planning._needs(server_profile(name, vllm_config), Backend.METAL, 1, vllm_config)
    planned, replayed = needs.activations(step, 1, step), replay.prefill_peak(model(name), step)
    record_property("MiB, planned and replayed", (planned >> 20, replayed >> 20))
    assert replayed <= planned <= replayed + 0.7 * GIB  # The plan also has room for logits.


def test_mlx_is_asked_to_keep_memory_wired_while_idle():
    assert 0 < int(os.environ["MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"]) <= 1000
