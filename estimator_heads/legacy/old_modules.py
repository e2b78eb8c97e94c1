"""Modules that stand for those of `tf.estimator` and `tf.contrib`, filled from `old_names`."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from estimator_heads.compat import graph_internals
from estimator_heads.legacy import old_names

_SLIM_ADVICE = 'It needs tf-slim and Keras 2: pip install ".[tf-slim,tf-keras]" in this project.'


class OldModule(types.ModuleType):
    """Finds a name when it is first asked for, and answers a missing one with advice."""

    def __init__(self, key: str) -> None:
        family, dot, rest = key.partition(".")
        super().__init__(old_names.PATHS[family] + dot + rest)
        self._key, self.__path__ = key, []
        self.__all__ = sorted({old for _, old, _ in _entries(key) if old[0] not in "_*"})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (key := _key_of(f"{self._key}.{name}")) is not None:
            return module_for(key)
        advice = None
        for source, old, new in _entries(self._key):
            try:
                if old == "*" and source == "tf_slim.nets":  # That package imports none of them.
                    return _load(f"{source}.{name}")
                if old in (name, "*"):
                    return getattr(_load(source), name if old == "*" else new)
            except ImportError:
                advice = _SLIM_ADVICE if source.startswith("tf_slim") else advice
            except AttributeError as error:
                advice = str(error) if "Keras 3" in str(error) else advice
        typed = self.__name__.replace(old_names.PATHS["contrib"], "tf.contrib")
        raise AttributeError(f"Our {typed} has no {name}. {advice or self._advice(name)}")

    def __dir__(self) -> list[str]:
        return list(self.__all__)

    def _advice(self, name: str) -> str:
        for starts, advice in old_names.ADVICE.items():
            if name.startswith(starts):
                return advice
        return (
            old_names.CONTRIB_ADVICE
            if self._key.startswith("contrib")
            else old_names.GENERAL_ADVICE
        )


@functools.cache
def module_for(key: str) -> OldModule:
    return OldModule(key)


def provide(path: str, key: str) -> OldModule:
    """Makes a module of the table, and all below it, importable under this path."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
    sys.modules[path] = module = module_for(key)
    return module


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the submodules of any `OldModule`, and gives `from ... import X` the same advice.

    That statement discards the module's `AttributeError`, and goes on to look for a submodule `X`.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        parent, _, name = fullname.rpartition(".")
        if not isinstance(sys.modules.get(parent), OldModule):
            return None
        try:
            found = getattr(sys.modules[parent], name)
        except AttributeError as error:
            raise ImportError(str(error)) from None
        return importlib.machinery.ModuleSpec(fullname, self, loader_state=found)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


def _key_of(path: str) -> str | None:
    return old_names.LINKS.get(path, path if path in old_names.MODULES else None)


def _entries(key: str) -> Iterator[tuple[str, str, str]]:
    """Each name of a module: its source, its old spelling and its new."""
    for line in old_names.MODULES[key]:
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
_FINDER = _Finder()
contrib = provide("estimator_heads.contrib", "contrib")
"""What is here of `tf.contrib`, as `eh.contrib`."""
