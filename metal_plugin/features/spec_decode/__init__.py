"""Speculative decoding: drafts from a cheaper source, which a step verifies as ordinary rows."""
