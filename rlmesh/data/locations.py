"""What a name given as data stands for: files, a folder, a pattern, or a data set on the hub."""

import glob
import logging
import os
import re
import textwrap
from dataclasses import dataclass
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from rlmesh.data.files import PLAIN_SUFFIXES, SUFFIXES, format_suffix, is_columnar
from rlmesh.errors import ConfigError

logger = logging.getLogger(__name__)


_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")


@dataclass(frozen=True)
class Source:
    """A file, or a library's object that holds rows."""

    name: str
    content: Any  # a `Path`, or that object
    folder: Path = Path()  # from which the relative paths in its rows count


def locate(name: str | PathLike[str], field: str, split: str) -> list[Source]:
    """Return the sources of the rows, in the order in which they are read."""
    try:
        return _locate(name, field, split)
    except OSError as error:
        raise ConfigError(f"{field}: cannot read {name!s:.300}: {error.strerror}") from None


def _locate(name: str | PathLike[str], field: str, split: str) -> list[Source]:
    path = Path(name).expanduser()
    on_hub = isinstance(name, str) and _HUB_NAME.fullmatch(name)
    if on_hub and format_suffix(path) not in SUFFIXES and not Path(path.parts[0]).exists():
        return [Source(str(name), _from_hub(field, split, **on_hub.groupdict()))]
    if _is_saved_dataset(path):
        return [Source(str(path), _from_disk(path, field), path.absolute())]
    if path.is_dir():
        return [Source(str(f), f, path.absolute()) for f in _files_of_split(path, field, split)]

    files = [path]
    if not path.exists():
        # Path.glob takes no absolute pattern.
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        files = sorted(match for match in matches if not match.is_dir())
    if not files:
        raise ConfigError(f"{field}: cannot read {path}: No such file, and none that matches")
    return [Source(str(file), file, file.parent.absolute()) for file in files]


def _is_saved_dataset(path: Path) -> bool:
    has_state = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return has_state or (path / "dataset_dict.json").is_file()


def _files_of_split(folder: Path, field: str, split: str) -> list[Path]:
    named = sorted(file for file in folder.glob(f"{split}.*") if format_suffix(file) in SUFFIXES)
    named = [file for file in named if file.suffix.lower() in PLAIN_SUFFIXES] or named
    if len(named) == 1:
        return named
    if len({format_suffix(file) for file in named}) > 1:
        raise ConfigError(f"{field}: the folder {folder} must have one data file named {split}.*")

    splits = _hub_layout(folder, field)
    # `datasets` calls files "train" when their names say nothing. They are then what was asked for.
    is_unnamed = list(splits) == ["train"] and not any(
        "train" in str(file).lower() for file in splits["train"]
    )
    if split not in splits and not is_unnamed:
        raise ConfigError(
            f"{field}: the folder {folder} has no {split!r} split, only "
            f"{', '.join(map(repr, splits))}; name the files, or a pattern that matches them"
        )
    files = splits["train" if is_unnamed else split]
    if others := [file for file in files if format_suffix(file) not in SUFFIXES]:
        raise ConfigError(
            f"{field}: {folder / others[0]} is no table; name the files that hold the rows, or "
            "pass what datasets.load_dataset makes of the folder"
        )
    if is_unnamed and not all(map(is_columnar, files)) and not _are_shards(files):
        raise ConfigError(
            f"{field}: the folder {folder} has no file named {split}.*, and its files are not "
            "numbered shards; name the files, or a pattern that matches them"
        )
    subsets = sorted({_subset_of(file, split) for file in files if split in str(file)})
    if len(subsets) > 1:
        raise ConfigError(
            f"{field}: the folder {folder} has {split} files in {', '.join(map(repr, subsets))}; "
            "name one of those folders, or a list of them"
        )
    shard = re.search(r"\d+-of-(\d+)", files[0].name)
    if shard and len(files) < int(shard[1]):
        logger.warning(
            f"{field}: {folder} has only {len(files)} of the {int(shard[1])} shards of {split!r}"
        )
    return [folder / file for file in files]


def _subset_of(file: Path, split: str) -> str:
    """Return the folder above the part of the path that names the split."""
    return str(Path(*takewhile(lambda part: split not in part, file.parts)))


def _are_shards(files: list[Path]) -> bool:
    """Say whether the files' names differ only in numbers and hashes."""
    return len({re.sub(r"[0-9a-f]{8,}|\d+", "", file.name) for file in files}) == 1


def _hub_layout(folder: Path, field: str) -> dict[str, list[Path]]:
    """Ask `datasets` for each split's files, which their names or the folder's README.md give."""
    import datasets

    root = folder.resolve()
    if glob.escape(str(root)) != str(root):  # `datasets` would take it for a pattern
        raise ConfigError(f"{field}: rename {root}, as a folder of shards cannot have *, ? or [")
    try:
        data_files = datasets.load_dataset_builder(str(root)).config.data_files
    except Exception as error:
        raise ConfigError(
            f"{field}: cannot choose data files in the folder {folder} ({_cause(error)}); "
            "name a folder inside it, or the files"
        ) from None
    return {
        str(split): [Path(os.path.relpath(file, root)) for file in files]
        for split, files in data_files.items()
    }


def _from_disk(folder: Path, field: str) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:
        raise ConfigError(
            f"{field}: {folder} is no whole saved data set: {_cause(error)}"
        ) from None


def _from_hub(field: str, default_split: str, name: str, subset: Any, split: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, subset, split=split or default_split)
    except Exception as error:
        raise ConfigError(
            f"{field}={name!r} is no file, and the hub says: {_cause(error)}"
        ) from None


def _cause(error: Exception) -> str:
    return textwrap.shorten(str(error), 600)
