"""Modules that stand for those of `tf.estimator` and `tf.contrib`, filled from `old_names`."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from estimator_heads.compat import graph_internals
from estimator_heads.legacy import advice, old_names


class OldModule(types.ModuleType):
    """Finds a name when it is first asked for, and answers a missing one with advice."""

    def __init__(self, key: str) -> None:
        family, dot, rest = key.partition(".")
        super().__init__(old_names.PATHS[family] + dot + rest)
        self._key, self.__path__ = key, []

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in self._names_for_a_star() if hasattr(self, each)]
        if name.startswith("__"):
            raise AttributeError(name)
        if (key := _key_of(f"{self._key}.{name}")) is not None:
            return module_for(key)
        found = None
        for source, old, new in _entries(self._key):
            try:
                if old == "*" and source == "tf_slim.nets":  # That package imports none of them.
                    return _load(f"{source}.{name}")
                if old in (name, "*"):
                    return getattr(_load(source), name if old == "*" else new)
            except ImportError:
                found = advice.for_a_package(source.partition(".")[0]) or found
            except AttributeError as error:
                found = advice.USE_KERAS_2 if "Keras 3" in str(error) else found
        typed = self.__name__.replace(old_names.PATHS["contrib"], "tf.contrib")
        found = found or advice.for_a_name(self._key, name)
        raise advice.MissingNameError(f"Our {typed} has no {name}.", found)

    def __dir__(self) -> list[str]:
        return sorted({old for _, old, _ in _entries(self._key) if old[0] not in "_*"})

    def _names_for_a_star(self) -> list[str]:
        names = set(dir(self))
        for source in (source for source, old, _ in _entries(self._key) if old == "*"):
            with contextlib.suppress(ImportError, AttributeError):
                names |= {name for name in dir(_load(source)) if not name.startswith("_")}
        return sorted(names)


@functools.cache
def module_for(key: str) -> OldModule:
    return OldModule(key)


def provide(path: str, key: str) -> OldModule:
    """Makes a module of the table, and all below it, importable under this path."""
    sys.modules[path] = module = module_for(key)
    return module


def link(path: str, real: str) -> None:
    """Makes a real package, and all below it, importable under another path too."""
    sys.modules[path] = module = _Link(path, real)
    parent, _, name = path.rpartition(".")
    setattr(sys.modules[parent], name, module)


class _Link(types.ModuleType):
    """A package whose modules are another's. With an empty path, none is loaded a second time."""

    def __init__(self, path: str, real: str) -> None:
        super().__init__(path)
        self._real, self.__path__ = real, []

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or importlib.util.find_spec(f"{self._real}.{name}") is None:
            raise AttributeError(f"module {self._real!r} has no attribute {name!r}")
        found = importlib.import_module(f"{self._real}.{name}")
        is_a_package = hasattr(found, "__path__")
        return _Link(f"{self.__name__}.{name}", found.__name__) if is_a_package else found


@functools.cache
def restore_moved_names() -> None:
    """Puts back what TensorFlow has only moved within `tensorflow.python`. It replaces nothing."""
    for path, lines in old_names.MOVED_NAMES.items():
        names = vars(importlib.import_module(f"tensorflow.python.{path}"))
        for source, old, new in _parsed(lines):
            if old not in names:
                names[old] = getattr(_load(f"tensorflow.python.{source}"), new)
    for key in old_names.MOVED_MODULES:
        path = f"tensorflow.{key}"
        parent, _, name = path.rpartition(".")
        is_outermost = key.rpartition(".")[0] not in old_names.MOVED_MODULES
        if is_outermost and importlib.util.find_spec(path) is None:
            setattr(sys.modules[parent], name, provide(path, key))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the submodules of any `OldModule`, and gives `from ... import X` the same advice.

    That statement discards the module's `AttributeError`, and goes on to look for a submodule `X`.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        parent, _, name = fullname.rpartition(".")
        if not isinstance(sys.modules.get(parent), OldModule | _Link):
            return None
        try:
            found = getattr(sys.modules[parent], name)
        except AttributeError as error:
            raise ImportError(str(error)) from error
        return importlib.machinery.ModuleSpec(fullname, self, loader_state=found)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


def _key_of(path: str) -> str | None:
    return old_names.LINKS.get(path, path if path in old_names.MODULES else None)


def _entries(key: str) -> Iterator[tuple[str, str, str]]:
    """Each name of a module: its source, its old spelling and its new."""
    return _parsed(old_names.MODULES[key])


def _parsed(lines: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    for line in lines:
        source, _, names = line.partition(":")
        for name in names.split():
            old, _, new = name.partition("=")
            yield source, old, new or old


def _load(source: str) -> object:
    """TensorFlow's public modules are attributes, and not all of them can be imported."""
    if source == "tensorflow" or (source.startswith("tensorflow.") and ".python." not in source):
        return operator.attrgetter(source)(_REAL)
    if source.startswith("tf_slim"):
        graph_internals.restore_the_name_of_tensor()
    return importlib.import_module(source, "estimator_heads")


_REAL = types.SimpleNamespace(tensorflow=importlib.import_module("tensorflow"))
sys.meta_path.append(_Finder())
contrib = provide("estimator_heads.contrib", "contrib")
"""What is here of `tf.contrib`, as `eh.contrib`."""
