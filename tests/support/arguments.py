"""The arguments that `vllm serve` would start with. Nothing is started."""

from unittest import mock

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from metal_plugin.log import logger


def serve_arguments(*words):
    """Also what the plugin logged, as `args.log`."""
    parser = FlexibleArgumentParser(prog="vllm")
    command = ["vllm", "serve", *map(str, words)]
    with mock.patch.object(logger, "handle") as handle, mock.patch("sys.argv", command):
        ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
        args = parser.parse_args()
    records = [call.args[0] for call in handle.call_args_list]
    args.log = "\n".join(f"{record.levelname} {record.getMessage()}" for record in records)
    return args
