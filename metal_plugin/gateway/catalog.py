"""The models that can be served: those on the disk, with the config file's names and flags."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from metal_plugin.gateway.config import Config, is_usable_name
from metal_plugin.log import printable
from metal_plugin.models.families.kinds import Kind, is_drafter, kind_of, why_not_served
from metal_plugin.models.gguf import ollama
from metal_plugin.models.gguf.header import read_settings
from metal_plugin.models.gguf.names import complete_parts
from metal_plugin.models.stores import find_checkpoints, gguf_at, listed_name
from metal_plugin.models.user_files import read_json
from metal_plugin.models.weight_files import check_complete

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_MAX_NAME = 200  # An error repeats no more than this of a name that a request gave.


@dataclass(frozen=True)
class Model:
    id: str
    path: Path
    size: int  # The bytes of its weights on the disk.
    kind: Kind
    flags: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


class UnknownModel(ValueError):
    """A name is not that of a listed model, or no name was given and there is no default."""


class _LeftOut(ValueError):
    """A checkpoint is not listed. The message continues a sentence that starts with its id."""


class Catalog:
    """Lists the `named` models, or with none named, all that are on the disk."""

    def __init__(
        self,
        config: Config | None = None,
        models_dirs: Sequence[Path] = (),
        named: Sequence[str] = (),
    ) -> None:
        self.config = config or Config()
        self._models_dirs = [folder.expanduser().resolve() for folder in models_dirs]
        for folder in self._models_dirs:
            if not folder.is_dir():
                raise ValueError(f"--models-dir {folder} is not a folder. Is its drive connected?")
        self.named = tuple(named)
        self.models: dict[str, Model]
        self.left_out: dict[str, str]  # For each id that is not listed, a sentence that says why.
        self.models, self.left_out = self._read_disk()
        self._on_disk = set(self.models)
        if named:
            models = (self._named_model(name, self.models) for name in named)
            self.models = {model.id: model for model in models}

    def scan(self) -> None:
        """Look at the disk again. This may run in a thread.

        A named model stays listed even if it has gone, and moves to a newer download of itself.
        """
        on_disk, self.left_out = self._read_disk()
        models = dict(self.models) if self.named else on_disk
        for name in models if self.named else ():
            with suppress(ValueError):
                models[name] = self._named_model(name, on_disk)
        self.models = models

    def get(self, name: str | None) -> Model:
        """Return the listed model with this id or alias, or with no name, the default one."""
        models = self.models
        if not name:
            return self._default(models)
        wanted = self.config.aliases.get(name, name)
        if model := models.get(wanted) or _spelled(wanted[:_MAX_NAME], models):
            return model
        wanted = wanted[:_MAX_NAME]
        raise UnknownModel(
            self.left_out.get(wanted)
            or f"The model {wanted!r} is not served here. {self._hint(wanted)}"
        )

    def warnings(self) -> list[str]:
        """Return a line for each model that the config file names, and that is not served."""
        config = self.config
        names = filter(None, (config.default, *config.aliases.values(), *config.flags))
        lines = [
            f"The config file names {name}, which is not among the models on the disk."
            for name in dict.fromkeys(names)
            if name not in self._on_disk and name not in self.models
        ]
        if self.named and config.default in self._on_disk - set(self.models):
            lines.append(
                f"The config file's default, {config.default}, is not among the named models, so "
                f"the default is {self.get(None).id}."
            )
        return lines

    def _default(self, models: dict[str, Model]) -> Model:
        if self.named:
            return models.get(self.config.default or "") or next(iter(models.values()))
        if self.config.default:
            return self.get(self.config.default)
        choices = [model for model in models.values() if model.kind is Kind.CHAT]
        if len(choices := choices or list(models.values())) == 1:
            return choices[0]
        raise UnknownModel(f"Name a model, or set `default` in the config file. {self._hint('')}")

    def _hint(self, name: str) -> str:
        ids = list(self.models)
        if not ids:
            return "The disk has no models. Get one with `hf download OWNER/NAME`."
        names = [*ids, *(alias for model in self.models.values() for alias in model.aliases)]
        close = [each for each in ids if each.lower().endswith(f"/{name.lower()}")]
        if close := close or get_close_matches(name, names, n=1, cutoff=0.8):
            return f"Did you mean {close[0]}?"
        more = f" and {len(ids) - 8} more" if len(ids) > 8 else ""
        return f"The models are {', '.join(ids[:8])}{more}."

    def _read_disk(self) -> tuple[dict[str, Model], dict[str, str]]:
        models: dict[str, Model] = {}
        left_out: dict[str, str] = {}
        for name, path in find_checkpoints(self._models_dirs):
            if name not in models:
                try:
                    models[name] = self._read(name, path)
                    left_out.pop(name, None)
                except _LeftOut as reason:
                    left_out.setdefault(name, printable(f"{name} {reason}"))
        return {name: models[name] for name in sorted(models, key=str.casefold)}, left_out

    def _named_model(self, name: str, on_disk: dict[str, Model]) -> Model:
        name = self.config.aliases.get(name, name)
        if name in on_disk:
            return on_disk[name]
        path = Path(name).expanduser()
        if name and ((file := gguf_at(str(path))) or path.is_dir()):
            try:
                return self._read(name.rstrip("/"), file or path.resolve(), is_named=True)
            except _LeftOut as reason:
                raise ValueError(printable(f"{name} {reason}")) from None
        if model := _spelled(name, on_disk):
            return model
        raise ValueError(
            self.left_out.get(name)
            or f"{name!r} is neither a folder nor a model on the disk. {self._hint(name)} "
            "To download a model, run `hf download` with its id."
        )

    def _read(self, name: str, path: Path, is_named: bool = False) -> Model:
        if not is_usable_name(name):
            raise _LeftOut("has a name that starts with a hyphen or is not printable. Rename it.")
        if name in self.config.aliases:
            raise _LeftOut("is also the name of an alias in the config file. Rename one of them.")
        flags = self.config.flags.get(name, ())
        try:
            if path.is_dir():
                size, kind = _read_safetensors(path, flags, is_named)
            else:
                size, kind = _gguf_bytes(path), Kind.CHAT
        except _LeftOut:
            raise
        except (OSError, ValueError) as error:
            raise _LeftOut(f"is incomplete: {error}") from None
        except (TypeError, AttributeError, LookupError, RecursionError):
            raise _LeftOut("has a config.json that is not a model's.") from None
        aliases = tuple(alias for alias, model in self.config.aliases.items() if model == name)
        return Model(name, path, size, kind, flags, aliases)


def _spelled(name: str, models: dict[str, Model]) -> Model | None:
    """Return the model in GGUF of whose id `name` is another spelling."""
    files = {each: model.path for each, model in models.items() if ":" in each}
    return models.get(listed_name(name, files) or "")


def _gguf_bytes(path: Path) -> int:
    """Check what the start of a GGUF file says, and return the size of all its parts."""
    if ollama.is_manifest(path):
        path = ollama.read_manifest(path).file
    files = complete_parts(path)
    if reason := why_not_served(read_settings(files[0])):
        raise _LeftOut(reason)
    return sum(file.stat().st_size for file in files)


def _read_safetensors(folder: Path, flags: Sequence[str], is_named: bool) -> tuple[int, Kind]:
    """Return a checkpoint's size and kind. One that the user named gets the benefit of a doubt."""
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        raise _LeftOut("is an adapter." if is_adapter else "has no config.json.")
    config, values = read_json(folder / "config.json"), _flag_values(flags)
    if is_drafter(config):
        raise _LeftOut("is a drafter.")
    with suppress(ValueError, TypeError):  # The model's server names a mistake in its flags.
        config |= json.loads(values.get("--hf-overrides", "{}"))
    pools = values.get("--runner") == "pooling" or values.get("--convert") == "embed"
    kind = kind_of(config, pools or _has_pooling_module(folder))
    if kind is None and not is_named:
        raise _LeftOut("is not a model for chat, embedding, scoring or speech.")
    size = _weight_bytes(folder, frozenset(map(_stamp, folder.iterdir())))
    needs_vocabulary = not is_named and not any("tokenizer" in flag for flag in flags)
    if needs_vocabulary and not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise _LeftOut("is incomplete: it has no tokenizer. Download it again.")
    return size, kind or Kind.CHAT


def _stamp(file: Path) -> tuple[object, ...]:
    state = file.stat() if file.exists() else file.lstat()
    return file.name, state.st_size, state.st_mtime_ns


@lru_cache(maxsize=1024)
def _weight_bytes(folder: Path, stamps: object) -> int:
    """Check the weights' headers, and return their size. `stamps` change when the files do."""
    return sum(file.stat().st_size for file in check_complete(folder))


def _has_pooling_module(folder: Path) -> bool:
    file = folder / "modules.json"
    return file.exists() and b".Pooling" in file.read_bytes()


def _flag_values(flags: Sequence[str]) -> dict[str, str]:
    """Return the word that follows each flag."""
    words = [w for each in flags for w in (each.split("=", 1) if each[:2] == "--" else [each])]
    return {flag.replace("_", "-"): value for flag, value in pairwise(words)}
