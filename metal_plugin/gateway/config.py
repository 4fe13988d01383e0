"""Reads the optional config file: aliases, a default model and each model's vLLM flags."""

import os
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1
# The front sets these for its children, each of which is one HTTP server with one worker.
RESERVED_FLAGS = (
    *("--host", "--port", "--uds", "--api-key", "--root-path", "--ssl-"),
    *("--model", "--served-model-name", "--config", "--headless", "--grpc", "--api-server-count"),
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
    *("--allowed-origins", "--allowed-methods", "--allowed-headers", "--allow-credentials"),
    *("-tp", "-pp", "-dp"),
)
_SETTINGS = ("version", "default", "aliases", "flags")


@dataclass(frozen=True)
class Config:
    """The file's settings. Where it refers to a model by an alias, these have the model's id."""

    default: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def default_file() -> Path:
    folder = os.getenv("XDG_CONFIG_HOME") or "~/.config"
    return Path(folder, "metal-plugin", "config.toml").expanduser()


def read_config(file: Path | None = None) -> Config:
    """Read a file, or the default one if there is one. Any mistake is a ValueError of one line."""
    if file is None:
        return read_config(default_file()) if os.path.lexists(default_file()) else Config()
    try:
        return _parse(tomllib.loads(file.read_text("utf-8-sig")))
    except OSError as error:
        problem = f"It cannot be read ({error.strerror}). Check its path and its permissions."
    except UnicodeDecodeError:
        problem = "It is not UTF-8. Save it as plain text, in UTF-8."
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = (
            f"It is not valid TOML: {error}. Write each setting once, as "
            '"name" = "value", with straight quotes.'
        )
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"{file}: {problem}")


def is_usable_name(name: str) -> bool:
    """Return whether a model's name can stand in a terminal, and in its server's arguments."""
    return name.isprintable() and name == name.strip() and name[:1] not in ("", "-")


def _parse(saved: dict[str, Any]) -> Config:
    if "version" not in saved:
        raise ValueError(f"It has no version. Make its first line: version = {VERSION}")
    if repr(saved["version"]) != repr(VERSION):
        raise ValueError(
            f"Its version is {saved['version']!r}, and this release reads `version = {VERSION}`. "
            "Correct it, or upgrade metal-plugin."
        )
    for key in saved:
        if key not in _SETTINGS:
            raise ValueError(f"{key!r} is not a setting. The settings are {', '.join(_SETTINGS)}.")

    aliases = _table(saved, "aliases")
    for alias, model in aliases.items():
        if _name(model) in aliases:
            raise ValueError(f"The alias {alias!r} names the alias {model!r}. Give a model's id.")
    flags: dict[str, tuple[str, ...]] = {}
    for name, text in _table(saved, "flags").items():
        if (model := aliases.get(name, name)) in flags:
            raise ValueError(f"[flags] has two entries for {model!r}. Join them.")
        flags[model] = _split_flags(name, text)
    default = _name(saved["default"]) if "default" in saved else None
    return Config(default and aliases.get(default, default), aliases, flags)


def _table(saved: dict[str, Any], title: str) -> dict[str, str]:
    """Return a table whose keys are models' names, and whose values are text."""
    table = saved.get(title, {})
    if not isinstance(table, dict):
        raise ValueError(f"{title} is not a table. Write a line [{title}], and its entries below.")
    for name, value in table.items():
        if _name(name) == "default":
            raise ValueError(f"`default` is inside [{title}]. Move it above the first [table].")
        if not isinstance(value, str):  # TOML takes a bare name with a dot for another table.
            raise ValueError(
                f'The entry {name!r} of [{title}] is not text. Write "name" = "value", with the '
                "quotes on both sides."
            )
    return table


def _name(name: object) -> str:
    if not isinstance(name, str) or not is_usable_name(name):
        raise ValueError(f"{name!r} is not a model's name. `metal-plugin list` shows the names.")
    return name


def _split_flags(name: str, text: str) -> tuple[str, ...]:
    """Split flags as a shell would, and refuse those that belong to the front."""
    try:
        words = shlex.split(text.replace("\\\n", " ").replace("\N{NO-BREAK SPACE}", " "))
    except ValueError:
        raise ValueError(f"The flags of {name!r} have an unmatched quote. Close it.") from None
    for index, word in enumerate(words):
        # A Mac's editors turn two hyphens into a dash.
        is_dashed = word.startswith(("\N{EM DASH}", "\N{EN DASH}"))
        if is_dashed or "\0" in word or (index == 0 and not word.startswith("-")):
            raise ValueError(
                f"{word!r}, in the flags of {name!r}, is not a flag. Write them as for `vllm "
                "serve`, such as --max-model-len 32768, with plain hyphens."
            )
        flag = word.partition("=")[0].replace("_", "-")
        if flag in RESERVED_FLAGS or flag[:6] in RESERVED_FLAGS:
            raise ValueError(
                f"The flags of {name!r} have {flag!r}, which `metal-plugin serve` decides for "
                "every model. Remove it."
            )
    return tuple(f"{Path.home()}{word[1:]}" if word.startswith("~/") else word for word in words)
