"""Reads a code base, and follows TensorFlow's names from one of its files to another."""

import ast
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from estimator_heads.command.check.uses import Name, Reader, Use

_LIBRARIES = ("tensorflow", "tensorflow_estimator")


class CodeBase:
    """The Python files among some paths.

    Attributes:
        files: What was read from each.
        unreadable: For each of the others, a line and why.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.files: dict[Path, Reader] = {}
        self.unreadable: dict[Path, tuple[int, str]] = {}
        for file in dict.fromkeys(file for path in paths for file in _python_files(path)):
            self._read(file, {})
        # A module is known by its last name, since it is unknown where the program starts from.
        self._exports: dict[tuple[str, str], list[Name]] = {}
        for file, reader in self.files.items():
            module = file.absolute().parent.name if file.stem == "__init__" else file.stem
            for identifier, name in reader.exports.items():
                self._exports.setdefault((module, identifier), []).append(name)
        for file, reader in self.files.items():
            stars = {module.rpartition(".")[2] for module in reader.stars}
            exports = self._exports.items() if stars else ()
            if inherited := {key: names[0] for (module, key), names in exports if module in stars}:
                self._read(file, inherited)

    @property
    def skipped(self) -> int:
        """How many uses of TensorFlow's names the code guards."""
        return sum(is_tensorflows(name) for each in self.files.values() for name in each.skipped)

    def starts(self) -> list[list[str]]:
        """For each file that is a program, the arguments with which Python starts it."""
        programs = [file for file, reader in self.files.items() if reader.is_a_program]
        if not programs and len(self.files) == 1:
            programs = list(self.files)
        return [self._start_of(file) for file in programs]

    def _start_of(self, file: Path) -> list[str]:
        """A module that imports its own package must be run by its name."""
        path = Path(os.path.relpath(file)).with_suffix("")
        roots = {use.name.module.partition(".")[0] for use in self.files[file].uses}
        is_in_a_package = len(path.parts) > 1 and all(map(str.isidentifier, path.parts))
        if is_in_a_package and roots & {"", path.parts[0]}:
            return ["-m", ".".join(path.parts)]
        return [str(file)]

    def uses(self) -> Iterator[tuple[Path, Use]]:
        """Each use of a name of TensorFlow's that the code base does not define itself."""
        assigned = tuple(f"{name}." for reader in self.files.values() for name in reader.assigned)
        for file, reader in self.files.items():
            for use in reader.uses:
                name = self._followed(use.name)
                if is_tensorflows(name) and not f"{name}.".startswith(assigned):
                    yield file, dataclasses.replace(use, name=name)

    def _read(self, file: Path, inherited: Mapping[str, Name]) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.files[file] = Reader(ast.parse(file.read_bytes()), inherited)
        except SyntaxError as error:
            reason = f"Python 2, or else not valid Python 3 ({error.msg}), so it was not checked."
            self.unreadable[file] = error.lineno or 1, reason
        except (OSError, RecursionError, ValueError) as error:
            self.unreadable[file] = 1, f"It cannot be read ({error})."

    def _followed(self, name: Name, depth: int = 3) -> Name:
        """What a name stands for, if another file passes it on, as in `from compat import tf`."""
        parts = str(name).split(".")
        for place in range(1, len(parts)) if depth and not is_tensorflows(name) else ():
            origins = set(self._exports.get((parts[place - 1], parts[place]), ()))
            if len(origins) == 1:
                found = self._followed(origins.pop().extended(parts[place + 1 :]), depth - 1)
                if is_tensorflows(found):
                    return found
        return name


def is_tensorflows(name: Name) -> bool:
    return name.module.partition(".")[0] in _LIBRARIES


def _python_files(path: Path) -> Iterator[Path]:
    """A file itself, or a folder's, without those of hidden folders and virtual environments."""
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(folder, name)))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _is_foreign(folder: Path) -> bool:
    is_installed = folder.name == "site-packages" or (folder / "pyvenv.cfg").exists()
    return is_installed or folder.name.startswith(".")
