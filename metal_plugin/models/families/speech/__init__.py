"""Whisper, the one family of speech models: its checks, its module, its prompts and its rules."""
