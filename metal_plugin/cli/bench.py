"""`metal-plugin bench`. It finds what it can wrong before it imports MLX and vLLM."""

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
from metal_plugin.platform.checks import check_install

_SIZED_BY = {"streams": ["batch"], "context": ["long", "agent"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag after the model goes to vLLM's engine, such as --dtype float16."
    names, add = list(standard_workloads()), parser.add_argument
    add("model", help="a Hugging Face id or a folder")
    usual = [name for name, workload in standard_workloads().items() if not workload.text]
    meaning = "default: all but copy and prose, which are for --speculative-config"
    add("--workloads", nargs="+", choices=names, default=usual, help=meaning)
    for flag, meaning, default in (
        ("--rounds", "timed rounds, after one to warm up", ROUNDS),
        ("--max-tokens", "tokens in each reply", MAX_TOKENS),
        ("--streams", "streams in `batch`", STREAMS),
        ("--context", "tokens in the prompt of `long`. `agent` starts from a quarter", CONTEXT),
    ):
        add(flag, type=_positive, metavar="N", help=f"{meaning} (default: {default})")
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
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        workloads = _workloads(options)
        _check_ready(options.output)
        with redirect_stdout(sys.stderr):  # where vLLM logs
            from metal_plugin.bench.chart import save_chart
            from metal_plugin.bench.rounds import run_bench

            rounds = options.rounds or ROUNDS
            results = run_bench(options.model, workloads, rounds, engine_flags, options.against)
    except (ValueError, OSError, RuntimeError) as error:
        # pydantic wraps the errors of vLLM's config.
        first = error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": str(error)}
        cause = [*map(str, first["loc"]), str(first["msg"]).removeprefix("Value error, ")]
        return ": ".join(["metal-plugin bench", *cause])
    results = {"command": shlex.join(["metal-plugin", *arguments])} | results
    print(as_table(results))
    (options.output / "bench.json").write_text(json.dumps(results, indent=2) + "\n")
    save_chart(results, options.output / "bench.svg")
    print(f"Wrote bench.json and bench.svg in {options.output}", file=sys.stderr)
    sides = (side for each in results["workloads"].values() for side in each["sides"].values())
    return "A server failed. Its log may say why." if any("failed" in s for s in sides) else 0


def _workloads(options: argparse.Namespace) -> list[Workload]:
    sizes = {name: size for name in ("max_tokens", *_SIZED_BY) if (size := getattr(options, name))}
    for name, users in _SIZED_BY.items():
        if name in sizes and not set(users) & set(options.workloads):
            raise ValueError(f"--{name} needs {' or '.join(users)} among --workloads.")
    return [each for name, each in standard_workloads(**sizes).items() if name in options.workloads]


def _check_ready(output: Path) -> None:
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


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
