"""Embeddings, classes, scores and rewards."""
