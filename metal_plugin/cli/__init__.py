"""The `metal-plugin` command."""

import argparse
import sys

from metal_plugin.cli import bench, cache
from metal_plugin.cli.mac_report import command as mac_report


def main(arguments: list[str] | None = None) -> None:
    """Run the subcommand that `arguments` names, or that the command line names, and exit."""
    parser = argparse.ArgumentParser(prog="metal-plugin", description="Tools for vLLM on a Mac.")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser(
        "doctor", help="check the install and the shaders, and plan a model's memory"
    )
    doctor.add_argument("model", nargs="?", help="a Hugging Face id or a folder")
    doctor.add_argument(
        "--mac", type=_parse_gigabytes, metavar="SIZE", help="plan for a Mac of, say, 16GB"
    )
    doctor.add_argument(
        "--tuning",
        choices=("redo", "skip"),
        help="have the model's next start time its kernels again, or keep the defaults untimed",
    )
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    bench.add_arguments(
        commands.add_parser(
            "bench", help="time a model against mlx-lm and other servers", allow_abbrev=False
        )
    )
    cache.add_arguments(commands.add_parser("cache", help="show or clear the disk cache"))
    mac_report.add_arguments(
        commands.add_parser(
            "report", help="run the checks that need a Mac, and write a report for an issue"
        )
    )
    arguments = sys.argv[1:] if arguments is None else arguments
    options, unknown = parser.parse_known_args(arguments)
    if options.command == "bench":
        sys.exit(bench.run(options, unknown, arguments))
    if unknown:
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.command == "cache":
        sys.exit(cache.run(options))
    if options.command == "report":
        sys.exit(mac_report.run(options))
    if options.mac and not options.model:
        doctor.error("--mac needs a model to plan for")
    if options.tuning and (options.mac or not options.model):
        doctor.error("--tuning needs a model, and is for this Mac, so it cannot go with --mac")

    from metal_plugin.cli.doctor import run

    sys.exit(run(options.model, options.mac, options.json, options.tuning))


def _parse_gigabytes(text: str) -> int:
    """Parse a Mac's memory, such as "16", "16GB" or "16GiB", as a number of gigabytes."""
    number = text.upper().removesuffix("B").removesuffix("I").removesuffix("G").strip()
    if not number.isdecimal() or int(number) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a Mac's memory, such as 8GB or 64GB")
    return int(number)
