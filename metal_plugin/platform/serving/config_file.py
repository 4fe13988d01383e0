"""Keeps the settings of a `--config` file that vLLM drops, and names the mistakes in one.

vLLM's top-level parser turns the file into flags before a subcommand's parser sees anything. It
knows none of that parser's flags, so it drops every `false`. The file is therefore found through
`sys.argv`, and read here too.
"""

import sys
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from metal_plugin import upstream


def honour_config_file(parser: ArgumentParser) -> None:
    """Check the file now, before vLLM reads it, if `parser` is that of the running subcommand."""
    command = parser.prog.split()[1:]
    if not command or sys.argv[1 : 1 + len(command)] != command:
        return
    file = Path(sys.argv[sys.argv.index("--config") + 1]) if "--config" in sys.argv[:-1] else None
    settings = _read(file) if file else {}
    original_parse = parser.parse_known_args

    def parse_known_args(
        args: Sequence[str] | None = None, namespace: Namespace | None = None
    ) -> tuple[Namespace, list[str]]:
        assert args is not None  # argparse always hands a subcommand its arguments.
        try:
            dropped = [flag for item in settings.items() for flag in _restore(parser, *item)]
        except ValueError as error:
            sys.exit(f"error: In {file}, {error}")
        # The command line comes later, and so wins.
        parsed, unknown = original_parse([*dropped, *args], namespace)
        if getattr(parsed, "config", None):  # vLLM takes the flag away when it reads the file.
            sys.exit(f"error: vLLM reads the file only if you write: --config {parsed.config}")
        actions = upstream.actions_by_flag(parser)
        for key in (key for key, value in settings.items() if value is None):
            action = actions.get(_flag(key))  # vLLM passes an empty value on as the word "None".
            if action and getattr(parsed, action.dest) in ("None", ["None"], [None]):
                sys.exit(f"error: In {file}, {key} has no value. Give it one, or delete the line.")
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[assignment]


def _read(file: Path) -> dict[str, Any]:
    if file.suffix not in (".yaml", ".yml"):
        sys.exit(f"error: vLLM needs the name of {file} to end in .yaml or .yml. Rename it.")
    try:
        settings = yaml.safe_load(file.read_text())
    except (OSError, ValueError, yaml.YAMLError) as error:
        sys.exit(f"error: Cannot read {file} as YAML ({' '.join(str(error).split())}). Correct it.")
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        sys.exit(
            f"error: {file} has no settings. Write a line like `port: 8000` for each flag, or "
            "leave --config out."
        )
    return settings


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _restore(parser: ArgumentParser, key: str, value: object) -> list[str]:
    """Return the flags for a setting that vLLM has dropped, or raise if it cannot be honoured."""
    actions = upstream.actions_by_flag(parser)
    action = actions.get(_flag(key))
    is_dropped = value is False or value == []
    if action is None:
        if is_dropped and "." in key:
            raise ValueError(f"{key} would be lost. Write it nested under {key.split('.')[0]}.")
        if is_dropped:  # The parser itself reports any other.
            raise ValueError(f"{key!r} is not a flag. Correct it: see --help=all.")
    elif action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}. Make it true or false, with no quotes.")
        if not value:
            return _opposite(action, _flag(key))
    elif value is False:
        raise ValueError(f"{key} takes a value, and not false. Give it one, or delete the line.")
    elif is_dropped and action.default and action.dest != "middleware":  # That default is ours.
        action.default = []
    return []


def _opposite(action: Action, flag: str) -> list[str]:
    """Return the flag that undoes a switch. One that has none is off unless it is given."""
    if not isinstance(action, BooleanOptionalAction):
        return []

    def effect(option: str) -> object:
        action(ArgumentParser(), result := Namespace(), None, option)
        return getattr(result, action.dest)

    return [next(other for other in action.option_strings if effect(other) != effect(flag))]
