"""Reads how much memory the device has, plans how to divide it, and wires it."""
