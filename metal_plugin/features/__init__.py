"""Everything that the plugin does besides plain text generation, with one folder for each.

The platform, the worker and the doctor loop over `FEATURES`, and name no feature themselves.
"""

import functools
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from metal_plugin.features.interface import Feature
from metal_plugin.loader import ModelLoader

# Each hook is called on the features in this order. A later feature's interceptors run outside
# those of an earlier one.
FEATURES = (
    "metal_plugin.features.speech.feature.SpeechFeature",
    "metal_plugin.features.pooling.feature.PoolingFeature",
    "metal_plugin.features.spec_decode.feature.SpecDecodeFeature",
    "metal_plugin.features.multimodal.feature.MultiModalFeature",
    "metal_plugin.features.lora.feature.LoRAFeature",
    "metal_plugin.features.disk_cache.feature.DiskCacheFeature",
)


@functools.cache
def feature_classes() -> list[type[Feature]]:
    return [resolve_obj_by_qualname(name) for name in FEATURES]


def enabled_features(vllm_config: VllmConfig) -> list[Feature]:
    """Return a new instance of each feature that this config asks for."""
    return [kind(vllm_config) for kind in feature_classes() if kind.is_enabled(vllm_config)]


def model_loader(features: Sequence[Feature], vllm_config: VllmConfig) -> ModelLoader:
    """Return the loader of the first feature that has one, or else the one for text generators."""
    loaders = (feature.model_loader() for feature in features)
    return next(filter(None, loaders), None) or ModelLoader(vllm_config)
