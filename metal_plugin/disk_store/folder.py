"""Finds, makes, locks and marks the one folder that holds all of the cache's files.

That folder is a child of the one that the user names, so nothing of theirs is ever changed. Its
files are reached through a descriptor of it, and no link in it is followed.
"""

import ctypes
import fcntl
import os
import plistlib
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from metal_plugin.log import logger

NAME = "metal-plugin-kv.noindex"  # Spotlight skips a folder whose name ends like this.

_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# This is metal-plugin's disk cache.\n"
# `tmutil addexclusion` sets this attribute to this value.
_EXCLUSION = b"com.apple.metadata:com_apple_backup_excludeItem"
_EXCLUDED = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)  # type: ignore[arg-type]


class UnusableFolder(ValueError):
    """The folder cannot hold a cache until the user changes something."""


def default_folder() -> Path:
    """Return the cache's place under vLLM's cache root, found without importing vLLM."""
    caches = Path(os.getenv("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.getenv("VLLM_CACHE_ROOT", caches / "vllm"), "metal_disk_cache").expanduser()


def root_in(folder: Path) -> Path:
    """Return the path of our own folder inside the one that the user named."""
    return Path(folder).expanduser().absolute() / NAME


@contextmanager
def opened(root: Path, create: bool = False) -> Iterator[int]:
    """Yield a descriptor of our folder. Each use opens it anew, since it may have been deleted."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        try:
            folder = os.open(root, flags)
        except FileNotFoundError:
            if not create:
                raise
            root.parent.mkdir(0o700, parents=True, exist_ok=True)
            root.mkdir(0o700, exist_ok=True)
            folder = os.open(root, flags)
    except OSError as error:
        if isinstance(error, NotADirectoryError | FileExistsError) or root.is_symlink():
            raise UnusableFolder(
                f"The disk cache cannot be in {root}, because that is a link, or a part of that "
                "path is not a folder. Remove it, or name another folder."
            ) from None
        raise
    try:
        if os.fstat(folder).st_uid != os.geteuid():
            raise UnusableFolder(
                f"The disk cache in {root} belongs to another user. Name a folder of your own."
            )
        yield folder
    finally:
        os.close(folder)


def lock(descriptor: int, seconds: float = 0) -> bool:
    """Try for `seconds` to lock a file or a folder, until it is closed or the process dies."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)


def create_file(folder: int, name: str) -> int:
    """Open a new file that only its owner can read. Anything else of that name is an error."""
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)


def remove_file(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def file_status(folder: int, name: str) -> os.stat_result | None:
    """Return the status of a plain file, or None if there is none of that name."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def keep_private(folder: int) -> None:
    """Close our folder to other users, if it has been opened to them."""
    if (mode := os.fstat(folder).st_mode) & 0o077:
        os.fchmod(folder, mode & 0o700)


def exclude_from_backups(folder: int) -> None:
    """Mark our folder for Time Machine, and for the tools that honour CACHEDIR.TAG."""
    remove_file(folder, "CACHEDIR.TAG")
    with os.fdopen(create_file(folder, "CACHEDIR.TAG"), "wb") as tag:
        tag.write(_TAG)
    if sys.platform == "darwin":
        # Python has `os.setxattr` only on Linux. The last arguments are a position and options.
        libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(len(_EXCLUDED))
        if libc.fsetxattr(folder, _EXCLUSION, _EXCLUDED, size, 0, 0):
            logger.warning(
                "Could not exclude the disk cache from Time Machine (%s). It holds what users "
                "typed, so exclude its folder in System Settings.",
                os.strerror(ctypes.get_errno()),
            )
