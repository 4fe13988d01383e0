"""Which backend the environment asks for."""

import os
import platform
import sys
from enum import StrEnum

VARIABLE = "METAL_PLUGIN_BACKEND"


class Backend(StrEnum):
    METAL = "metal"  # our shaders on the Apple GPU
    PORTABLE = "portable"  # plain MLX operations, on whatever device MLX has
    EMULATED = "emulated"  # our shaders on the host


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
