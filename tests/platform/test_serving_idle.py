"""The idle middleware against a fake engine, whose every call takes a random time."""

import asyncio
import random
from argparse import Namespace
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
from fastapi import FastAPI, Request
from prometheus_client import REGISTRY
from vllm import EngineArgs
from vllm.entrypoints.launchers import run_batch
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from metal_plugin.platform.serving import idle_release
from metal_plugin.platform.serving.idle import Idle
from metal_plugin.platform.serving.idle_release import State
from tests.support.arguments import serve_arguments

KEY = {"Authorization": "Bearer key"}


class FakeEngine:
    """Notes in `faults` whatever would give a real engine a wrong answer, or end it."""

    errored = False

    def __init__(self, seed):
        self.random, self.calls, self.faults = random.Random(seed), Counter(), []
        self.pauser = self.obstacle = None
        self.is_released = self.is_reserved = self.has_cache = False
        self.num_unfinished = 0
        self.may_load = asyncio.Event()
        self.may_load.set()

    async def delay(self):
        await asyncio.sleep(self.random.choice([0, 0, 0.001]))

    def expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def get_num_unfinished_requests(self):
        return self.num_unfinished

    async def is_sleeping(self):
        await self.delay()
        return self.pauser is not None

    async def pause_generation(self, mode, clear_cache):
        await self.delay()
        self.expect(mode == "keep" and self.pauser is None, "a pause upon the user's")
        self.pauser = "idle"
        await self.delay()

    async def resume_generation(self):
        await self.delay()
        self.expect(self.pauser == "idle", "the user's sleep was ended")
        self.pauser = None

    async def reset_prefix_cache(self, reset_connector):
        await self.delay()
        self.expect(not reset_connector, "the disk cache was deleted")
        self.has_cache = False
        return True

    reset_mm_cache = reset_encoder_cache = delay

    async def collective_rpc(self, method):
        await self.delay()
        self.calls[method] += 1
        result = None
        if method == "release_memory":
            self.expect(not (self.has_cache or self.num_unfinished), "a release under a request")
            self.is_released = True
        elif method == "reserve_memory":
            result, self.is_reserved = self.obstacle, self.is_released and not self.obstacle
        elif method == "restore_memory":
            await self.may_load.wait()
            if self.is_reserved:
                self.is_released = self.is_reserved = False
        else:
            result = self.is_released
        await self.delay()
        return [result]

    async def generate(self):
        await self.delay()
        self.num_unfinished += 1
        try:
            while self.pauser or self.is_reserved:
                await asyncio.sleep(0.001)
            self.expect(not self.is_released, "a step with no memory")
            self.has_cache = True
            await self.delay()
        finally:
            self.num_unfinished -= 1


@asynccontextmanager
async def served(seconds, seed=0):
    app, engine = FastAPI(), FakeEngine(seed)
    app.state.engine_client = engine
    app.state.args = Namespace(additional_config={"idle_seconds": seconds})
    app.state.openai_serving_responses = responses = SimpleNamespace(background_tasks={})

    @app.post("/v1/completions")
    @app.post("/v1/messages")
    async def complete(body: dict):
        await engine.generate()

    @app.post("/sleep")
    async def sleep():
        await engine.delay()
        engine.expect(engine.pauser != "idle", "the user's sleep met the release's pause")
        engine.pauser, engine.is_released, engine.is_reserved = "user", False, False

    @app.post("/wake_up")
    async def wake_up():
        engine.pauser = None

    @app.get("/is_sleeping")
    async def is_sleeping():
        return await engine.is_sleeping()

    @app.get("/health")
    @app.get("/v1/models")
    @app.post("/tokenize")
    @app.post("/v1/messages/count_tokens")
    @app.post("/v1/responses/1/cancel")
    async def answer(request: Request):
        await request.body()

    app.add_middleware(AuthenticationMiddleware, tokens=["key"])
    app.add_middleware(Idle)
    events, sent = asyncio.Queue(), asyncio.Queue()
    lifespan = asyncio.create_task(app({"type": "lifespan"}, events.get, sent.put))
    await events.put({"type": "lifespan.startup"})
    await sent.get()
    options = {"transport": httpx.ASGITransport(app), "base_url": "http://test", "headers": KEY}
    async with httpx.AsyncClient(**options) as client, asyncio.timeout(30):
        yield client, engine, responses
    await events.put({"type": "lifespan.shutdown"})
    await lifespan
    assert not engine.faults


def state():
    values = {x: REGISTRY.get_sample_value("metal_idle_state", {"state": x}) for x in State}
    (current,) = (name for name, value in values.items() if value)
    return current


async def reach(wanted):
    while state() != wanted:
        await asyncio.sleep(0.001)


def complete(client, path="/v1/completions", **options):
    return client.post(path, json={"prompt": "a"}, **options)


