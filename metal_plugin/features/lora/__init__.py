"""LoRA adapters, several of which can share one packed step with the base model."""
