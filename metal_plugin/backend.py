"""Reads which backend the environment asks for."""

import os
import platform
import sys
from enum import StrEnum

VARIABLE = "METAL_PLUGIN_BACKEND"


class Backend(StrEnum):
    METAL = "metal"  # Our shaders run on the Apple GPU.
    PORTABLE = "portable"  # Plain MLX operations run on whatever device MLX has.
    EMULATED = "emulated"  # Our shaders run on the CPU, in the emulator.


def is_active() -> bool:
    return _setting() != "off"


def selected_backend() -> Backend:
    try:
        return Backend(_setting())
    except ValueError:
        raise ValueError(
            f"{VARIABLE}={os.environ.get(VARIABLE)!r} is not a backend. "
            f"Set it to {', '.join(Backend)} or off."
        ) from None


def _setting() -> str:
    apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    return os.environ.get(VARIABLE, "").strip().lower() or ("metal" if apple_silicon else "off")
