"""Reads how much memory macOS could give to a model.

psutil's `available` is only the free and inactive pages, which on a Mac in daily use is often
under half of the RAM. The free pages, the file cache and the purgeable pages together are often
less still. macOS makes most of its room by compressing the memory of apps, so that counts too.
"""

import re
import subprocess

# The share of an app's memory that compression frees. That is a ratio of 3 to 1, and `vm_stat`
# figures that owners have published show between 1.8 and 6.4.
_FREED_BY_COMPRESSION = 2 / 3


def vm_stat() -> str:
    return subprocess.check_output(["/usr/bin/vm_stat"], text=True, timeout=10)


def reclaimable_bytes(vm_stat_output: str) -> int:
    """Return the memory that macOS could hand out without writing to swap."""

    def number(before: str) -> int:
        if not (match := re.search(rf"{before} +(\d+)", vm_stat_output)):
            raise ValueError(f"The output of vm_stat has no {before!r}. Please report this.")
        return int(match[1])

    # The file-backed pages include the speculative ones, and the anonymous include the purgeable.
    purgeable = number("Pages purgeable:")
    discardable = number("Pages free:") + number("File-backed pages:") + purgeable
    of_apps = number("Anonymous pages:") - purgeable
    return int(discardable + _FREED_BY_COMPRESSION * of_apps) * number("page size of")
