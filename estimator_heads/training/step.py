"""The one step that Keras's `fit` and the plain loop both run."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_heads.heads.core import sharing
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.training import gradients, inputs
from estimator_heads.training.tally import Tally


class Step:
    """Runs a `HeadModel` on a batch, and adds the outcome to `tally`.

    Attributes:
        unlogged: The loop's loss sums since its last summary, which may be of an earlier epoch.
        endless: The last endless dataset that the loop trained on, and its iterator.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        with model.distribute_strategy.scope():
            self.tally = Tally(model.head)
        self.start_over()

    def on_this_replica(self, batch: Any, training: bool) -> None:
        """`batch` is `(features, labels)` or `(features, labels, sample_weight)`."""
        model, mode = self._model, ModeKeys.TRAIN if training else ModeKeys.EVAL
        given, labels, sample_weight = tf.keras.utils.unpack_x_y_sample_weight(batch)
        features = inputs.for_head(given, labels, sample_weight)
        tape = tf.GradientTape()
        with sharing.one_reading_per_batch():
            with tape if training else contextlib.nullcontext():
                logits = model(given, training=training)
                penalties = model.losses  # Now: once this waits for a replica, they are that one's.
                rows = tf.cast(tf.shape(tf.nest.flatten(logits)[0])[0], tf.float32)
                all_rows = _sum_over_replicas(rows)
                penalties = _weighted(penalties, rows, all_rows)
                total, by_tag = model.head.losses(labels, logits, features, mode, penalties)
            model.head.update_metrics(self.tally.metrics, features, logits, labels, penalties)
        self.tally.add_losses(total, by_tag, rows, all_rows)
        if training:
            gradients.minimize(model.optimizer, total, model.trainable_variables, tape)

    def on_all_replicas(self, batch: Any, training: bool) -> tf.Tensor:
        """Runs a distributed batch as the model was compiled to, and returns the loss sums."""
        return self._distributed(training)(batch)

    def logits(self, features: Any) -> Any:
        """For predicting. Only this much goes through XLA, which has no class names or ids."""
        model = self._model
        if self._xla_body is None:
            return model(features, training=False)
        return self._xla_body(inputs.for_body(model.body, model.head, features, model.dtype))

    def start_over(self, jit_compile: bool = False) -> None:
        """Forgets what belongs to the model's last `compile`."""
        self.unlogged: Any = 0.0
        self.endless: tuple[Any, Any] = (None, None)
        self._distributed = functools.cache(self._distribute)
        self._xla_body = None
        if jit_compile:
            self._xla_body = _traced(lambda x: self._model.body(x, training=False), True)

    def _distribute(self, training: bool) -> Callable[[Any], tf.Tensor]:
        def replica_step(batch: Any) -> None:
            self.on_this_replica(batch, training)

        step = replica_step if self._xla_body is None else _traced(replica_step, True)

        def run(batch: Any) -> tf.Tensor:
            self._model.distribute_strategy.run(step, (batch,))
            return self.tally.losses.state()

        return run if self._model.run_eagerly else _traced(run)


def _traced(function: Callable[[Any], Any], jit_compile: bool | None = None) -> Any:
    return tf.function(function, autograph=False, jit_compile=jit_compile, reduce_retracing=True)


def _sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    return value if context.num_replicas_in_sync == 1 else context.all_reduce("sum", value)


def _weighted(penalties: list[Any], rows: tf.Tensor, all_rows: tf.Tensor) -> list[Any] | None:
    """The head averages penalties over replicas, but those on activations are means over rows."""
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    if replicas == 1:
        return penalties or None
    factor = replicas * rows / all_rows
    return [tf.math.multiply_no_nan(tf.cast(p, tf.float32), factor) for p in penalties] or None
