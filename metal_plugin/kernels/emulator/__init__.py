"""Runs Metal shader source on the host, for machines without an Apple GPU."""
