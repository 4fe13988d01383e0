"""What can be found wrong with the install or the model before the engine starts."""

from pathlib import Path
from typing import TYPE_CHECKING

from metal_plugin.backend import VARIABLE, Backend, selected_backend

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_install() -> None:
    backend = selected_backend()
    try:
        import mlx.core as mx
        import mlx_lm  # noqa: F401

        mx.eval(mx.ones(1) + 1)
    except Exception as error:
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


def check_model(config: "VllmConfig") -> None:
    from metal_plugin.models.checkpoint import check_weights
    from metal_plugin.models.loading import check_architecture

    model = config.model_config
    check_architecture(getattr(model.hf_config, "checkpoint", model.hf_config.to_dict()))
    if Path(model.model).is_dir():
        check_weights(Path(model.model))
