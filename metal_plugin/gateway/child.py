"""One `vllm serve` process, from its start to its end, and the front's connections to it."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from time import monotonic
from weakref import WeakSet

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from metal_plugin.gateway import keeper
from metal_plugin.gateway.command import environment
from metal_plugin.memory import grants

# These are the counters of the status route, by the names of their metrics.
COUNTERS = {
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:prompt_tokens_cached_total": "cached_tokens",
    "vllm:disk_cache_hit_tokens_total": "disk_cached_tokens",
}
ORIGIN = "http://child"
UNREACHABLE = (aiohttp.ClientError, TimeoutError)

# On macOS a socket's path has at most 103 bytes, and vLLM names its own sockets by a UUID.
_MAX_FOLDER_BYTES = 103 - 37
_POLL_SECONDS = 0.05
_CAUSE_SECONDS = 5  # A failed request waits this long for the child's last words.
_RECENT_SECONDS = 30  # An error that was logged earlier than this did not end the child.
_RELEASE_TIMEOUT, _QUERY_TIMEOUT = aiohttp.ClientTimeout(300), aiohttp.ClientTimeout(10)
# The front reads this far ahead of a client, so one that stalls does not keep a model busy.
_READ_AHEAD_BYTES = 2**24
# This finds the last line of a traceback, and the errors of argparse, pydantic and C++.
_ERROR = re.compile(
    r"(?:^|\] |\) )(?:[\w.]+(?:Error|Exception): |(?:vllm.*: )?error: |\s+Value error, "
    r"|libc\+\+abi: )(.+?)(?: \[type=\w+, .*)?$"
)
_CONSEQUENCE = re.compile("Engine core initialization failed|EngineCore encountered an issue")
_NO_MEMORY = "If you did not end it, the system may have run out of memory."

Answer = Callable[[dict[str, int]], Awaitable[dict[str, int]]]


class Child:
    def __init__(self, name: str, answer: Answer, on_change: Callable[[], None]) -> None:
        """`answer` gets the child's questions about memory, which memory/grants.py asks."""
        self.name, self._answer, self._on_change = name, answer, on_change
        self.group: int | None = None  # The id of the process group, which is the keeper's.
        self.max_model_len: int | None = None
        self.is_ready = self.is_ending = False
        self.was_stopped = False  # Whether the front ended it, as opposed to a failure.
        self.counters = Counter[str]()
        self.responses = WeakSet[aiohttp.ClientResponse]()  # These are being passed on.
        self._ending, self._ended = asyncio.Event(), asyncio.Event()
        self._last_error, self._last_error_time = "", 0.0
        self._was_killed, self._given_cause = False, ""
        self.logged_at = monotonic()

    async def run(self, command: Sequence[str]) -> None:
        """Start the server, and return once nothing is left of it."""
        try:
            folder = _private_folder()
            try:
                await self._run_in(folder, command)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        except OSError as error:
            self._given_cause = str(error)
        finally:
            self.is_ending = True
            self._ended.set()

    def stop(self) -> None:
        self.was_stopped |= not self.is_ending
        self.end()

    def give_up(self, cause: str) -> None:
        self._given_cause = cause
        self.end()

    def end(self) -> None:
        """Take no more requests, and have the keeper end whatever still runs."""
        if not self.is_ending:
            self.is_ending = True
            self._ending.set()
            asyncio.get_running_loop().call_soon(self._on_change)

    async def cause(self) -> str:
        """Return why a child that is ending has failed, as a sentence for the user."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), _CAUSE_SECONDS)
        cause = self._last_error
        if self._given_cause:
            cause = self._given_cause
        elif self._was_killed:
            cause = f"The server was killed. {_NO_MEMORY}"
        elif not cause or monotonic() > self._last_error_time + _RECENT_SECONDS:
            cause = f"Its engine ended with no error in the log. {_NO_MEMORY}"
        if not self.is_ready:
            return f"{self.name} could not start: {cause}"
        return f"{self.name} has crashed, and starts again with the next request: {cause}"

    async def is_healthy(self) -> bool:
        """Ask the server, and end one that has lost its engine or its socket."""
        try:
            if not self.is_ending:
                await self.get("/health")
        except aiohttp.ClientError:
            self.end()
        except TimeoutError:  # It is only busy.
            pass
        return not self.is_ending

    async def release(self) -> bool:
        """Have the server free its memory, and return False if it is busy."""
        async with self.session.post(
            f"{ORIGIN}/v1/idle/release", timeout=_RELEASE_TIMEOUT
        ) as reply:
            if reply.status != HTTPStatus.CONFLICT:
                reply.raise_for_status()
            return reply.ok

    async def read_counters(self) -> None:
        if not self.is_ready or self.is_ending:
            return
        with suppress(*UNREACHABLE):
            lines = (await self.get("/metrics")).splitlines()
            ours = "\n".join(line for line in lines if line.startswith(tuple(COUNTERS)))
            counters = Counter[str]()
            for family in text_string_to_metric_families(ours):
                for sample in family.samples:
                    counters[COUNTERS[sample.name]] += int(sample.value)
            self.counters |= counters  # An older reading may arrive after a newer one.

    async def get(self, path: str) -> str:
        async with self.session.get(ORIGIN + path, timeout=_QUERY_TIMEOUT) as reply:
            reply.raise_for_status()
            return await reply.text()

    async def _run_in(self, folder: Path, command: Sequence[str]) -> None:
        http, questions = str(folder / "http"), str(folder / "grants")
        self.session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(http, limit=0, keepalive_timeout=600),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            read_bufsize=_READ_AHEAD_BYTES,
        )
        listener = await asyncio.start_unix_server(self._answer_questions, questions)
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", keeper.__file__, str(folder), *command),
                f"--uds={http}",
                env=environment() | {grants.VARIABLE: questions, "VLLM_RPC_BASE_PATH": str(folder)},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
            self.group = process.pid
            await self._watch(process)
        finally:
            listener.close()
            for response in list(self.responses):  # A closed session would leave readers waiting.
                if not response.content.is_eof():
                    response.close()
            await self.session.close()

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        starting = asyncio.create_task(self._wait_until_ready(process.stdin))
        logging = asyncio.create_task(self._relay_log(process.stdout))
        logging.add_done_callback(lambda _: self.end())
        await self._ending.wait()
        starting.cancel()
        process.stdin.close()
        await logging
        with suppress(ProcessLookupError, PermissionError):  # The keeper itself may be killed.
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()

    async def _wait_until_ready(self, to_keeper: asyncio.StreamWriter) -> None:
        while not self.is_ready:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(*UNREACHABLE):
                served = json.loads(await self.get("/v1/models"))["data"][0]
                self.max_model_len, self.is_ready = served["max_model_len"], True
        to_keeper.write(b"ready")
        self._on_change()

    async def _relay_log(self, output: asyncio.StreamReader) -> None:
        has_ended = False
        while not output.at_eof():
            # A line may be too long for the reader, and the terminal may have closed.
            with suppress(ValueError, OSError):
                line = (await output.readline()).decode(errors="replace").rstrip()
                self.logged_at = monotonic()
                if line.startswith(keeper.ENDED):
                    has_ended = True
                elif (error := _ERROR.search(line)) and not _CONSEQUENCE.search(line):
                    self._last_error, self._last_error_time = error[1], monotonic()
                if line and "[ready.py:" not in line:  # That block names the private socket.
                    print(f"[{self.name}] {line}", file=sys.stderr)
        self._was_killed = not has_ended

    async def _answer_questions(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Answer one of the server's processes, which keeps the connection until it ends."""
        with suppress(OSError, asyncio.CancelledError):
            async for line in reader:
                writer.write(json.dumps(await self._answer(json.loads(line))).encode() + b"\n")
        writer.close()
        if self.is_ready:
            self.end()


def _private_folder() -> Path:
    """Make a folder for the sockets that only this user can enter, and whose path is short."""
    parent = tempfile.gettempdir()
    is_short = len(os.fsencode(parent)) + len("/metal-12345678") <= _MAX_FOLDER_BYTES
    return Path(tempfile.mkdtemp(prefix="metal-", dir=parent if is_short else "/tmp"))
