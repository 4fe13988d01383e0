"""Runs vLLM on the Apple GPU. vLLM calls the two functions here; neither is for users."""

from metal_plugin.backend import is_active


def register() -> str | None:
    """Name our platform, or stay out of the way without importing anything heavy.

    This must not fail: vLLM would log the exception and serve on its CPU platform.
    The platform checks the install later, where an error ends start-up.
    """
    if not is_active():
        return None
    from metal_plugin.platform.process import prepare_process

    prepare_process()
    return "metal_plugin.platform.metal.MetalPlatform"


def register_models() -> None:
    """Let vLLM's front end accept the checkpoints that mlx-lm loads, and our KV formats."""
    if is_active():
        from metal_plugin.platform.cache_dtypes import register_cache_dtypes
        from metal_plugin.platform.quiet import hide_budget_warnings, hide_routes
        from metal_plugin.platform.registry import register_config_parser

        register_config_parser()
        register_cache_dtypes()
        hide_budget_warnings()
        hide_routes()
