"""Lends vLLM's own image processors to the models whose towers the worker runs."""

import functools
from importlib import import_module
from typing import Any

from transformers import AutoProcessor
from vllm.config import VllmConfig
from vllm.config.multimodal import AudioDummyOptions, VideoDummyOptions
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import file_or_path_exists

from metal_plugin.log import logger
from metal_plugin.models.vlm import INSTALL, accept_processor_names, has_vlm
from metal_plugin.tasks.vision.towers import FAMILIES, TOWER_WEIGHT

MAX_PIXELS = 2**22  # 4,096 of Qwen's tokens. Its own limit takes gigabytes, and seconds a layer.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_REFUSED = {
    "--enable-mm-embeds": "enable_mm_embeds",
    "--mm-encoder-only": "mm_encoder_only",
    "--mm-encoder-attn-backend": "mm_encoder_attn_backend",
    "--mm-encoder-attn-dtype": "mm_encoder_attn_dtype",
    "--video-pruning-rate": "video_pruning_rate",
    "--allow-missing-mm-embeddings": "allow_missing_mm_embeddings",
}


def with_images(
    stub: type, architecture: str, saved: dict[str, Any], model: str, revision: str | None
) -> type:
    """The class to register: `stub`, or one that also takes images."""
    family = FAMILIES.get(saved.get("model_type", ""))
    if (
        family is None
        or not saved.get("vision_config")
        or not architecture.endswith("ForConditionalGeneration")
        or not any(file_or_path_exists(model, name, revision) for name in _PROCESSOR_FILES)
    ):
        return stub
    if not has_vlm():
        logger.warning("Serving text alone, since images need mlx-vlm. %s", INSTALL)
        return stub
    names = get_safetensors_params_metadata(model, revision=revision)
    if names and not any(map(TOWER_WEIGHT.search, names)):
        logger.warning("Serving text alone, since %s has no vision weights.", model)
        return stub
    if _processor(model, revision) is None:
        return stub
    return _image_model(stub, getattr(import_module(f"vllm.{family.vllm_module}"), architecture))


@functools.cache
def _processor(model: str, revision: str | None) -> Any:
    accept_processor_names()
    try:
        processor = AutoProcessor.from_pretrained(model, revision=revision, trust_remote_code=False)
        if not hasattr(processor, "image_processor"):
            raise TypeError("it has no image processor")
    except Exception as error:  # Its files can be wrong in any way, and text needs none of them.
        logger.warning(
            "Serving text alone, since transformers cannot load the processor of %s. For images, "
            "use the processor files of the model's original release. The error: %s",
            *(model, error),
        )
        return None
    return processor


@functools.cache
def _image_model(stub: type, theirs: Any) -> type:
    borrowed = {
        name: getattr(theirs, name) for name in ("_processor_factory", "get_placeholder_str")
    }
    return type("ImageModel", (stub, SupportsMultiModal), borrowed)


def configure_images(config: VllmConfig) -> None:
    model = config.model_config
    media = model.multimodal_config
    if media is None or model.hf_config.checkpoint.get("model_type") not in FAMILIES:
        return
    for flag, name in _REFUSED.items():
        if getattr(media, name):
            raise ValueError(f"metal-plugin does not support {flag}. Start without it.")
    for modality, options in (("video", VideoDummyOptions), ("audio", AudioDummyOptions)):
        if getattr(media.limit_per_prompt.get(modality), "count", 0):
            raise ValueError(
                f"metal-plugin does not support {modality} in chat. Take it out of "
                "--limit-mm-per-prompt."
            )
        media.limit_per_prompt[modality] = options(count=0)
    if media.mm_processor_cache_type != "lru":
        raise ValueError("metal-plugin does not support --mm-processor-cache-type shm.")
    settings = media.mm_processor_kwargs or {}
    accept_processor_names()  # in the engine's process too
    if model.uses_mrope and not {"max_pixels", "size", "images_kwargs"} & set(settings):
        own = _processor(model.model, model.revision).image_processor.size["longest_edge"]
        media.mm_processor_kwargs = settings | {"max_pixels": min(own, MAX_PIXELS)}
    if model.is_mm_prefix_lm:
        config.scheduler_config.disable_chunked_mm_input = True
