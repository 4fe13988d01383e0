"""Collects the built-in and installed implementations of the hooks."""

import functools
import importlib
import pkgutil

import pluggy

from metal_plugin import hooks
from metal_plugin.models import formats, overrides


@functools.cache
def plugin_hooks() -> pluggy.HookRelay:
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    for package in (overrides, formats):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            manager.register(importlib.import_module(module.name))
    # pluggy asks the last one registered first, so an installed package comes before ours.
    manager.load_setuptools_entrypoints(hooks.PROJECT)
    manager.check_pending()
    return manager.hook
