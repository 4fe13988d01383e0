"""Who holds memory and who makes room, with stand-in children."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from metal_plugin.gateway.catalog import Kind, Model
from metal_plugin.gateway.room import Room
from tests.gateway.support import MIB, budget_flags, fake_model, front, wait_for

pytestmark = pytest.mark.slow

BUDGET = 160 * MIB
# In MiB. A plan of 0 takes all that the front offers, as a large model's does.
PLANS = {"a": 100, "b": 100, "greedy": 0, "x": 50, "y": 50, "z": 50, "huge": 200}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name, plan in PLANS.items():
        fake_model(home / "models" / name, size=MIB, plan=plan * MIB)
    fake_model(home / "models/heavy", size=2 * BUDGET)
    fake_model(home / "models/elastic", size=MIB, plan=100 * MIB, least=30 * MIB)
    for kind in ("embedding", "reranking"):
        fake_model(home / "models" / kind, kind, size=10 * MIB, plan=0)
    with front(home, "--models-dir=models", *budget_flags(BUDGET)) as running:
        yield running
        assert "metal_plugin/gateway" not in running.log  # A traceback would name it.


@pytest.fixture
def served(running):
    """The front with every model asleep. At no time may the children have been over the budget."""
    assert running.post("/v1/idle/release").json() == {"state": "released"}
    yield running
    held = {}
    for event in running.events():
        if event["event"] in ("wake", "release"):
            held[event["pid"]] = event.get("size", 0)
            assert sum(held.values()) <= BUDGET


def awake(served):
    models = served.http.get("/gateway/status").json()["models"]
    return {model["id"] for model in models if model["state"] == "ready"}


def use(served, *names):
    for name in names:
        assert served.chat(name).json()["model"] == name


def test_a_chat_model_that_starts_first_leaves_room_for_an_embedder_and_a_reranker(served):
    use(served, "greedy", "embedding", "reranking")
    assert awake(served) == {"greedy", "embedding", "reranking"}
    assert served.status("greedy")["memory"] > 0.6 * BUDGET


def test_the_least_recently_used_makes_room_and_no_more_than_must(served):
    use(served, "x", "y", "z", "x", "a")
    assert awake(served) == {"x", "a"}
    use(served, "x", "a", "b")  # x is the older, but a must go anyway, and then x fits.
    assert awake(served) == {"x", "b"}


def test_a_second_chat_model_gives_up_spare_pool_to_stay_beside_the_first(served):
    use(served, "a", "elastic")
    assert awake(served) == {"a", "elastic"} and served.status("elastic")["memory"] == 30 * MIB


def test_a_busy_model_is_not_cut_off_and_a_small_one_passes_the_queue(served):
    use(served, "b", "embedding", "a")
    served.post("/v1/idle/release", "embedding")
    with ThreadPoolExecutor(1) as client:
        with served.stream("a", max_tokens=10**4, token_seconds=0.01) as stream:
            lines, waiting = stream.iter_lines(), client.submit(use, served, "b")
            served.wait_for_state("b", "waiting")
            use(served, "embedding")
            assert served.post("/v1/idle/release", "a").status_code == 409
            assert served.post("/tokenize", "b").is_success  # That needs no memory.
            assert all("error" not in next(lines) for _ in range(60)) and not waiting.done()
        waiting.result()
    assert awake(served) == {"b", "embedding"}


def test_a_client_that_does_not_read_keeps_no_model_busy(served):
    with served.stream("a", max_tokens=100, token="x" * 10**5) as stalled:
        use(served, "b")
        assert stalled.read().endswith(b"[DONE]\n\n")


def test_a_model_that_is_never_idle_still_gives_way(served):
    def keep_busy():
        while not done:
            assert served.chat("a", token_seconds=0.01).is_success

    done = False
    with ThreadPoolExecutor(4) as clients:
        busy = [clients.submit(keep_busy) for _ in range(4)]
        try:
            wait_for(lambda: served.status("a")["requests"]["running"] > 1)
            assert served.http.post("/v1/completions", json={"model": "b"}, timeout=20).is_success
        finally:
            done = True
        for each in busy:
            each.result()


def test_16_clients_that_choose_and_hang_up_at_random_lose_no_request(served):
    def client(seed):
        rng = random.Random(seed)
        for _ in range(8):
            with served.stream(
                rng.choice(["a", "b", "x", "embedding"]), token_seconds=0.003
            ) as reply:
                assert reply.is_success
                if rng.random() < 0.8:
                    assert reply.read().count(b"word") == 3

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(client, range(16)))
    wait_for(lambda: served.post("/v1/idle/release").is_success)


@pytest.mark.parametrize("code", ["insufficient_memory", "model_files_changed"])
def test_a_child_that_cannot_wake_is_started_again(served, code):
    use(served, "a", "b")
    before = served.status("a")["counters"]["generation_tokens"], len(served.events("a", "start"))
    (obstacle := served.home / "models/a/obstacle").write_text(code)
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(use, [served] * 4, "aaaa"))
    obstacle.unlink()
    after = served.status("a")["counters"]["generation_tokens"], len(served.events("a", "start"))
    assert after == (before[0] + 12, before[1] + 1)


def test_a_plan_over_the_budget_is_refused_and_evicts_nobody(served):
    use(served, "a")
    for response in map(served.chat, ("heavy", "huge", "huge")):
        assert response.status_code == 503 and "insufficient_memory" in response.text
        assert "--gpu-memory-utilization" in response.text and awake(served) == {"a"}
    assert [len(served.events(name, "start")) for name in ("heavy", "huge")] == [0, 1]


def test_only_a_few_children_stay_asleep(served):
    use(served, "x", "y", "z", "a", "b", "embedding")
    served.post("/v1/idle/release")
    wait_for(lambda: served.servers().keys() == {"z", "a", "b", "embedding"})


def test_the_reserve_is_for_the_named_or_for_one_small_model_of_each_kind():
    room = Room(working_set=1600, budget=1600, others=0, free=1600)
    sizes = [(Kind.CHAT, 900), (Kind.EMBEDDING, 10), (Kind.EMBEDDING, 50), (Kind.EMBEDDING, 800)]
    sizes += [(Kind.RERANKING, 20), (Kind.SPEECH, 30)]
    models = [Model("name", Path(), size, kind) for kind, size in sizes]
    assert room.reserve(models, are_named=False) == 150 + 120
    assert room.reserve(models, are_named=True) == 110 + 150 + 900 + 120 + 130
