"""Runs the `metal-plugin` command as `python -m metal_plugin.cli`."""

from metal_plugin.cli import main

if __name__ == "__main__":
    main()
