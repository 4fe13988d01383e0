"""The front's process: its port, its signals, and its start and end."""

import asyncio
import errno
import logging
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from metal_plugin.gateway.app import build_app
from metal_plugin.gateway.fleet import Fleet
from metal_plugin.gateway.replies import Refusal
from metal_plugin.network import is_loopback

logger = logging.getLogger(__name__)

NAME = "metal-plugin"  # Every response has this `Server` header, by which `launch` knows the front.
_OPEN_FILES = 4096  # A request takes two, and macOS allows 256 by default.


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # macOS lets a server on all addresses and one on the loopback address share a port.
        for other in ("", "localhost") if sys.platform == "darwin" else ():
            with socket.socket() as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((other, port))
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = (
                f"Port {port} is in use. Stop the program that has it, or pass another --port."
            )
            raise ValueError(problem) from None
        raise ValueError(f"Cannot listen: {error.strerror}. Check --host and --port.") from None


class Server(uvicorn.Server):
    def __init__(self, fleet: Fleet, api_key: str | None, host: str) -> None:
        config = uvicorn.Config(
            build_app(fleet, api_key, host),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[("server", NAME)],
            timeout_graceful_shutdown=25,
        )
        super().__init__(config)
        self._fleet, self._has_key, self._host = fleet, bool(api_key), host

    def run_until_signalled(self, listener: socket.socket) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, hard))
        # uvicorn raises a signal again once it has shut down, which must not end the process.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As `nohup` leaves it.
                signal.signal(number, lambda number, frame: setattr(self, "should_exit", True))
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup(sockets)
        self._announce(sockets[0].getsockname()[1])
        self._background = [*map(asyncio.create_task, (self._fleet.watch(), self._load_default()))]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the children first, so that each open request gets an error that says why."""
        logger.info("Shutting down.")
        await asyncio.gather(self._fleet.close(), super().shutdown(sockets))

    async def _load_default(self) -> None:
        catalog = self._fleet.catalog
        if catalog.named:
            with suppress(Refusal):  # The log has the cause.
                await self._fleet.load(self._fleet.slot(catalog.get(None)))

    def _announce(self, port: int) -> None:
        catalog = self._fleet.catalog
        for warning in catalog.warnings():
            logger.warning("%s", warning)
        if not (is_loopback(self._host) or self._has_key):
            logger.warning(
                "--host %r is open to the network with no API key, so anyone who can reach it can "
                "use the models. Pass --api-key KEY, or leave --host out.",
                self._host,
            )
        host = f"[{self._host}]" if ":" in self._host else self._host
        names = ", ".join(catalog.models) or "none yet. Get one with `hf download OWNER/NAME`."
        logger.info("Listening on http://%s:%d, which also has a page to try it.", host, port)
        logger.info("Models: %s", names)
