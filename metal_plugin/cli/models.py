"""The flags that say where the models and the config file are, which several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from metal_plugin.gateway.catalog import Catalog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models-dir",
        dest="models_dirs",
        type=_parse_path,
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of models, besides the usual places; may be repeated",
    )
    parser.add_argument(
        "--config",
        type=_parse_path,
        metavar="FILE",
        help="the config file (default: ~/.config/metal-plugin/config.toml, if it exists)",
    )


def read_catalog(options: argparse.Namespace, named: Sequence[str] = ()) -> "Catalog":
    """Return the catalog that the flags describe, or raise a ValueError of one line."""
    from metal_plugin.gateway.catalog import Catalog
    from metal_plugin.gateway.command import read_flags
    from metal_plugin.gateway.config import read_config

    config = read_config(options.config)
    for name, flags in config.flags.items():
        read_flags(name, flags)
    return Catalog(config, options.models_dirs, named)


def _parse_path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser().absolute()
