"""Python runs this as a launched program starts, and as each of its children does.

The old names are set up when the program first imports TensorFlow or Keras. So whatever it sets
before that, such as `CUDA_VISIBLE_DEVICES`, counts as it does under `python`.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path

_LIBRARIES = {"estimator_heads", "keras", "tensorflow", "tensorflow_estimator", "tf_keras"}
_FOLDER = Path(__file__).parent


class _FirstImport:
    """Takes over the first import of any of the libraries, and then steps aside."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _LIBRARIES:
            return None
        # A program may only be asking where the library is.
        found = importlib.machinery.PathFinder.find_spec(name) or importlib.machinery.ModuleSpec(
            name, None
        )
        found.loader = self  # type: ignore[assignment]
        return found

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        sys.meta_path.remove(self)
        del sys.modules[module.__name__]
        if importlib.util.find_spec("estimator_heads") is None:  # It ran from its checkout.
            sys.path.append(str(_FOLDER.parents[2]))
        importlib.import_module("estimator_heads.command.prepare").prepare()
        importlib.import_module(module.__name__)


def _start() -> None:
    sys.path[:] = [each for each in sys.path if each != str(_FOLDER)]
    if json.loads(os.environ.get("ESTIMATOR_HEADS_RUN", "{}")).get("prefix") == sys.prefix:
        sys.meta_path.insert(0, _FirstImport())
    # The environment may have a `sitecustomize` of its own, which this one hides.
    if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start()
