"""The `metal-plugin` command."""

import argparse
import sys

from metal_plugin.cli import bench, cache, listing, serve, service
from metal_plugin.cli.mac_report import command as mac_report

# Each of these modules has `add_arguments(parser)` and `run(options)`, and imports nothing slow.
_COMMANDS = {
    "serve": (serve, "serve many models on one port"),
    "list": (listing, "show the models on the disk, and the context that this Mac gives each"),
    "service": (service, "have launchd run `serve` at login"),
    "cache": (cache, "show or clear the disk cache"),
    "report": (mac_report, "run the checks that need a Mac, and write a report for an issue"),
}


def main(arguments: list[str] | None = None) -> None:
    """Run the subcommand that `arguments` names, or that the command line names, and exit."""
    parser = argparse.ArgumentParser(prog="metal-plugin", description="Tools for vLLM on a Mac.")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser(
        "doctor", help="check the install and the shaders, and plan a model's memory"
    )
    doctor.add_argument("model", nargs="?", help="a model, as `vllm serve` takes it")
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
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary))
    commands.add_parser("launch", help="run a coding agent on a local model")
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["launch"]:  # It has its own parser, since argparse would drop the `--`.
        from metal_plugin.cli import launch

        sys.exit(launch.run(arguments[1:]))
    options, unknown = parser.parse_known_args(arguments)
    if options.command == "bench":
        sys.exit(bench.run(options, unknown, arguments))
    if unknown:
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.command in _COMMANDS:
        sys.exit(_COMMANDS[options.command][0].run(options))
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
