"""Built-in implementations of `metal_adapt_module`. Every module here is registered."""
