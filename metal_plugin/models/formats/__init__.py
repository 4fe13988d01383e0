"""Built-in implementations of `metal_checkpoint_format`. Every module here is registered."""
