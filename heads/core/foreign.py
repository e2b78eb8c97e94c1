"""Lets a head that was written for `tf.estimator` stand among ours."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads.heads.core.base import Features, Head, Metrics, Penalties, Predictions

_INTERFACE = ("name", "logits_dimension", "loss", "predictions", "metrics", "update_metrics")


def adopted(owner: str, head: Any) -> Head:
    if isinstance(head, Head):
        return head
    if isinstance(head, type) or not all(hasattr(head, name) for name in _INTERFACE):
        raise ValueError(f"{owner}: heads must be Head objects, got {head!r}.")
    return ForeignHead(head)


class ForeignHead(Head):
    """Forwards to a subclass of `tf.estimator.Head`."""

    def __init__(self, head: Any) -> None:
        self._head = head

    @property
    def name(self) -> Any:
        return self._head.name

    @property
    def logits_dimension(self) -> Any:
        return self._head.logits_dimension

    @property
    def loss_reduction(self) -> Any:
        return self._head.loss_reduction

    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> tf.Tensor:
        return self._head.loss(labels=labels, logits=logits, features=features, mode=mode)

    def predictions(self, logits: Any, keys: Sequence[Any] | None = None) -> Predictions:
        return dict(self._head.predictions(logits))

    def metrics(self, regularization_losses: Penalties = None) -> Metrics:
        return dict(self._head.metrics())

    def update_metrics(
        self,
        eval_metrics: Metrics,
        features: Features,
        logits: Any,
        labels: Any,
        regularization_losses: Penalties = None,
    ) -> Metrics:
        return self._head.update_metrics(eval_metrics, features, logits, labels) or eval_metrics
