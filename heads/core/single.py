"""The base of every head that has one output: all that is not a head's own is written here."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_heads import compat, validation
from estimator_heads.distribute import replicas
from estimator_heads.export.outputs import ExportOutput, PredictOutput
from estimator_heads.export.signatures import DEFAULT_KEY, default_output
from estimator_heads.heads.core import arguments, checks, sharing, tensors, weights
from estimator_heads.heads.core.base import (
    Deferred,
    Features,
    Head,
    Metrics,
    Penalties,
    Predictions,
)
from estimator_heads.heads.core.checks import Checks
from estimator_heads.heads.core.custom_loss import CustomLoss
from estimator_heads.heads.core.tracing import Traces
from estimator_heads.metrics.accumulator import Accumulator
from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.batch import Batch, Kind, Task
from estimator_heads.metrics.layout import MetricLayout, Packed, layout_of
from estimator_heads.metrics.means import AverageLoss
from estimator_heads.metrics.running import RunningMetric, running_metrics
from estimator_heads.specs.modes import SUM_OVER_NONZERO_WEIGHTS, Reduction, read_reduction


class _Inputs(NamedTuple):
    """A batch as dense tensors, not yet checked."""

    logits: tf.Tensor
    labels: tf.Tensor
    weights: tf.Tensor | None = None
    sample_weights: tf.Tensor | None = None
    steps: tf.Tensor | None = None


class SingleHead(Head):
    """A head with one output. A subclass states `unreduced_loss`, and whatever else is its own.

    The methods to override see float32 `[rows, width]` tensors, however many axes the user's had;
    `numeric_predictions` and `activation` also see the logits with all their axes.

    Args:
        task: What the head predicts.
        weight_column: A feature's name, or a numeric column. Weights are `[batch, ...]` or
            `[batch, ..., 1]`; a weight of 0 masks its row, whatever that holds.
        loss_reduction: A `Reduction`.
        loss_fn: Replaces `unreduced_loss`: a function of `(labels, logits)` and optionally
            `features`, or a Keras loss object.
        name: Ends the keys of metrics and summaries.
        extra_metrics: `Metric` objects to report beside the head's own.
        forward_features: Names of features, such as row ids, to add to predictions and exports.

    Example:
        ```
        class AbsoluteErrorHead(SingleHead):
            def __init__(self, **options):
                super().__init__(Task(Kind.REGRESSION, columns=1), **options)

            def unreduced_loss(self, labels, logits):
                return tf.abs(labels - logits)
        ```
    """

    def __init__(
        self,
        task: Task,
        weight_column: Any = None,
        loss_reduction: str = Reduction.SUM_OVER_BATCH_SIZE,
        loss_fn: Any = None,
        name: str | None = None,
        *,
        extra_metrics: Sequence[Metric] | None = None,
        forward_features: Sequence[str] | None = None,
    ) -> None:
        self.task, self._name = task, None
        if name is not None:
            (self._name,) = validation.words(self._owner, "name", [name])
        weights.check_column(self._owner, weight_column)
        self.weight_column, self._loss_reduction = weight_column, loss_reduction
        self._reduction = read_reduction(self._owner, loss_reduction)
        self._custom_loss = None if loss_fn is None else CustomLoss(self._owner, loss_fn, task)
        self._extra_metrics = arguments.metrics(self._owner, extra_metrics, task)
        self._forwarded = validation.words(self._owner, "forward_features", forward_features)
        self._traces = Traces()

    # What a head may state.

    @abc.abstractmethod
    def unreduced_loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """`[rows, task.loss_width]`."""

    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        """Probabilities or predicted values: what metrics see as `batch.predictions`."""
        return logits

    def numeric_predictions(self, logits: tf.Tensor) -> Predictions:
        return {"predictions": self.activation(logits)}

    def string_predictions(self, numeric: Predictions) -> Predictions:
        return {}

    def signatures(self, predictions: Predictions) -> dict[str, ExportOutput]:
        """Outputs beside `predict`. The first is the default wherever Serving can run it."""
        return {}

    def own_metrics(self) -> list[Metric]:
        """Metrics beside `average_loss`."""
        return []

    def valid_labels(self, labels: tf.Tensor) -> tuple[tf.Tensor, str]:
        """Which labels are allowed, and the end of the sentence "labels must be ..."."""
        return tf.math.is_finite(labels), "finite"

    def training_labels(self, labels: tf.Tensor) -> tf.Tensor:
        """The labels that the loss sees, where they are not those that the metrics see."""
        return labels

    def class_weights(self, labels: tf.Tensor) -> tf.Tensor | None:
        """Factors of the weights that apply to the loss, and to no other metric."""
        return None

    def dense_labels(self, labels: Any, weights: Sequence[Any]) -> tf.Tensor:
        """The user's labels as one dense tensor, which may still be strings."""
        return tensors.as_tensor(self._owner, "labels", labels)

    def read_labels(
        self, labels: tf.Tensor, logits: tf.Tensor, masked: tf.Tensor | None, checks: Checks
    ) -> tf.Tensor:
        """Checked labels as rows, with zeros where `masked`."""
        labels = tensors.as_floats(self._owner, "labels", labels)
        labels = tensors.aligned("labels", labels, logits, [self.task.label_width], checks)
        labels = tensors.zeroed(labels, masked)
        valid, expectation = self.valid_labels(labels)
        checks.require(valid, labels, f"labels must be {expectation}", masked)
        return labels

    # What every head gets.

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def logits_dimension(self) -> int:
        return self.task.columns

    @property
    def loss_reduction(self) -> str:
        return self._loss_reduction

    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> tf.Tensor:
        loss = sharing.once(self._reduced_loss, features, logits, labels)
        penalty = sharing.total_penalty(regularization_losses)
        return loss if penalty is None else loss + penalty

    def predictions(self, logits: Any, keys: Sequence[str] | None = None) -> Predictions:
        with checks.as_value_errors(self._owner):
            logits = tensors.read_logits(logits, self.logits_dimension, Checks(self._owner))
        predictions = self.numeric_predictions(logits)
        if not compat.in_xla() and not (keys and predictions.keys() >= set(keys)):
            predictions |= self.string_predictions(predictions)
        if not predictions.keys() >= set(keys or ()):
            raise ValueError(f"{self._owner}: keys must be among {list(predictions)}, got {keys}.")
        return {key: predictions[key] for key in keys or predictions}

    def served_predictions(self, features: Features, logits: Any) -> Predictions:
        predictions = self.predictions(logits)
        for key in self._forwarded:
            if key in predictions:
                raise ValueError(f"{self._owner}: forward_features hides the prediction {key!r}.")
            value = weights.feature(self._owner, "forward_features", key, features)
            predictions[key] = tf.identity(value)
        return predictions

    def export_outputs(self, predictions: Predictions) -> dict[str, ExportOutput]:
        predict, others = PredictOutput(predictions), self.signatures(predictions)
        # Classify and regress have no room for forwarded features.
        preferred = None if self._forwarded else next(iter(others.values()), None)
        return {DEFAULT_KEY: default_output(preferred, predict), **others, "predict": predict}

    def metrics(self, regularization_losses: Penalties = None) -> Metrics:
        metrics: Metrics = running_metrics(Accumulator(self._layout), suffix=self._key(""))
        if regularization_losses is not None:
            metrics |= sharing.step_mean(self._key("regularization_loss"))
        return metrics

    def update_metrics(
        self,
        eval_metrics: Metrics,
        features: Features,
        logits: Any,
        labels: Any,
        regularization_losses: Penalties = None,
    ) -> Metrics:
        sums, add = self._sums(features, logits, labels, regularization_losses)
        add(eval_metrics, sums)
        return eval_metrics

    def _deferred_update(
        self, features: Features, logits: Any, labels: Any, penalties: Penalties
    ) -> Deferred:
        if type(self).update_metrics is not SingleHead.update_metrics:
            return super()._deferred_update(features, logits, labels, penalties)
        return self._sums(features, logits, labels, penalties)

    def _sums(self, features: Features, logits: Any, labels: Any, penalties: Penalties) -> Deferred:
        sums = [replicas.current().gather(self._run(self._pack, features, logits, labels))]
        if (penalty := sharing.total_penalty(penalties)) is not None:
            sums.append(sharing.step_sums(penalty))
        return Deferred(sums, self._add)

    def _add(self, metrics: Metrics, sums: Sequence[Packed | None]) -> None:
        own = next(filter(None, (metrics.get(self._key(key)) for key in self._layout.keys)), None)
        if not isinstance(own, RunningMetric) or own.accumulator.layout != self._layout:
            raise ValueError(
                f"{self._owner}: eval_metrics must come from this head's metrics(), "
                f"got {list(metrics)}."
            )
        own.accumulator.add(sums[0])
        if len(sums) > 1 and (key := self._key("regularization_loss")) in metrics:
            metrics[key].accumulator.add(sums[1])

    @functools.cached_property
    def _layout(self) -> MetricLayout:
        metrics = [AverageLoss(), *self.own_metrics(), *self._extra_metrics]
        try:
            return layout_of(self.task, self.logits_dimension, metrics)
        except ValueError as error:
            raise ValueError(f"{self._owner}: {error}.") from error

    def _reduced_loss(self, features: Features, logits: Any, labels: Any) -> tf.Tensor:
        return self._run(self._loss, features, logits, labels)

    def _run(
        self, compute: Callable[..., Any], features: Features, logits: Any, labels: Any
    ) -> Any:
        with checks.as_value_errors(self._owner):
            inputs = sharing.once(self._inputs, features, logits, labels)
            if self._runs_user_code:
                return compute(inputs, features)
            return self._traces.call(compute, inputs)

    @property
    def _runs_user_code(self) -> bool:
        """A trace would freeze the Python state that a user's function reads."""
        return self._custom_loss is not None

    def _inputs(self, features: Features, logits: Any, labels: Any) -> _Inputs:
        logits = tensors.as_tensor(self._owner, "logits", logits)
        given = (
            weights.column_weights(self._owner, self.weight_column, features),
            weights.optional_feature(self._owner, weights.SAMPLE_WEIGHT, features),
            weights.optional_feature(self._owner, weights.STEP_MASK, features),
        )
        return _Inputs(logits, self.dense_labels(labels, given), *given)

    def _pack(self, inputs: _Inputs, features: Features = None) -> Packed:
        return self._layout.pack(sharing.once(self._batch, inputs, features))

    def _loss(self, inputs: _Inputs, features: Features = None) -> tf.Tensor:
        return replicas.current().reduce(*self._loss_terms(inputs, features))

    def _loss_terms(self, inputs: _Inputs, features: Features) -> tuple[Any, Any]:
        """The loss as a numerator and a denominator, so that copies of a model can add theirs."""
        batch = sharing.once(self._batch, inputs, features)
        # The tasks of a multi-task head are each reduced alone, then added.
        axis = 0 if self.task.kind is Kind.MULTI_TASK else None
        if self._reduction == Reduction.SUM:
            return batch.loss, None
        if self._reduction == Reduction.SUM_OVER_BATCH_SIZE:
            if inputs.steps is None:
                count = tf.cast(tensors.row_count(batch.logits), tf.float32)
            else:
                count = tf.reduce_sum(inputs.steps)
            width = 1 if axis == 0 else self.task.loss_width
            return batch.loss, count if width == 1 else count * width
        counted = batch.loss_weights
        if self._reduction == SUM_OVER_NONZERO_WEIGHTS:
            counted = tf.sign(counted)
        # A check that failed must spoil the loss even where the weights add up to 0.
        total = tf.reduce_sum(counted, axis) + tf.stop_gradient(batch.loss - batch.loss)
        return tf.reduce_sum(batch.weighted_losses, axis), total

    def _batch(self, inputs: _Inputs, features: Features) -> Batch:
        checks, width = Checks(self._owner), self.task.loss_width
        given = tensors.read_logits(inputs.logits, self.logits_dimension, checks)
        row_weights = weights.combined(inputs[2:], given, width, checks)
        masked = None if row_weights is None else tf.equal(row_weights, 0.0)
        labels = self.read_labels(inputs.labels, given, masked, checks)
        # Zeroing the inputs too keeps a NaN under the mask out of the gradient.
        logits = tensors.zeroed(tensors.as_rows(given, self.logits_dimension), masked)
        with checks.first():
            targets = self.training_labels(labels)
            if self._custom_loss is None:
                losses = self.unreduced_loss(targets, logits)
            else:
                losses = self._custom_loss(targets, logits, given, features, checks)
            factors = self.class_weights(labels)
        if not losses.shape.is_compatible_with([None, width]):
            raise checks.error(f"unreduced_loss must give [rows, {width}], got {losses.shape}")
        if row_weights is None:
            row_weights, weighted = tf.ones_like(losses), losses
        else:
            weighted = tf.math.multiply_no_nan(losses, row_weights)
        loss_weights = row_weights
        if factors is not None:
            loss_weights, weighted = row_weights * factors, weighted * factors
        weighted = checks.spoil(weighted)
        return Batch(
            self.task, labels, logits, row_weights, weighted, loss_weights, self.activation
        )
