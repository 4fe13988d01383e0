"""A request's JSON body, for reading and changing a few fields beside a long conversation."""

import json
from codecs import BOM_UTF8
from typing import Any

import msgspec


class Fields:
    """The fields of a JSON object. Each stays a view of the body's bytes until it is read."""

    def __init__(self, body: bytes) -> None:
        self._body: bytes | None = body
        self.raw = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=dict[str, msgspec.Raw])

    def get(self, name: str) -> Any:
        return json.loads(bytes(self.raw.get(name, b"null")))

    def set(self, name: str, value: object) -> None:
        self.raw[name], self._body = msgspec.Raw(json.dumps(value)), None

    def encode(self) -> bytes:
        """Return the body. If no field was set, that is the original, and not a copy."""
        return self._body or msgspec.json.encode(self.raw)
