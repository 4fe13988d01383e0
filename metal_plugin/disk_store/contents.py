"""Lists and clears a folder's entries by model, beside any servers that are using it."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from metal_plugin.disk_store import entry, index
from metal_plugin.disk_store import folder as folders

_LOCK_SECONDS = 5.0


class Model(NamedTuple):
    """The entries of one identity. A name has several if its weights or its settings changed."""

    id: str
    name: str | None  # This is None if no entry can be read, as with another format version.
    entries: int
    size: int
    used: int  # This is the latest use, in nanoseconds since the epoch.


def list_models(folder: Path) -> list[Model]:
    """Return what the folder holds, the latest used first. This locks and changes nothing."""
    root = folders.root_in(folder)
    with suppress(FileNotFoundError), folders.opened(root) as descriptor:
        models = [model for model, _ in _by_model(root, descriptor)]
        return sorted(models, key=lambda model: model.used, reverse=True)
    return []


def clear(folder: Path, name_or_id: str | None = None) -> list[Model]:
    """Delete the entries of one model or of all, and return what was deleted."""
    root, cleared = folders.root_in(folder), []
    with suppress(FileNotFoundError), folders.opened(root) as descriptor:
        # A suspended server may hold the lock. Without it, an index may list deleted files for a
        # while, which only makes the cache smaller than it could be.
        folders.lock(descriptor, _LOCK_SECONDS)
        for model, rows in _by_model(root, descriptor):
            if name_or_id is None or name_or_id in (model.name, model.id):
                for row in rows:
                    folders.remove_file(descriptor, row.name)
                cleared.append(model)
        if name_or_id is None:
            folders.remove_file(descriptor, index.FILE_NAME)
    return cleared


def _by_model(root: Path, folder: int) -> list[tuple[Model, list[index.Row]]]:
    groups = defaultdict(list)
    for row in index.survey(root, folder):
        groups[entry.model_id(row.name)].append(row)
    found = []
    for model_id, rows in groups.items():
        rows.sort(key=lambda row: row.used, reverse=True)
        labels = (entry.read_label(folder, row.name) for row in rows)
        name = next((label.model for label in labels if label), None)
        entries = sum(not row.name.endswith(entry.PARTIAL) for row in rows)
        size = sum(row.size for row in rows)
        found.append((Model(model_id, name, entries, size, rows[0].used), rows))
    return found
