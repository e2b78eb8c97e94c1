"""Keeps the modules of earlier releases importable, for programs and for pickles."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Sequence

_NOW_IN_HEADS_CORE = """
    base checks classifier custom_loss foreign label_sets penalties sharing sigmoid single tensors
    top_k tracing vocabulary weights
"""

# Each released module, and the modules that hold its names today.
MOVED = {
    **{f"heads.{name}": [f"heads.core.{name}"] for name in _NOW_IN_HEADS_CORE.split()},
    "heads.arguments": ["validation", "heads.core.arguments"],
    "legacy.launcher": ["command.main"],
    "runner.install": ["legacy.install"],
    "runner.tpu": ["tpu.estimator", "tpu"],
    "specs.graphs": ["graphs"],
    "specs.model_fn": ["model_fn"],
    "specs.replicas": ["distribute.replicas"],
    "specs.summaries": ["heads.core.summaries"],
    "specs.train_op": ["heads.core.train_op"],
    "tpu_check": [],
    "tpu_check.check": ["tpu.check"],
    "tpu_check.graph": ["tpu.graph"],
    "tpu_check.lint": ["tpu.lint"],
}


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "estimator_heads" or name not in MOVED:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=not MOVED[name])

    def exec_module(self, module: types.ModuleType) -> None:
        for home in MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"estimator_heads.{home}"))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


def provide() -> None:
    """Makes each released path importable."""
    sys.meta_path.append(_MovedModules())


def import_all() -> None:
    """Makes each released path an attribute of its package, as it used to be."""
    for name in MOVED:
        importlib.import_module(f"estimator_heads.{name}")
