"""Names of particular models that vLLM's config parsers and model registry use."""

# vLLM's names for the layouts of config files. Mistral's releases hold both, and mlx-lm reads the
# first, so our parser takes the place of both.
CONFIG_FORMATS = ("hf", "mistral")
# vLLM gives a checkpoint one of these architectures when it takes it for a draft head.
DRAFT_ARCHITECTURES = ("Qwen3_5MTP", "Qwen3_5MoeMTP", "Gemma4MTPModel")
