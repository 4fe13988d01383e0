"""What can be found wrong with the install or the model before the engine starts."""

import resource
from typing import TYPE_CHECKING, Any

from metal_plugin.backend import VARIABLE, Backend, selected_backend
from metal_plugin.log import logger
from metal_plugin.options import PLAN_ONLY

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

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


def check_model(config: "VllmConfig") -> None:
    from metal_plugin.models.checkpoint import check_weights, local_folder
    from metal_plugin.models.loading import check_config
    from metal_plugin.tasks.pooling.encoders import is_encoder
    from metal_plugin.tasks.speech.whisper import is_whisper

    model = config.model_config
    if not (is_encoder(saved := checkpoint_config(model)) or is_whisper(model)):
        check_config(saved, model.trust_remote_code)
    _check_generation_config(model)
    if config.additional_config.get(PLAN_ONLY):
        return
    if config.parallel_config.nnodes_within_dp == 1:  # or each rank checks its own share
        _check_size(model)
    if folder := local_folder(config, model):
        check_weights(folder)


def _check_size(model: "ModelConfig") -> None:
    import shim_torch
    from metal_plugin.memory.device import read_device
    from metal_plugin.memory.plan import check_weights_fit
    from metal_plugin.models.loading import weight_bytes
    from metal_plugin.models.sketch import sketch_module

    try:
        module = sketch_module(checkpoint_config(model), shim_torch.mlx_dtype(model.dtype))
    except Exception:  # The worker checks the real weights, and names what is wrong with a config.
        logger.debug("Cannot size the model from its config", exc_info=True)
    else:
        check_weights_fit(read_device(), weight_bytes(module))


def checkpoint_config(model: "ModelConfig") -> dict[str, Any]:
    """`config.json` as it was saved, with --hf-overrides applied."""
    from metal_plugin.models.loading import merged

    saved = getattr(model.hf_config, "checkpoint", None) or model.hf_config.to_dict()
    return merged(saved, model.hf_overrides)


def _check_generation_config(model: "ModelConfig") -> None:
    """vLLM takes a file that it cannot parse for a missing one, and loses its stop tokens."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    try:
        get_hf_file_to_dict("generation_config.json", model.model, model.revision)
    except ValueError as error:
        raise ValueError(
            f"generation_config.json in {model.model} is not valid JSON ({error}). "
            "Correct it, or download it again."
        ) from None
