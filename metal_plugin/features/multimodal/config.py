"""Images in the front end, where vLLM's own processors prepare them for our towers."""

import functools
from importlib import import_module
from pathlib import Path

from transformers import AutoProcessor, ProcessorMixin
from vllm.config import VllmConfig
from vllm.config.multimodal import AudioDummyOptions, VideoDummyOptions
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.transformers_utils.repo_utils import file_or_path_exists, list_filtered_repo_files

from metal_plugin import upstream
from metal_plugin.features.interface import ParsedConfig
from metal_plugin.log import logger
from metal_plugin.models.families.vision import (
    TOWER_SIDECARS,
    TOWER_WEIGHT,
    VISION_FAMILIES,
    accept_processor_names,
)
from metal_plugin.models.headers import model_tensors
from metal_plugin.models.vlm import INSTALL, has_vlm
from metal_plugin.models.weight_files import sidecar_files
from metal_plugin.options import GIVEN

# The default limit for a model that takes images of any size, where it makes 4,096 tokens. The
# checkpoints' own limits take gigabytes of memory, and seconds for each layer.
MAX_PIXELS = 2**22
# vLLM's 4 GiB for processed images would come out of the KV pool. This holds some 30 screenshots.
_PROCESSOR_CACHE_GB = 0.5
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# For each flag that must stay off, its field in MultiModalConfig.
_REFUSED = {
    "--enable-mm-embeds": "enable_mm_embeds",
    "--mm-encoder-only": "mm_encoder_only",
    "--mm-encoder-attn-backend": "mm_encoder_attn_backend",
    "--mm-encoder-attn-dtype": "mm_encoder_attn_dtype",
    "--video-pruning-rate": "video_pruning_rate",
    "--allow-missing-mm-embeddings": "allow_missing_mm_embeddings",
}


def register_models(parsed: ParsedConfig, text_model: type) -> None:
    """Register a class that takes images, if the checkpoint has everything that they need."""
    family = VISION_FAMILIES.get(parsed.saved.get("model_type", ""))
    if family is None or not parsed.saved.get("vision_config"):
        return
    for architecture in parsed.hf_config.architectures:
        if architecture.endswith("ForConditionalGeneration") and _can_take_images(parsed):
            vllm_model = getattr(import_module(f"vllm.{family.vllm_module}"), architecture)
            ModelRegistry.register_model(architecture, _image_model(text_model, vllm_model))


def check_and_update_config(vllm_config: VllmConfig) -> None:
    model_config = vllm_config.model_config
    mm_config = model_config.multimodal_config
    for flag, name in _REFUSED.items():
        if getattr(mm_config, name):
            raise ValueError(f"metal-plugin does not support {flag}. Start without it.")
    for modality, options in (("video", VideoDummyOptions), ("audio", AudioDummyOptions)):
        if getattr(mm_config.limit_per_prompt.get(modality), "count", 0):
            raise ValueError(
                f"metal-plugin does not support {modality} in chat. Take it out of "
                "--limit-mm-per-prompt."
            )
        mm_config.limit_per_prompt[modality] = options(count=0)
    if mm_config.mm_processor_cache_type != "lru":
        raise ValueError("metal-plugin does not support --mm-processor-cache-type shm.")
    is_default = "mm_processor_cache_gb" not in vllm_config.additional_config.get(GIVEN, ())
    if is_default and mm_config.mm_processor_cache_gb > _PROCESSOR_CACHE_GB:
        mm_config.mm_processor_cache_gb = _PROCESSOR_CACHE_GB
        logger.info("Caching %g GiB of images (--mm-processor-cache-gb)", _PROCESSOR_CACHE_GB)
    accept_processor_names()  # The engine's process needs this too, and parses no config.
    kwargs = mm_config.mm_processor_kwargs or {}
    if model_config.uses_mrope and not {"max_pixels", "size", "images_kwargs"} & set(kwargs):
        processor = _processor(model_config.model, model_config.revision)
        assert processor is not None  # Otherwise the model would not have been registered so.
        limit = min(processor.image_processor.size["longest_edge"], MAX_PIXELS)
        mm_config.mm_processor_kwargs = kwargs | {"max_pixels": limit}
    if model_config.is_mm_prefix_lm:  # An image's tokens see each other, so need one step.
        vllm_config.scheduler_config.disable_chunked_mm_input = True


def _can_take_images(parsed: ParsedConfig) -> bool:
    model, revision = parsed.model, parsed.revision
    if not any(file_or_path_exists(model, name, revision) for name in _PROCESSOR_FILES):
        return False
    if not has_vlm():
        logger.warning("Serving text alone, since images need mlx-vlm. %s", INSTALL)
        return False
    names = model_tensors(model, revision)
    if names and not any(map(TOWER_WEIGHT.search, names)) and not _has_sidecar(model, revision):
        logger.warning("Serving text alone, since %s has no vision weights.", model)
        return False
    return _processor(model, revision) is not None


def _has_sidecar(model: str, revision: str | None) -> bool:
    if Path(model).is_dir():
        return bool(sidecar_files(Path(model), TOWER_WEIGHT))
    files = list_filtered_repo_files(model, list(TOWER_SIDECARS), revision)
    return any("/" not in file for file in files)


@functools.cache  # vLLM parses a config several times, and a processor is slow to load.
def _processor(model: str, revision: str | None) -> ProcessorMixin | None:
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
def _image_model(text_model: type, vllm_model: type) -> type:
    """Return a subclass of `text_model` that has the image processor of vLLM's torch model."""
    members = upstream.multimodal_processor_members(vllm_model)
    return type("ImageModel", (text_model, SupportsMultiModal), members)
