"""Tells from the names of GGUF files which models they hold, and what each is called."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

from metal_plugin.models.user_files import check_downloaded, is_present

_File = TypeVar("_File", str, Path)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3}(?![a-z0-9]))+|(?:MX|NV)FP4(?:_MOE)?"
    r"|B?FP?(?:16|32))(?![a-z0-9])",
    re.IGNORECASE,
)
# Hidden files, drafters and vision projectors lie beside a model.
_NOT_A_MODEL = re.compile(r"(^|/)(\.|(mtp|dflash|eagle3)[-/]|[^/]*mmproj[^/]*$)", re.IGNORECASE)


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Return the names of all the parts of a split set, given any one, or else only `name`."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    stem, _, count, suffix = part.groups()
    return [f"{stem}-{i:05}-of-{count}{suffix}" for i in range(1, max(1, int(count)) + 1)]


def complete_parts(file: Path) -> list[Path]:
    """Return the files of the model that `file` is a part of, or raise if one is missing."""
    files = [file.with_name(name) for name in part_names(file.name)]
    for part in files:
        if not is_present(part):
            raise ValueError(f"{part} is missing. Download it again, with all of its parts.")
        check_downloaded(part)
    return files


def model_stem(name: str) -> str:
    """Return a file's name without its folder, the number of its part and its suffix."""
    name = PurePosixPath(name).name
    return part[1] if (part := _PART.fullmatch(name)) else name[: -len(".gguf")]


def first_files(names: Iterable[str]) -> list[str]:
    """Return the first file of each model in GGUF among `names`.

    A model that is published both whole and in parts counts once, as the whole file.
    """
    firsts = sorted({part_names(name)[0] for name in names if _is_model(name)})
    return sorted({model_stem(name): name for name in firsts}.values())


def models_by_tag(names: Iterable[str]) -> dict[str, str]:
    """Return the first file of each model among `names`, under a tag such as `Q4_K_M`.

    A model whose quantization is unnamed, or is also another's, has its whole name for a tag.
    """
    tags = {name: _quantization(name) for name in first_files(names)}
    counts = Counter(tags.values())
    return {tag if counts[tag] == 1 else model_stem(name): name for name, tag in tags.items()}


def models_in(folder: Path) -> dict[str, Path]:
    """Return `models_by_tag` for a folder. Large models lie in a subfolder each."""
    names: list[str] = []
    with suppress(OSError):
        files = (*folder.glob("*"), *folder.glob("[!.]*/*"))
        names = [str(file.relative_to(folder)) for file in files]
    return {tag: folder / name for tag, name in models_by_tag(names).items()}


def find_tagged(models: Mapping[str, _File], wanted: str) -> _File | None:
    """Return the file with this tag or whole name, in any case, or with none, the only one."""
    if not wanted:
        return next(iter(models.values())) if len(models) == 1 else None
    by_name = {model_stem(str(file)).lower(): file for file in models.values()}
    by_name |= {tag.lower(): file for tag, file in models.items()}
    return by_name.get(wanted.lower()) or by_name.get(f"ud-{wanted.lower()}")


def choose_tagged(owner: str, models: Mapping[str, _File], wanted: str) -> _File:
    """Return the file with the tag `wanted`, or raise an error that lists the tags of `owner`."""
    if (found := find_tagged(models, wanted)) is not None:
        return found
    if not (tags := list(models)):
        raise ValueError(f"{owner} holds no model in GGUF. Check its name.")
    problem = f"has no GGUF file for {wanted}" if wanted else "holds several models in GGUF"
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    raise ValueError(f"{owner} {problem}. Choose among {', '.join(tags)}, as in {owner}:{example}")


def _is_model(name: str) -> bool:
    # A file that names no quantization is the importance matrix itself.
    is_matrix = "imatrix" in name.lower() and not _QUANTIZATION.search(name)
    return has_suffix(name) and not _NOT_A_MODEL.search(name) and not is_matrix


def _quantization(name: str) -> str:
    found = _QUANTIZATION.findall(stem := model_stem(name))
    return found[-1].upper() if found else stem
