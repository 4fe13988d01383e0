"""Engines that share a machine plan around each other."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from metal_plugin.memory import grants
from metal_plugin.memory.claims import MemoryClaim
from metal_plugin.memory.device import GIB, typical_mac
from metal_plugin.memory.ledger import read_claims
from metal_plugin.memory.plan import Flags, plan_memory
from metal_plugin.worker.planning import plan_warnings
from tests.memory.test_plan import needs
from tests.support.engine import engine

MAC = typical_mac(36)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return tmp_path / "metal_plans"


def test_two_servers_that_start_together_divide_the_memory():
    claims, plans = [MemoryClaim("first"), MemoryClaim("second")], []
    for claim in claims:
        with claim.planning():
            device = claim.beside_others(MAC)
            plans.append(plan_memory(device, needs("Qwen3-4B"), Flags()))
            claim.publish(plans[-1].total, is_allocated=False)
    assert 2 * plans[0].total > MAC.working_set >= plans[0].total + plans[1].total
    assert "Other vLLM engines" in plan_warnings(plans[1], device)[-1]


def test_memory_that_was_allocated_before_the_start_is_not_taken_off_twice():
    MemoryClaim("first").publish(10 * GIB, is_allocated=True)
    assert MemoryClaim("second").beside_others(MAC) == replace(MAC, claimed=10 * GIB)


def test_memory_that_another_engine_frees_during_the_start_counts_as_free():
    (first := MemoryClaim("first")).publish(10 * GIB, is_allocated=True)
    second = MemoryClaim("second")
    first.withdraw()
    assert second.beside_others(MAC) == replace(MAC, free=MAC.free + 10 * GIB)


def test_the_workers_of_one_engine_ignore_each_other():
    MemoryClaim("same").publish(10 * GIB, is_allocated=False)
    assert MemoryClaim("same").beside_others(MAC) == MAC


@pytest.mark.parametrize("fault", ["ended", "version", "cut", "list", "total"])
def test_a_stale_or_damaged_claim_counts_for_nothing(folder, fault):
    MemoryClaim("first").publish(GIB, is_allocated=False)
    (file,) = folder.glob("*.json")
    saved = json.loads(file.read_text())
    if fault == "ended":
        with subprocess.Popen([sys.executable, "-c", ""]) as process:
            saved["claim"]["pid"] = process.pid
    saved["version"] += fault == "version"
    saved["claim"]["total"] = "much" if fault == "total" else GIB
    file.write_text({"cut": json.dumps(saved)[:30], "list": "[]"}.get(fault, json.dumps(saved)))
    assert MemoryClaim("second").beside_others(MAC) == MAC
    assert file.exists() == (fault != "ended")


@pytest.mark.parametrize(("seconds", "is_kept"), [(2.5, True), (-2.5, True), (-3600, False)])
def test_a_claim_outlives_a_clock_adjustment_but_not_its_process(folder, seconds, is_kept):
    MemoryClaim("first").publish(GIB, is_allocated=True)
    (file,) = folder.glob("*.json")
    saved = json.loads(file.read_text())
    saved["claim"]["started"] += seconds
    file.write_text(json.dumps(saved))
    assert MemoryClaim("second").beside_others(MAC).claimed == GIB * is_kept


def test_an_unusable_folder_does_not_stop_the_start(folder):
    folder.write_text("This is a file.")
    claim = MemoryClaim("first")
    with claim.planning():
        claim.publish(GIB, is_allocated=False)
    assert claim.beside_others(MAC) == MAC


def test_an_engine_claims_its_plan_while_it_is_awake(checkpoint, folder):
    def claimed():
        return [claim.total for claim in read_claims(folder).values()]

    with engine(checkpoint("llama"), enable_sleep_mode=True) as running:
        assert claimed() == [running.worker.plan.total]
        for wake in (running.llm.wake_up, running.core.resume_scheduler):
            running.llm.sleep()
            assert claimed() == []
            wake()
            running.check([[5, 6]])
            assert claimed() == [running.worker.plan.total]
    assert claimed() == []


@pytest.mark.slow
def test_a_fronts_smallest_grant_costs_pool_and_no_context(checkpoint, folder, monkeypatch):
    asked = {}

    def answer(**question):
        asked.update(question)
        return {"granted": asked["least"]} if "least" in asked else {"free": GIB, "claimed": 0}

    monkeypatch.setenv(grants.VARIABLE, "")
    monkeypatch.setattr(grants, "_ask", answer)
    with engine(checkpoint("qwen3_5"), max_model_len=None) as running:
        running.check([list(range(5, 100))])
        assert running.worker.model_config.max_model_len == 1024
        assert [claim.total for claim in read_claims(folder).values()] == [
            running.worker.plan.total
        ]
        assert running.worker.plan.total <= asked["least"] < asked["wanted"] <= GIB
