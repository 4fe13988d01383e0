"""What the front of `metal-plugin serve` costs: its start, its memory, its delay and throughput.

Requests go in turn through the front, and straight to the socket of the same child. With no MODEL
(a folder) that is a tiny random one, whose fast tokens make the front's share as large as it gets.

Run from the repository's root: python -m benchmarks.gateway [MODEL]
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import psutil
import uvloop

from tests.gateway.real_models import save_chat_model
from tests.gateway.support import flag_of, front

STARTS, PAIRS, ROUNDS, STREAMS, TOKENS = 5, 200, 12, 16, 64
AGENT_BYTES = 400_000  # The body of a prompt of about 100,000 tokens.
MAX_START, MAX_MEGABYTES, MAX_DELAY, MIN_THROUGHPUT = 2.0, 150, 2.0, 0.98


def body(max_tokens, padding=0):
    fields = {"prompt": [5, 6, 7], "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
    return json.dumps(fields | {"temperature": 0, "user": "a line of code.\n" * (padding // 17)})


async def complete(session, data):
    """Return the seconds to the first token, once the stream has ended."""
    started, headers = time.perf_counter(), {"content-type": "application/json"}
    async with session.post("/v1/completions", data=data, headers=headers) as response:
        first = await response.content.readany()
        seconds = time.perf_counter() - started
        assert (first + await response.read()).endswith(b"[DONE]\n\n") and b"choices" in first
    return seconds


async def tokens_per_second(session):
    started = time.perf_counter()
    await asyncio.gather(*(complete(session, body(TOKENS)) for _ in range(STREAMS)))
    return STREAMS * TOKENS / (time.perf_counter() - started)


async def in_turn(sessions, measure, count):
    """Return `count` pairs of results, after a warm-up. Each side goes first in half of them."""
    pairs = []
    for index in range(count + 2):
        order = sessions if index % 2 else sessions[::-1]
        results = {session: await measure(session) for session in order}
        pairs.append([results[session] for session in sessions])
    return pairs[2:]


async def compare(served):
    (server,), process = served.servers().values(), psutil.Process(served.process.pid)
    socket = aiohttp.UnixConnector(flag_of(server, "--uds"))
    async with (
        aiohttp.ClientSession("http://child", connector=socket) as direct,
        aiohttp.ClientSession(served.url) as through,
    ):
        delays = []
        for padding in (0, AGENT_BYTES):
            data = body(1, padding).encode()
            pairs = await in_turn([direct, through], lambda s, data=data: complete(s, data), PAIRS)
            delays.append(1000 * median(ours - theirs for theirs, ours in pairs))
            alone = 1000 * median(theirs for theirs, _ in pairs)
            print(
                f"{delays[-1]:7.2f} ms  added to a first token of {alone:.1f} ms, {len(data):,} B"
            )
        before = sum(process.cpu_times()[:2])
        pairs = await in_turn([direct, through], tokens_per_second, ROUNDS)
        cpu = (sum(process.cpu_times()[:2]) - before) / ((ROUNDS + 2) * STREAMS * TOKENS)
    ratios = sorted(ours / theirs for theirs, ours in pairs)
    print(
        f"{median(ratios):7.3f}     of {median(theirs for theirs, _ in pairs):.0f} tokens/s at "
        f"{STREAMS} streams (rounds from {ratios[0]:.3f} to {ratios[-1]:.3f})"
    )
    print(f"{1e6 * cpu:7.0f} µs  of the front's CPU for a token")
    return max(delays), median(ratios)


def time_start(home):
    started = time.perf_counter()
    with front(home, "--models-dir=.", real=True) as served:
        served.http.get("/v1/models").raise_for_status()
        return time.perf_counter() - started


def main(model=None):
    with TemporaryDirectory() as folder:
        save_chat_model((home := Path(folder)) / "tiny", "llama")
        start = median(time_start(home) for _ in range(STARTS))
        print(f"{start:7.2f} s   from the command to the first answer")
        name = str(Path(model).absolute()) if model else "tiny"
        flags = "--additional-config.auto_draft=false"  # Drafts would vary the work of a round.
        flags += " --dtype=float32" * (sys.platform != "darwin")
        (home / "config.toml").write_text(f"version = 1\n[flags]\n{json.dumps(name)} = '{flags}'")
        with front(home, name, "--config=config.toml", real=True) as served:
            served.post("/gateway/load").raise_for_status()
            delay, throughput = uvloop.run(compare(served))
            megabytes = psutil.Process(served.process.pid).memory_info().rss / 1e6
            print(f"{megabytes:7.0f} MB  resident in the front")
    is_light = start < MAX_START and megabytes < MAX_MEGABYTES
    return 0 if is_light and delay < MAX_DELAY and throughput >= MIN_THROUGHPUT else "It missed."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
