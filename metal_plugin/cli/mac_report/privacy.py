"""Takes the names of the user, the machine and its files out of text that is to be published."""

import os
import pwd
import re
import socket
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# A source file of Python, of an installed package or of the plugin. The group is its module's path.
_SOURCE_FILE = re.compile(
    r'(?<=File ")[^"\n]*(?:/site-packages/|/python3\.\d+/|/(?=metal_plugin/|shim_torch/))'
    r'([\w/]+)\.py(?=")'
)
_URL = re.compile(r"\b\w+://[^\s'\"]+")
# A path may hold spaces, so it is taken to run on to a closing quote, a comma, a colon or the end
# of the line. That may lose a few words after it, which is the safer mistake.
_PATH = re.compile(r"(?:<path>|(?<![\w)\]])(?:~\w*|\.{1,2})?/(?=[^\s/]))(?:(?!['\"]\B|[,:] ).)*")
_ADDRESS = re.compile(
    r"\b(?!127\.0\.0\.1\b)\d{1,3}(?:\.\d{1,3}){3}\b"  # An IPv4 address other than loopback.
    r"|(?<![\w:])[0-9a-f]{4}:(?:[0-9a-f]{0,4}:){1,6}[0-9a-f]{1,4}(?![\w:])"  # An IPv6 address.
    r"|(?<=host=')[^']+"  # This is how urllib3 names a server that it cannot reach.
)


class Redactor:
    """Replaces names, paths, URLs and addresses with placeholders such as "<path>".

    `paths` are more paths to look for literally, whatever characters they hold.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        folders = [Path.home(), Path.cwd(), Path(tempfile.gettempdir()), Path(sys.prefix)]
        known = {*paths, *map(str, folders), *(str(folder.resolve()) for folder in folders)}
        self._paths = sorted(known - {"/"}, key=len, reverse=True)
        users = {Path.home().name, *(os.environ.get(name, "") for name in ("USER", "LOGNAME"))}
        with suppress(KeyError):  # A container's user may have no account.
            account = pwd.getpwuid(os.getuid())
            users |= {account.pw_name, account.pw_gecos.partition(",")[0]}
        host = socket.gethostname()
        self._names = {"<host>": _any_word({host, host.partition(".")[0]})}
        self._names["<user>"] = _any_word(users)

    def text(self, text: str) -> str:
        # A traceback keeps the names of its modules, which say nothing about this machine.
        text = _SOURCE_FILE.sub(lambda match: match[1].replace("/", "."), text)
        text = _URL.sub("<url>", text)
        for path in self._paths:
            text = text.replace(path, "<path>")
        text = _ADDRESS.sub("<host>", _PATH.sub("<path>", text))
        for placeholder, pattern in self._names.items():
            text = pattern.sub(placeholder, text)
        return text

    def tree(self, value: object) -> object:
        """Return a copy of a JSON value with each string redacted. Its keys are the plugin's."""
        if isinstance(value, dict):
            return {key: self.tree(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(inner) for inner in value]
        return self.text(value) if isinstance(value, str) else value


def _any_word(words: set[str]) -> re.Pattern[str]:
    """Return a pattern for any of `words`. It spares "M3 Max", whatever the user is called."""
    choices = "|".join(map(re.escape, sorted(words - {""}, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<![a-z0-9<])(?<!\bM\d )(?:{choices})(?![a-z0-9])", re.IGNORECASE)
