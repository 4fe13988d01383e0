"""Checks that MLX and the chosen backend work, before anything else of ours imports MLX."""

import resource

from metal_plugin.backend import VARIABLE, Backend, selected_backend

_OPEN_FILES = 4096  # Importing mlx-lm sets the hard limit to this, and the soft one to half.


def check_install() -> None:
    backend = selected_backend()
    try:
        import mlx.core as mx
        import mlx_lm  # noqa: F401

        mx.eval(mx.ones(1) + 1)
    except Exception as error:
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if isinstance(error, ValueError) and 0 <= limit < _OPEN_FILES:
            raise RuntimeError(
                f"mlx-lm needs a hard limit of {_OPEN_FILES} open files, and it is {limit}. Start "
                "from a shell where `ulimit -n` has not lowered it, or raise the service's limit."
            ) from error
        raise RuntimeError(
            f"metal-plugin cannot use MLX: {error!r}. Reinstall it (pip install --force-reinstall "
            f"mlx mlx-lm; on Linux, 'mlx[cpu]'), or set {VARIABLE}=off to run vLLM without us."
        ) from error
    if backend is Backend.METAL and not mx.metal.is_available():
        raise RuntimeError(
            f"MLX finds no Metal GPU on this machine. Set {VARIABLE}=portable to run without one."
        )
    if backend is Backend.EMULATED:
        from metal_plugin.kernels.emulator.compiler import require_toolchain

        require_toolchain()
