"""The disk cache, which keeps the prefix cache through a restart or a release of memory."""
