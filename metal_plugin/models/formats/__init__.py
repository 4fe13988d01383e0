"""Built-in implementations of `metal_checkpoint_format`, and the code that they share.

Every module here is registered.
"""
