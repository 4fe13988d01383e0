"""Pooling models, which answer with embeddings, classes, scores or rewards in place of text."""
