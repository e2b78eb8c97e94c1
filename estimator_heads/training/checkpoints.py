"""Checkpoints from which the plain loop resumes."""

import os

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.compat import keras_compat
from estimator_heads.training import gradients, workers
from estimator_heads.training.model import HeadModel
from estimator_heads.type_aliases import Path


class Checkpoints:
    """Restores the latest checkpoint in a directory, and lets `train_epoch` add to them.

    A checkpoint holds the variables, the optimizer with its step, and the position in the data.

    Args:
        model: Compiled, with its variables made.
        directory: The same for every worker. Only the chief writes there.
        every: Saves after this many batches of an epoch, as well as at its end.
        keep: How many checkpoints to keep.

    Attributes:
        epoch: How many epochs are finished.
        batch: How many batches of the next epoch the model has trained on.

    Example:
        ```
        checkpoints = Checkpoints(model, "run")
        while checkpoints.epoch < 10:
            train_epoch(model, dataset, checkpoints=checkpoints)
        ```
    """

    def __init__(
        self,
        model: HeadModel,
        directory: Path,
        *,
        every: int = 1000,
        keep: int = 3,
    ) -> None:
        self.every = validation.count("Checkpoints", "every", every, 1)
        keep = validation.count("Checkpoints", "keep", keep, 1)
        if getattr(model, "optimizer", None) is None or not model.body.built:
            raise ValueError(
                "Checkpoints: model must be compiled and built. Give its body an Input, or call "
                "the model on a batch, and then call compile(optimizer=...)."
            )
        self.model, self._optimizer = model, model.optimizer
        self._strategy = model.distribute_strategy
        with self._strategy.scope():
            gradients.build(model.optimizer, model.trainable_variables)
            self._position = tf.Variable([0, 0], trainable=False, dtype=tf.int64)
        # The variables are also listed by themselves, because under Keras 3 a checkpoint of the
        # body misses its seeds, and the layers that it keeps in a list.
        variables = [keras_compat.tf_variable(variable) for variable in model.body.variables]
        self._checkpoint = tf.train.Checkpoint(
            body=model.body, variables=variables, optimizer=model.optimizer, place=self._position
        )
        # Create the save counter now. A restore would create it inside the strategy's scope, where
        # that is a collective op which not every worker reaches.
        _ = self._checkpoint.save_counter
        self._manager = tf.train.CheckpointManager(self._checkpoint, os.fsdecode(directory), keep)
        if latest := self._manager.latest_checkpoint:
            self._restore(latest)
        self.epoch, self.batch = map(int, self._position.numpy())
        self._check_workers_agree()

    def belongs_to(self, model: HeadModel) -> bool:
        """Whether these are checkpoints of this model, with the optimizer that it has now."""
        return model is self.model and model.optimizer is self._optimizer

    def save(self) -> None:
        """Writes a checkpoint now. Every worker must call it.

        Raises:
            FloatingPointError: A weight is NaN. Nothing is written.
        """
        for variable in self.model.weights:
            value = tf.convert_to_tensor(keras_compat.tf_variable(variable))
            if value.dtype.is_floating and tf.reduce_any(tf.math.is_nan(value)):
                raise FloatingPointError(
                    f"Checkpoints: {getattr(variable, 'path', variable.name)} holds NaN, so "
                    "nothing was saved. The earlier checkpoints are intact."
                )
        self._position.assign([self.epoch, self.batch])
        if workers.is_chief(self._strategy):
            self._manager.save()
        else:
            with workers.scratch_path() as path:
                self._checkpoint.save(path)

    def _restore(self, path: str) -> None:
        try:
            with self._strategy.scope():
                self._checkpoint.restore(path).assert_existing_objects_matched()
        except (AssertionError, ValueError) as error:
            raise ValueError(
                f"Checkpoints: directory must hold checkpoints of this model and optimizer, "
                f"got {path!r}: {error!s:.300}"
            ) from error
        keras_compat.refresh_normalization(self.model.body)

    def _check_workers_agree(self) -> None:
        """Raises if workers restored different checkpoints, and so would train different models."""
        if self._strategy.num_replicas_in_sync == 1:
            return
        own = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([[self.epoch, self.batch]])
        )
        gathered = self._strategy.gather(own, 0).numpy().tolist()
        positions = sorted({(epoch, batch) for epoch, batch in gathered})
        if len(positions) > 1:
            raise ValueError(
                f"Checkpoints: every worker must see the same {self._manager.directory!r}, "
                f"got checkpoints at (epoch, batch) {positions}."
            )
