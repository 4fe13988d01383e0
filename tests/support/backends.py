import platform
import sys

import mlx.core as mx
import pytest

from metal_plugin.backend import Backend

HAS_EMULATOR = (sys.platform, platform.machine()) == ("linux", "x86_64")
needs_emulator = pytest.mark.skipif(not HAS_EMULATOR, reason="the emulator needs Linux x86-64")

# The same tests run the shaders on a Mac's GPU, and on the emulator elsewhere.
SHADERS = [Backend.METAL] if mx.metal.is_available() else [Backend.EMULATED] * HAS_EMULATOR
BACKENDS = [Backend.PORTABLE, *SHADERS]
# What a user of this machine gets. The emulator is too slow for the real models of the long checks.
DEFAULT_BACKEND = Backend.METAL if Backend.METAL in SHADERS else Backend.PORTABLE
