"""What the worker does besides plain text generation."""
