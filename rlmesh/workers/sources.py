"""The user's Python files as they were at one moment, and a worker's imports from that copy."""

import contextlib
import linecache
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

# The import path may hold a home folder, so the search for files not yet imported is bounded.
_MAX_ENTRIES = 20_000
_MAX_ENTRIES_OF_A_FOLDER = 5_000
_MAX_BYTES = 32 << 20
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class Sources:
    path: list[str]
    files: dict[Path, bytes]
    imported: dict[str, Path]  # the driver's modules, as not all are found by way of `path`

    @staticmethod
    def read() -> "Sources":
        """Copy the modules that this process has imported or could, except installed ones."""
        # An entry that is no path may be a mark for an importer, as of an editable install.
        path = [
            str(_absolute(entry) if os.access(entry or ".", os.F_OK) else entry)
            for entry in sys.path
        ]
        imported = dict(_imported_files())
        packages = [file.parent for file in imported.values() if file.name == "__init__.py"]
        folders = [_absolute(folder) for folder in path if not _is_installed(folder)]
        files = {}
        for file in dict.fromkeys([*imported.values(), *_python_files([*folders, *packages])]):
            with contextlib.suppress(OSError):
                files[file] = file.read_bytes()
        return Sources(path, files, imported)

    def install(self) -> None:
        """Make this process import from the copy. Any other module still comes from the disk."""
        sys.path[:] = self.path
        finder = _Finder(self)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        sys.addaudithook(finder.forget_written)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)


def _is_installed(path: str) -> bool:
    folders = f"{path}/"
    is_package = "/site-packages/" in folders or "/dist-packages/" in folders
    return is_package or folders.startswith(f"{_STANDARD_LIBRARY}/")


def _imported_files() -> Iterator[tuple[str, Path]]:
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(AttributeError):
            file = object.__getattribute__(module, "__file__")  # which wakes no lazy module
            if isinstance(file, str) and file.endswith(".py") and not _is_installed(file):
                yield name, _absolute(file)


def _python_files(roots: Iterable[Path]) -> Iterator[Path]:
    """Yield the files in and below the folders, the nearest first, up to the bounds."""
    folders = deque(dict.fromkeys(roots))
    seen = set(folders)
    entries_left = _MAX_ENTRIES
    bytes_left = _MAX_BYTES
    while folders and entries_left > 0:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, _MAX_ENTRIES_OF_A_FOLDER):
                entries_left -= 1
                if entry.name.startswith((".", "__pycache__")) or _is_installed(entry.path):
                    continue
                if entry.is_dir():
                    if (folder := Path(entry.path)) not in seen:
                        seen.add(folder)
                        folders.append(folder)
                elif entry.name.endswith(".py") and entry.is_file():
                    size = entry.stat().st_size
                    if size <= bytes_left:
                        bytes_left -= size
                        yield Path(entry.path)


class _Finder:
    def __init__(self, sources: Sources) -> None:
        self._files = dict(sources.files)
        self._imported = sources.imported
        self._folders = {folder for file in self._files for folder in file.parents}
        self._names = {path.stem for path in (*self._files, *self._folders)}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Search in Python's own order, as if the copied files were on the disk."""
        last = name.rpartition(".")[2]
        if last not in self._names:
            return None
        portions = []
        for folder in sys.path if path is None else path:
            base = _absolute(folder) / last
            on_disk = PathFinder.find_spec(name, [str(folder)])
            if on_disk and on_disk.loader and not isinstance(on_disk.loader, SourceFileLoader):
                return None  # compiled, which wins over a source of the same name
            for file in (base / "__init__.py", base.with_name(f"{last}.py")):
                if file in self._files:
                    return self._spec(name, file)
            if on_disk and on_disk.loader:
                return None
            if base in self._folders:
                portions.append(str(base))
        if self._imported.get(name) in self._files:
            return self._spec(name, self._imported[name])
        if portions and not any(Path(portion).exists() for portion in portions):
            namespace = ModuleSpec(name, None, is_package=True)
            namespace.submodule_search_locations = portions
            return namespace
        return None

    def forget_written(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A file that this process writes, such as a model's program, is meant to be read anew."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            file = arguments[0]
        elif event == "os.rename":
            file = arguments[1]
        else:
            return
        with contextlib.suppress(TypeError, OSError):
            self._files.pop(_absolute(file), None)

    def _spec(self, name: str, file: Path) -> ModuleSpec | None:
        return spec_from_file_location(name, file, loader=_Loader(name, file, self._files[file]))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, source: bytes) -> None:
        super().__init__(name, str(file))
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        lines = [f"{line}\n" for line in decode_source(self._source).split("\n")]
        linecache.cache[self.path] = len(self._source), None, lines, self.path  # for tracebacks
        return code
