"""Reads GGUF files. docs/gguf.md describes it.

`header.py`, `names.py`, `ollama.py` and `source.py` import no large library, since the front of
`metal-plugin serve` lists files with them.
"""
