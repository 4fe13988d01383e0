"""`metal-plugin list`, which shows the models on the disk and the context that each would get."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from metal_plugin.backend import VARIABLE, is_active
from metal_plugin.cli import models
from metal_plugin.cli.cache import as_size
from metal_plugin.log import one_line, printable

if TYPE_CHECKING:
    from metal_plugin.gateway.catalog import Catalog, Model

FORMAT_VERSION = 1  # Raise this when a documented key is removed, or changes its meaning.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    """Print the list, and return the exit status. A model that cannot be served is no failure."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # Like `serve`, this plans with what is on the disk.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    if not is_active():
        os.environ[VARIABLE] = "portable"
    try:
        catalog = models.read_catalog(options)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for warning in catalog.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    if options.json:
        rows = [_as_json(model) for model in catalog.models.values()]
        listed = {"format_version": FORMAT_VERSION, "models": rows, "left_out": catalog.left_out}
        print(json.dumps(listed, indent=2))
    else:
        _print_table(catalog)
    return 0


def _context(model: "Model") -> tuple[int | None, str | None]:
    """Return the model's context, or why it cannot be served."""
    try:
        with redirect_stdout(sys.stderr):
            from metal_plugin.cli.planning import context_alone

            return context_alone(model.path, model.flags), None
    except Exception as error:  # A checkpoint can trip vLLM, transformers or mlx-lm in any way.
        return None, one_line(error) or repr(error)


def _as_json(model: "Model") -> dict[str, object]:
    context, error = _context(model)
    return {
        "id": model.id,
        "aliases": model.aliases,
        "kind": model.kind,
        "path": str(model.path),
        "size": model.size,
        "max_model_len": context,
        "error": error,
    }


def _print_table(catalog: "Catalog") -> None:
    """Print each row as soon as its model is planned, and then what is missing from the table."""
    notes = []
    if catalog.models:
        print(f"{'Kind':<15}{'Size':>11}{'Context':>10}  Model", flush=True)
    else:
        print("The disk has no models. Get one with `hf download OWNER/NAME`.")
    for model in catalog.models.values():
        context, error = _context(model)
        tokens = "none" if context is None else f"{context:,}"
        name = f"{model.id} ({', '.join(model.aliases)})" if model.aliases else model.id
        print(f"{model.kind:<15}{as_size(model.size):>11}{tokens:>10}  {name}", flush=True)
        notes += [f"{model.id}: {error}"] if error else []
    for title, lines in (("Cannot be served", notes), ("Left out", catalog.left_out.values())):
        if lines:
            print(f"\n{title}:", *map(printable, lines), sep="\n  ")
