import re

import pytest

from metal_plugin.memory.device import GIB, Device
from metal_plugin.memory.plan import Needs, plan_memory

MAC_16 = Device("M2", free=10 * GIB, working_set=11 * GIB, max_buffer=8 * GIB)
MAC_128 = Device("M4 Max", free=110 * GIB, working_set=96 * GIB, max_buffer=72 * GIB)
QWEN_4B = Needs(weights=int(2.1 * GIB), activations=GIB, context=36 * GIB, gathered=2 * GIB)
SMALL = Needs(weights=GIB // 4, activations=GIB // 4, context=GIB // 8, gathered=GIB // 64)


def test_with_no_flags_it_stays_within_what_is_free():
    assert plan_memory(MAC_16, QWEN_4B, None, None).total == pytest.approx(9 * GIB, rel=1e-6)


def test_a_small_model_leaves_the_machine_alone():
    assert plan_memory(MAC_128, SMALL, None, None).pool == GIB


@pytest.mark.parametrize("device", [MAC_16, MAC_128])
@pytest.mark.parametrize("needs", [QWEN_4B, SMALL])
def test_utilization_is_a_share_of_the_working_set(device, needs):
    total = plan_memory(device, needs, 0.5, None).total
    assert total == pytest.approx(device.working_set / 2, rel=1e-6)


def test_a_pool_that_is_too_large_is_refused_with_one_that_fits():
    with pytest.raises(ValueError, match="--kv-cache-memory-bytes") as refusal:
        plan_memory(MAC_16, QWEN_4B, None, 16 * GIB)
    advice = int(re.search(r"up to (\d+)", str(refusal.value))[1])
    plan = plan_memory(MAC_16, QWEN_4B, 0.1, advice)
    assert plan.pool == advice
    assert 0 <= MAC_16.working_set - plan.total < 10


@pytest.mark.parametrize(
    ("weights", "utilization", "message"),
    [(12, None, "does not fit"), (9, None, "Close other apps"), (4, 0.3, "0.3 allows.*Raise")],
)
def test_no_room_names_the_cause(weights, utilization, message):
    with pytest.raises(ValueError, match=message):
        plan_memory(MAC_16, Needs(weights * GIB, GIB, GIB, 0), utilization, None)
