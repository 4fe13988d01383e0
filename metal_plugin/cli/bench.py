"""The `metal-plugin bench` command.

Importing MLX and vLLM is slow, so it checks the flags and the installation first.
"""

import argparse
import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

from metal_plugin.backend import VARIABLE, is_active
from metal_plugin.bench.table import as_table
from metal_plugin.bench.workloads import (
    CONTEXT,
    MAX_TOKENS,
    ROUNDS,
    STREAMS,
    Workload,
    standard_workloads,
)
from metal_plugin.platform.install import check_install

# The workloads that each of these flags sizes. Passing one without its workloads is an error.
_SIZED_BY = {
    "max_tokens": [name for name, each in standard_workloads().items() if not each.edited],
    "streams": ["batch"],
    "context": ["long", "agent"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the benchmark's flags. The numeric ones stay None when the user leaves them out."""
    parser.epilog = "Any other flag after the model goes to vLLM's engine, such as --dtype float16."
    names, add = list(standard_workloads()), parser.add_argument
    add("model", help="a model, as `vllm serve` takes it")
    default_names = [name for name, workload in standard_workloads().items() if not workload.text]
    help_text = "default: all but edit, copy and prose, which show what drafts gain"
    add("--workloads", nargs="+", choices=names, default=default_names, help=help_text)
    for flag, help_text, default in (
        ("--rounds", "timed rounds, after one to warm up", ROUNDS),
        ("--max-tokens", "tokens in each reply but that of `edit`", MAX_TOKENS),
        ("--streams", "streams in `batch`", STREAMS),
        ("--context", "tokens in the prompt of `long`. `agent` starts from a quarter", CONTEXT),
    ):
        add(flag, type=_positive_int, metavar="N", help=f"{help_text} (default: {default})")
    add(
        "--against",
        action="append",
        default=[],
        metavar="URL",
        help="add an OpenAI-compatible server, or URL#NAME for one of its models (repeatable)",
    )
    add(
        "--output",
        type=Path,
        default="bench-results",
        metavar="FOLDER",
        help="for bench.json and bench.svg (default: %(default)s)",
    )


def run(options: argparse.Namespace, engine_flags: list[str], arguments: list[str]) -> int | str:
    """Run the benchmark, print its table, and save its JSON and its chart.

    `arguments` is the whole command line, which is recorded in the JSON. The result is meant for
    `sys.exit`: 0 on success, or else the error message.
    """
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        workloads = _select_workloads(options)
        _check_ready(options.output)
        with redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is kept for the table.
            from metal_plugin.bench.chart import save_chart
            from metal_plugin.bench.rounds import run_bench

            rounds = options.rounds or ROUNDS
            results = run_bench(
                options.model, workloads, rounds, engine_flags, options.against, server_drafts=True
            )
    except (ValueError, OSError, RuntimeError) as error:
        # An error in vLLM's config arrives wrapped by pydantic, and its first cause is reported.
        first = error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": str(error)}
        cause = [*map(str, first["loc"]), str(first["msg"]).removeprefix("Value error, ")]
        return ": ".join(["metal-plugin bench", *cause])
    saved = {"command": shlex.join(["metal-plugin", *arguments]), **results}
    print(as_table(results))
    (options.output / "bench.json").write_text(json.dumps(saved, indent=2) + "\n")
    save_chart(results, options.output / "bench.svg")
    print(f"Wrote bench.json and bench.svg in {options.output}", file=sys.stderr)
    sides = (side for each in results["workloads"].values() for side in each["sides"].values())
    return "A server failed. Its log may say why." if any("failed" in s for s in sides) else 0


def _select_workloads(options: argparse.Namespace) -> list[Workload]:
    """Return the workloads that `--workloads` names, in the sizes that the other flags give."""
    sizes = {name: size for name in _SIZED_BY if (size := getattr(options, name))}
    for flag, sized in _SIZED_BY.items():
        if flag in sizes and not set(sized) & set(options.workloads):
            flag = flag.replace("_", "-")
            raise ValueError(f"--{flag} needs {' or '.join(sized)} among --workloads.")
    return [each for name, each in standard_workloads(**sizes).items() if name in options.workloads]


def _check_ready(output: Path) -> None:
    """Raise now if the benchmark could not run, or could not save its results in `output`."""
    if not is_active():
        raise ValueError(f"The plugin is off. Set {VARIABLE} to metal on a Mac, or to portable.")
    if find_spec("matplotlib") is None:
        raise ValueError("The chart needs matplotlib. Run: pip install 'metal-plugin[bench]'")
    check_install()
    try:
        output.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=output).close()
    except OSError as error:
        raise ValueError(f"Cannot write in {output} ({error}). Choose another --output.") from None


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
