"""The `metal-plugin cache` command, which shows and clears the disk cache."""

import argparse
import json
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from metal_plugin.disk_store.contents import Model, clear, list_models
from metal_plugin.disk_store.folder import UnusableFolder, default_folder
from metal_plugin.log import printable

FORMAT_VERSION = 1  # Raise this when a documented key is removed, or changes its meaning.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    clearing = parser.add_subparsers(dest="action").add_parser(
        "clear", help="delete the entries of one model, or of all"
    )
    clearing.add_argument("model", nargs="?", help="a name or an id that the list shows")
    # With a default of its own, `clear` would forget a flag that came before it.
    for each, default in ((parser, None), (clearing, argparse.SUPPRESS)):
        each.add_argument(
            "--folder",
            type=_parse_folder,
            default=default,
            help="the server's folder, if it has one",
        )
        each.add_argument("--json", action="store_true", default=default, help="print JSON")


def run(options: argparse.Namespace) -> int:
    """Show or clear the cache, and return the exit status."""
    folder, clearing = options.folder or default_folder(), options.action == "clear"
    try:
        models = clear(folder, options.model) if clearing else list_models(folder)
    except UnusableFolder as error:
        return _fail(str(error))
    except OSError as error:
        verb = "clear" if clearing else "read"
        return _fail(f"Could not {verb} the disk cache in {folder}: {error.strerror}.")
    if clearing and options.model is not None and not models:
        return _fail(
            f"The disk cache in {folder} has nothing of {options.model!r}. "
            "`metal-plugin cache` lists the names and ids."
        )
    if options.json:
        print(json.dumps(_as_json(folder, models), indent=2))
    elif clearing:
        print(f"Deleted {_total(models)} from {folder}.")
    else:
        print(f"The disk cache in {folder} holds {_total(models)}.")
        if models:
            print(f"\n{'Id':<18}{'Entries':>9}{'Size':>12}  {'Last use':<18}Model")
            print(*map(_as_line, models), sep="\n")
    return 0


def _parse_folder(text: str) -> Path:
    folder = Path(text).expanduser()
    if not text or not folder.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return folder


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 1


def _as_json(folder: Path, models: list[Model]) -> dict[str, object]:
    rows = [
        {
            "id": model.id,
            "name": model.name,
            "entries": model.entries,
            "bytes": model.size,
            "last_use": datetime.fromtimestamp(model.used // 10**9, UTC).isoformat(),
        }
        for model in models
    ]
    return {"format_version": FORMAT_VERSION, "folder": str(folder), "models": rows}


def _as_line(model: Model) -> str:
    name = "(unfinished, damaged or of another release)" if model.name is None else model.name
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(model.used // 10**9))
    return (
        f"{model.id:<18}{model.entries:>9,}{as_size(model.size):>12}  {used:<18}{printable(name)}"
    )


def _total(models: list[Model]) -> str:
    entries, size = sum(model.entries for model in models), sum(model.size for model in models)
    return f"{entries:,} {'entry' if entries == 1 else 'entries'} ({as_size(size)})"


def as_size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
