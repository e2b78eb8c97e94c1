"""A head for every step of padded sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.export.outputs import ExportOutput
from estimator_heads.heads.core import sharing, weights
from estimator_heads.heads.core.base import (
    Deferred,
    Features,
    Head,
    Losses,
    Metrics,
    Penalties,
    Predictions,
)
from estimator_heads.heads.core.single import SingleHead
from estimator_heads.heads.multi_head import MultiHead
from estimator_heads.heads.multi_label import MultiLabelHead


class SequentialHeadWrapper(Head):
    """Applies a head to each step of a sequence. Padded steps count for nothing.

    Logits are `[batch, steps, logits_dimension]`. Labels and weights are the static head's with a
    steps axis, dense, sparse or ragged. Predictions include the mask.

    Args:
        static_head: One of our heads, or a `MultiHead` of them.
        sequence_length_mask: The name of a `[batch, steps]` feature that is true at real steps.
        feature_columns: Names of other features with a steps axis. Weight columns need no mention.

    Example:
        `SequentialHeadWrapper(MultiClassHead(17), sequence_length_mask="is_token")`
    """

    def __init__(
        self,
        static_head: Head,
        sequence_length_mask: str = "sequence_length_mask",
        feature_columns: str | Sequence[str] | None = None,
    ) -> None:
        owner = type(self).__name__
        heads = static_head.heads.values() if isinstance(static_head, MultiHead) else [static_head]
        if not all(isinstance(head, SingleHead) for head in heads):
            raise ValueError(
                f"{owner}: static_head must be a SingleHead or a MultiHead of them, "
                f"got {static_head!r}."
            )
        names = [feature_columns] if isinstance(feature_columns, str) else feature_columns
        self.static_head = static_head
        (self.input_sequence_mask_key,) = validation.words(
            owner, "sequence_length_mask", [sequence_length_mask]
        )
        self._stepwise = validation.words(owner, "feature_columns", names)
        columns: list[Any] = [getattr(head, "weight_column", None) for head in heads]
        self._weight_keys = [getattr(column, "key", column) for column in columns]

    @property
    def name(self) -> str | None:
        return self.static_head.name and f"{self.static_head.name}_sequential"

    @property
    def logits_dimension(self) -> int:
        return self.static_head.logits_dimension

    @property
    def loss_reduction(self) -> str:
        return self.static_head.loss_reduction

    def loss(  # type: ignore[override]
        self,
        logits: Any,
        labels: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> tf.Tensor:
        """As in `tf.estimator`, and unlike any other head's, this takes the logits first."""
        return self.losses(labels, logits, features, mode, regularization_losses).total

    def losses(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> Losses:
        features, labels = sharing.once(self._masked, features, labels)
        return self.static_head.losses(labels, logits, features, mode, regularization_losses)

    def predictions(self, logits: Any, keys: Sequence[Any] | None = None) -> Predictions:
        return self.static_head.predictions(logits, keys)

    def served_predictions(self, features: Features, logits: Any) -> Predictions:
        mask = {self.input_sequence_mask_key: tf.identity(self._mask(features))}
        return self.static_head.served_predictions(features, logits) | mask

    def export_outputs(self, predictions: Predictions) -> dict[str, ExportOutput]:
        own = {k: v for k, v in predictions.items() if k != self.input_sequence_mask_key}
        return self.static_head.export_outputs(own)

    def encode_labels(self, labels: Any, weights: Any = None) -> Any:
        """Pass the mask as `weights`, so that padded steps may hold any word."""
        if isinstance(self.static_head, MultiHead) and not isinstance(weights, Mapping):
            weights = dict.fromkeys(self.static_head.heads, weights)
        return self.static_head.encode_labels(labels, weights)

    def metrics(self, regularization_losses: Penalties = None) -> Metrics:
        return self.static_head.metrics(regularization_losses)

    def update_metrics(
        self,
        eval_metrics: Metrics,
        features: Features,
        logits: Any,
        labels: Any,
        regularization_losses: Penalties = None,
    ) -> Metrics:
        features, labels = sharing.once(self._masked, features, labels)
        return self.static_head.update_metrics(
            eval_metrics, features, logits, labels, regularization_losses
        )

    def _deferred_update(
        self, features: Features, logits: Any, labels: Any, penalties: Penalties
    ) -> Deferred:
        features, labels = sharing.once(self._masked, features, labels)
        return self.static_head._deferred_update(features, logits, labels, penalties)

    def _mask(self, features: Features) -> tf.Tensor:
        key = self.input_sequence_mask_key
        mask = weights.feature(self._owner, "sequence_length_mask", key, features)
        if mask.shape.rank not in (2, None):
            raise ValueError(f"{self._owner}: {key!r} must be [batch, steps], got {mask.shape}.")
        return mask

    def _masked(self, features: Features, labels: Any) -> tuple[Features, Any]:
        """Dense features and labels, with the mask where the static head looks for it."""
        mask = tf.cast(self._mask(features), tf.bool)
        stepwise = [*self._stepwise, *(key for key in self._weight_keys if key in features)]
        for key in stepwise:
            if key not in features:
                weights.feature(self._owner, "feature_columns", key, features)
        features = {**features, **{key: _padded(features[key], mask) for key in stepwise}}
        features[weights.STEP_MASK] = mask
        if isinstance(self.static_head, MultiHead) and isinstance(labels, Mapping):
            heads = self.static_head.heads
            return features, {k: _padded(v, mask, heads.get(k)) for k, v in labels.items()}
        return features, _padded(labels, mask, self.static_head)


def _padded(value: Any, mask: tf.Tensor, head: Head | None = None) -> Any:
    """A sparse or ragged value with as many steps as the mask. Sets of labels stay sparse."""
    if isinstance(value, tf.RaggedTensor):
        value = value.to_sparse()
    if not isinstance(value, tf.SparseTensor):
        return value
    shape = tf.concat([tf.shape(mask, tf.int64), value.dense_shape[2:]], 0)
    value = tf.SparseTensor(value.indices, value.values, shape)
    return value if isinstance(head, MultiLabelHead) else tf.sparse.to_dense(value)