@pytest.mark.parametrize("seed", range(3))
def test_no_request_is_lost_at_either_edge(seed):
    async def main():
        async with served(0.002, seed) as (client, engine, _):
            met = Counter()

            async def request():
                await asyncio.sleep(engine.random.uniform(0, 0.004))
                met[state()] += 1
                task = asyncio.create_task(complete(client))
                if engine.random.random() < 0.2:  # This client gives up.
                    await engine.delay()
                    task.cancel()
                    await asyncio.wait([task])
                else:
                    assert (await task).status_code == 200

            async def nap():
                await asyncio.sleep(engine.random.uniform(0, 0.004))
                assert (await client.get("/is_sleeping")).json() is False
                await client.post("/sleep")
                await asyncio.sleep(0.004)
                assert (await client.get("/is_sleeping")).json() is True
                await client.post("/wake_up")

            for turn in range(30):
                while state() not in ([State.RELEASING] * (turn % 2) + [State.RELEASED]):
                    await asyncio.sleep(0)
                naps = [] if turn % 5 else [nap()]
                await asyncio.gather(request(), request(), request(), *naps)
            await reach(State.RELEASED)
            assert met[State.RELEASING] and met[State.RELEASED] and engine.calls["restore_memory"]

    asyncio.run(main())


def test_only_a_request_for_the_model_wakes_it_or_keeps_it_awake():
    async def others(client):
        for path in ("/health", "/v1/models", "/is_sleeping"):
            assert (await client.get(path)).status_code == 200
        for path in ("/tokenize", "/v1/messages/count_tokens"):
            assert (await complete(client, path)).status_code == 200
        assert (await client.post("/v1/responses/1/cancel")).status_code == 200
        assert (await complete(client, "/v1/unknown")).status_code == 404
        assert (await complete(client, headers={"Authorization": "Bearer x"})).status_code == 401

    async def main():
        async with served(0.1) as (client, engine, _):
            while state() != State.RELEASED:
                await others(client)
            await others(client)
            assert state() == State.RELEASED and not engine.calls["reserve_memory"]
            engine.may_load.clear()
            request = asyncio.create_task(complete(client))
            while not engine.num_unfinished:  # It goes on, so a stream would have started.
                await asyncio.sleep(0.001)
            assert state() == State.WAKING
            engine.may_load.set()
            assert (await request).status_code == 200

    asyncio.run(main())


def test_background_work_keeps_it_awake():
    async def main():
        async with served(0.005) as (client, engine, responses):
            for tasks, num_unfinished in (({"id": None}, 0), ({}, 1)):
                responses.background_tasks, engine.num_unfinished = tasks, num_unfinished
                await asyncio.sleep(0.05)
                assert (await client.post("/v1/idle/release")).status_code == 409
            assert not engine.calls["release_memory"]
            engine.num_unfinished = 0
            await reach(State.RELEASED)

    asyncio.run(main())


def test_a_plan_that_does_not_fit_is_a_503_and_the_next_request_tries_again():
    async def main():
        async with served(1000) as (client, engine, _):
            assert (await client.post("/v1/idle/release", headers={"Authorization": ""})).is_error
            assert (await client.post("/v1/idle/release")).json() == {"state": "released"}
            engine.obstacle = ["insufficient_memory", "No room."]
            for path in ("/v1/completions", "/v1/messages"):
                response = await complete(client, path)
                error = response.json()["error"]
                assert [response.status_code, error["code"], error["message"]] == [
                    503,
                    *engine.obstacle,
                ]
            assert response.json()["type"] == "error" and state() == State.RELEASED
            engine.obstacle = None
            assert (await complete(client)).status_code == 200

    asyncio.run(main())


def test_memory_pressure_releases_early(monkeypatch):
    monkeypatch.setattr(idle_release, "PRESSED_SECONDS", 0.01)
    monkeypatch.setattr(idle_release, "_MAX_TICK", 0.005)
    monkeypatch.setattr("metal_plugin.memory.pressure._LOW", 0)

    async def main():
        async with served(1000):
            await asyncio.sleep(0.05)
            assert state() == State.AWAKE
            monkeypatch.setattr("metal_plugin.memory.pressure.macos_pressure_level", lambda: 2)
            await reach(State.RELEASED)

    asyncio.run(main())


def idle_flag(seconds="5"):
    return "--additional-config", f'{{"idle_seconds": {seconds}}}'


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        *((idle_flag(value), "seconds above 0") for value in ("0", "true", '"5"', "NaN")),
        ((*idle_flag(), "-pp", 2), "idle_seconds.*--pipeline-parallel-size 2"),
        ((*idle_flag(), "--api-server-count", 2), "idle_seconds.*--api-server-count"),
    ],
)
def test_what_cannot_work_is_refused_by_name(checkpoint, flags, named):
    with pytest.raises((ValueError, SystemExit), match=named):
        args = serve_arguments(checkpoint("llama"), "--skip-tokenizer-init", *flags)
        EngineArgs.from_cli_args(args).create_engine_config()


def test_an_engine_with_no_server_refuses_it(checkpoint):
    options = {"skip_tokenizer_init": True, "additional_config": {"idle_seconds": 5}}
    with pytest.raises(ValueError, match=r"idle_seconds.*vllm\.LLM"):
        EngineArgs(str(checkpoint("llama")), **options).create_engine_config()


def test_only_an_http_server_drafts_by_default_and_watches_for_idleness(checkpoint):
    words = ["vllm", "--model", str(checkpoint("llama")), "--skip-tokenizer-init", *idle_flag()]
    ours = {"auto_draft", "metal_plugin_idle_watched"}
    with mock.patch("sys.argv", [*words, "-i", "in", "-o", "out"]):
        assert not ours & run_batch.parse_args().additional_config.keys()
    with (
        mock.patch("sys.argv", words),
        mock.patch.object(entry, "run_server", mock.Mock()) as run_server,
        mock.patch("uvloop.run"),
        mock.patch.dict("os.environ"),
    ):
        entry.main()
    assert ours <= run_server.call_args.args[0].additional_config.keys()
