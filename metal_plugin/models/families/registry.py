"""Names of particular models that vLLM's config parsers and model registry use."""

# vLLM's names for the layouts of config files. Mistral's releases hold both, and mlx-lm reads the
# first, so our parser takes the place of both.
CONFIG_FORMATS = ("hf", "mistral")
# vLLM gives a checkpoint one of these architectures when it takes it for a draft head.
DRAFT_ARCHITECTURES = ("Qwen3_5MTP", "Qwen3_5MoeMTP", "Gemma4MTPModel")
# vLLM renames a drafter's architecture to one of these, where `{}` stands for the saved name.
_RENAMED = {
    "dflash": ("DFlash{}", "DFlash2RicursiveDraftModel"),
    "dspark": ("Qwen3DSparkModel",),
    "eagle3": ("Eagle3{}",),
}


def drafter_architectures(method: str, saved: list[str]) -> list[str]:
    """Return each name under which vLLM may look up a drafter that was saved under these.

    A saved name that a target can have too, such as LlamaForCausalLM, is left out.
    """
    own = [name for name in saved if method in name.lower()]
    return [*own, *(form.format(name) for form in _RENAMED[method] for name in saved)]
