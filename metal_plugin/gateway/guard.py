"""ASGI middleware that checks the API key, and keeps other sites' pages out."""

import os
import socket
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from metal_plugin.gateway.replies import Refusal

# No site can point one of these names at this machine. The last two are those of containers.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, host: str) -> None:
        self.app = app
        self._key = os.fsencode(api_key or "")
        self._names = {*_LOCAL_NAMES, host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._check(scope["path"], Headers(scope=scope)):
            await refusal.as_response(scope["path"])(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> Refusal | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            message = f"A page of {origin} may not use this server. Call it from a program."
            return Refusal(HTTPStatus.FORBIDDEN, "foreign_origin", message)
        # A site can make its own name resolve to this machine, but it cannot know the key.
        if not self._key and not self._is_local(host):
            message = f"To reach this server by the name {host}, start it with --api-key."
            return Refusal(HTTPStatus.FORBIDDEN, "foreign_host", message)
        is_page = path == "/" or path.startswith("/static/")  # These files hold no data.
        if self._key and not is_page and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return Refusal(HTTPStatus.UNAUTHORIZED, "invalid_api_key", message)
        return None

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ip_address(name))
        except ValueError:
            return False

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(compare_digest(g.encode("latin-1"), self._key) for g in given)
