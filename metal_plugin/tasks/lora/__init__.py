"""LoRA adapters, several of them in one packed step."""
