"""What every head offers, and the specs that are built from that."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estimator_heads import compat
from estimator_heads.distribute import replicas
from estimator_heads.export.outputs import ExportOutput, PredictOutput, flat_key
from estimator_heads.export.signatures import DEFAULT_KEY
from estimator_heads.heads.core import checks, sharing, summaries
from estimator_heads.heads.core.train_op import Training, train_op
from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.specs.metric_ops import MetricOps, as_pairs
from estimator_heads.specs.modes import ModeKeys, check_mode
from estimator_heads.specs.tpu_spec import HostCall, TPUEstimatorSpec

Features = Any
Metrics = dict[str, Any]
Predictions = dict[Any, tf.Tensor]
Penalties = Sequence[Any] | None


class Losses(NamedTuple):
    """The loss to minimize, and it and its parts by summary tag."""

    total: tf.Tensor
    by_tag: dict[str, tf.Tensor]


class Deferred(NamedTuple):
    """A metric update cut in two: tensors from the device, and what the host does with them."""

    tensors: Any
    finish: Callable[[Metrics, Any], Any]


def _snapshot(value: Any) -> Any:
    return value.copy() if isinstance(value, list | np.ndarray) else value


_Head = compat.estimator_class("Head")


class Head(_Head, metaclass=abc.ABCMeta):  # type: ignore[misc, valid-type]
    """Turns logits into predictions, a loss, metrics, a train op and serving signatures.

    To write a head, subclass `SingleHead`. A subclass of this class implements the three
    properties and four methods that are abstract here, as with `tf.estimator.Head`.

    Example:
        ```
        def model_fn(features, labels, mode):
            logits = tf.keras.layers.Dense(head.logits_dimension)(features["x"])
            return head.create_estimator_spec(features, mode, logits, labels, optimizer=optimizer)
        ```
    """

    constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """The positional and keyword arguments that the head was made with."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        head = object.__new__(cls)
        # Copied, so that a list which the caller goes on to change is still saved as it was.
        head.constructor_arguments = (
            tuple(map(_snapshot, args)),
            {name: _snapshot(value) for name, value in kwargs.items()},
        )
        return head

    @property
    @abc.abstractmethod
    def name(self) -> str | None:
        """Ends the keys of metrics and summaries, as in `auc/<name>`."""

    @property
    @abc.abstractmethod
    def logits_dimension(self) -> int:
        """The size of the last axis of the logits."""

    @property
    @abc.abstractmethod
    def loss_reduction(self) -> str:
        """A `Reduction`."""

    @abc.abstractmethod
    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> tf.Tensor:
        """The scalar to minimize. Under `tf.distribute` it is this replica's share of that."""

    @abc.abstractmethod
    def predictions(self, logits: Any, keys: Sequence[Any] | None = None) -> Predictions:
        """The predictions by key, or those in `keys`. Under XLA, strings are left out."""

    @abc.abstractmethod
    def metrics(self, regularization_losses: Penalties = None) -> Metrics:
        """New Keras metrics by key, for `update_metrics` to feed."""

    @abc.abstractmethod
    def update_metrics(
        self,
        eval_metrics: Metrics,
        features: Features,
        logits: Any,
        labels: Any,
        regularization_losses: Penalties = None,
    ) -> Metrics:
        """Adds a batch to the result of `metrics`, and returns that."""

    def encode_labels(self, labels: Any, weights: Any = None) -> Any:
        """Labels as dense numbers, which XLA and TPUs need. Call it in the `input_fn`.

        A label outside the vocabulary is an error, unless `weights` gives its row 0.
        """
        return labels

    def export_outputs(self, predictions: Predictions) -> dict[str, ExportOutput]:
        """The serving signatures of these predictions."""
        return dict.fromkeys([DEFAULT_KEY, "predict"], PredictOutput(predictions))

    def served_predictions(self, features: Features, logits: Any) -> Predictions:
        """The predictions of a spec or an export, which may pass features through."""
        return self.predictions(logits)

    def losses(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> Losses:
        """`loss`, together with the parts of it that are reported as summaries."""
        total = self.loss(
            labels=labels,
            logits=logits,
            features=features,
            mode=mode,
            regularization_losses=regularization_losses,
        )
        penalty = sharing.total_penalty(regularization_losses)
        total = replicas.current().adopt(total, penalty, self.loss_reduction)
        by_tag = {self._key("loss"): total}
        if penalty is not None:
            by_tag[self._key("regularization_loss")] = penalty
        return Losses(total, by_tag)

    def create_estimator_spec(
        self,
        features: Features,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        trainable_variables: Sequence[Any] | None = None,
        train_op_fn: Callable[[tf.Tensor], Any] | None = None,
        update_ops: Sequence[Any] | None = None,
        regularization_losses: Penalties = None,
    ) -> EstimatorSpec:
        """The spec for a `model_fn` to return.

        Args:
            features: The `model_fn`'s; weights and forwarded features are read from it.
            mode: One of `ModeKeys`.
            logits: `[batch, ..., logits_dimension]`.
            labels: As the head describes them. Not needed to predict.
            optimizer: A v1 or Keras optimizer, or a function that makes one.
            trainable_variables: Defaults to those that the loss depends on.
            train_op_fn: Instead of `optimizer`: makes the op, and advances the global step.
            update_ops: Run with each step, beside batch norm's updates, which need no wiring.
            regularization_losses: Scalars that are added to the loss.
        """
        training = (optimizer, trainable_variables, train_op_fn, update_ops)
        with sharing.one_reading_per_batch():
            fields, _ = self._fields(
                features, mode, logits, labels, training, regularization_losses
            )
            if mode == ModeKeys.EVAL:
                metrics = self.metrics(regularization_losses)
                fields["eval_metric_ops"] = self.update_metrics(
                    metrics, features, logits, labels, regularization_losses=regularization_losses
                )
        return EstimatorSpec(mode, **fields)

    def create_tpu_estimator_spec(
        self,
        features: Features,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        trainable_variables: Sequence[Any] | None = None,
        train_op_fn: Callable[[tf.Tensor], Any] | None = None,
        update_ops: Sequence[Any] | None = None,
        regularization_losses: Penalties = None,
        *,
        summary_dir: str | None = None,
    ) -> TPUEstimatorSpec:
        """`create_estimator_spec` for a `TPUEstimator`, with or without a TPU.

        Args:
            summary_dir: Where a `host_call` writes the losses of each training step.
        """
        training = (optimizer, trainable_variables, train_op_fn, update_ops)
        with sharing.one_reading_per_batch():
            fields, losses = self._fields(
                features, mode, logits, labels, training, regularization_losses
            )
            if mode == ModeKeys.EVAL:
                update = self._deferred_update(features, logits, labels, regularization_losses)
                fields["eval_metrics"] = self._eval_metrics(update, regularization_losses)
        if mode == ModeKeys.TRAIN and summary_dir is not None:
            fields["host_call"] = summaries.summary_host_call(losses, str(summary_dir))
        if compat.in_xla():
            fields["predictions"] = {flat_key(k): v for k, v in fields["predictions"].items()}
        return TPUEstimatorSpec(mode, **fields)

    def _create_tpu_estimator_spec(self, *args: Any, **kwargs: Any) -> TPUEstimatorSpec:
        """The name that `create_tpu_estimator_spec` has in `tf.estimator`."""
        return self.create_tpu_estimator_spec(*args, **kwargs)

    @property
    def _owner(self) -> str:
        """How error messages name this head."""
        return checks.owner(type(self), self.name)

    def _key(self, key: str) -> str:
        return key if self.name is None else f"{key}/{self.name}"

    def _fields(
        self,
        features: Features,
        mode: str,
        logits: Any,
        labels: Any,
        training: tuple[Any, Any, Any, Any],
        penalties: Penalties,
    ) -> tuple[dict[str, Any], Mapping[str, tf.Tensor]]:
        """The fields that both kinds of spec have, and the losses by summary tag."""
        check_mode(self._owner, mode)
        if mode == ModeKeys.PREDICT:
            predictions = self.served_predictions(features, logits)
            return {
                "predictions": predictions,
                "export_outputs": self.export_outputs(predictions),
            }, {}
        loss, by_tag = self.losses(labels, logits, features, mode, penalties)
        fields = {"predictions": self.predictions(logits), "loss": loss}
        if mode == ModeKeys.TRAIN:
            reported = summaries.add_summaries(by_tag)
            fields["train_op"] = train_op(self._owner, loss, Training(*training), reported)
        return fields, by_tag

    def _deferred_update(
        self, features: Features, logits: Any, labels: Any, penalties: Penalties
    ) -> Deferred:
        """Knowing nothing of the metrics, this sends the host all that they might read."""
        tensors = {"features": features, "logits": logits, "labels": labels}
        if (penalty := sharing.total_penalty(penalties)) is not None:
            tensors["penalty"] = penalty[None]

        def finish(metrics: Metrics, sent: dict[str, Any]) -> None:
            penalties = [tf.reduce_mean(sent.pop("penalty"))] if "penalty" in sent else None
            metrics |= self.update_metrics(metrics, **sent, regularization_losses=penalties)

        return Deferred(tensors, finish)

    def _eval_metrics(self, update: Deferred, penalties: Penalties) -> HostCall:
        leaves = tf.nest.flatten(update.tensors)
        sent = {f"tensor{i}": leaf for i, leaf in enumerate(leaves) if tf.is_tensor(leaf)}

        def on_the_host(**joined: tf.Tensor) -> MetricOps:
            arrived = [joined.get(f"tensor{i}", leaf) for i, leaf in enumerate(leaves)]
            metrics = self.metrics(None if penalties is None else [0.0])
            update.finish(metrics, tf.nest.pack_sequence_as(update.tensors, arrived))
            return as_pairs(metrics)

        return on_the_host, sent
