"""Keras's progress bar, with only the main figures. Callbacks and the history get them all."""

from collections.abc import Mapping

import tensorflow as tf

from estimator_heads.compat import keras_compat
from estimator_heads.metrics.keys import main_figures

_Logs = Mapping[str, object] | None
_Bar = tf.keras.callbacks.ProgbarLogger


class _MainFigures(_Bar):  # type: ignore[misc, valid-type]
    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        super().on_train_batch_end(batch, main_figures(logs or {}))

    def on_test_batch_end(self, batch: int, logs: _Logs = None) -> None:
        super().on_test_batch_end(batch, main_figures(logs or {}))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, main_figures(logs or {}))

    def on_test_end(self, logs: _Logs = None) -> None:
        super().on_test_end(main_figures(logs or {}))


def with_our_bar(callbacks: object, verbose: object) -> object:
    """The `callbacks` of `fit` or `evaluate`. Keras adds its own bar only if they have none."""
    listed = [each for each in tf.nest.flatten(callbacks) if each is not None]
    if verbose == 0 or any(isinstance(x, _Bar | tf.keras.callbacks.CallbackList) for x in listed):
        return callbacks
    return [*listed, _MainFigures() if keras_compat.KERAS_3 else _MainFigures("steps")]
