"""Runs one check in this process, and saves its outcome. The arguments are NAME MODEL FILE."""

import faulthandler
import json
import sys
from importlib import import_module
from pathlib import Path

from metal_plugin.cli.mac_report.checks import CHECKS

if __name__ == "__main__":
    faulthandler.enable()  # After a crash in native code, the log then shows the Python stack.
    name, model, file = sys.argv[1:]
    check = getattr(import_module(f"{__package__}.{CHECKS[name]}"), f"check_{name}")
    Path(file).write_text(json.dumps(check(model)._asdict()))
