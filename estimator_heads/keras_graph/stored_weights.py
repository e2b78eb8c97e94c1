"""Reads from a checkpoint, outside any graph, the weights that an Estimator would predict with."""

import numpy as np
import numpy.typing as npt

from estimator_heads.checkpoints import integrity, matching, weights
from estimator_heads.keras_graph import averages


class StoredWeights:
    """A checkpoint's variables by name, even if it is one of `tf.train.Checkpoint`.

    Attributes:
        path: The checkpoint.
        entries: The shape and type of each variable.
        model_weights: The names of those that are no state of an optimizer or a metric.
    """

    def __init__(self, path: str) -> None:
        self.path, self._reader = path, integrity.reader(path)
        entries = matching.entries_of(path)
        self._keys = matching.keys_by_name(path) if matching.OBJECT_GRAPH in entries else {}
        self.entries = {name: entries[key] for name, key in self._keys.items()} or entries
        self.model_weights = weights.model_weights(self.entries)
        self._keys |= averages.stored_in(path)

    def value(self, name: str) -> npt.NDArray[np.generic]:
        """The variable, whole if it was partitioned, or its moving average if it has one."""
        return np.asarray(self._reader.get_tensor(self._keys.get(name, name)))
