"""Built-in implementations of `metal_checkpoint_format`, and the code that they share.

Every module in this package is registered with pluggy, so a new format needs only a new file.
"""
