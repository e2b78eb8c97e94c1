"""Several heads on one model."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.export.outputs import ExportOutput, PredictOutput
from estimator_heads.export.signatures import DEFAULT_KEY
from estimator_heads.heads.core import checks, sharing, tensors
from estimator_heads.heads.core.base import (
    Deferred,
    Features,
    Head,
    Losses,
    Metrics,
    Penalties,
    Predictions,
)
from estimator_heads.heads.core.checks import Checks
from estimator_heads.heads.core.foreign import adopted
from estimator_heads.heads.core.weights import SAMPLE_WEIGHT
from estimator_heads.specs.modes import ModeKeys


class MultiHead(Head):
    """Trains several named heads on the weighted sum of their losses.

    Logits are a dict by head name, or one tensor `[batch, ..., logits_dimension]` with the heads'
    logits side by side. Labels are a dict by head name. Predictions are keyed `(name, key)`, each
    head's loss is reported as `loss/<name>`, and the first head gives `serving_default`.

    Args:
        heads: Ours, or subclasses of `tf.estimator.Head`, with distinct names.
        head_weights: A factor for each head's loss.

    Example:
        `MultiHead([BinaryClassHead(name="click"), RegressionHead(name="spend")], [1.0, 0.1])`
    """

    def __init__(self, heads: Sequence[Any], head_weights: Sequence[float] | None = None) -> None:
        owner = type(self).__name__
        heads = [adopted(owner, head) for head in validation.sequence(owner, "heads", heads)]
        validation.count(owner, "the number of heads", len(heads), 1)
        if any(isinstance(head, MultiHead) for head in heads):
            raise ValueError(f"{owner}: heads must have one output each, got a MultiHead.")
        names = validation.words(owner, "the names of the heads", [head.name for head in heads])
        if reserved := {DEFAULT_KEY, "predict"}.intersection(names):
            raise ValueError(f"{owner}: no head may be named like a signature, got {reserved}.")
        self.heads: dict[str, Head] = dict(zip(names, heads, strict=True))
        self._weights = validation.weights(owner, "head_weights", head_weights, len(heads))

    @property
    def name(self) -> str:
        return "_".join(self.heads)

    @property
    def logits_dimension(self) -> int:
        return sum(head.logits_dimension for head in self.heads.values())

    @property
    def loss_reduction(self) -> str:
        """The first head's. Each head reduces its own loss in its own way."""
        return next(iter(self.heads.values())).loss_reduction

    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> tf.Tensor:
        return self._losses(labels, logits, features, mode, regularization_losses).total

    def losses(
        self,
        labels: Any,
        logits: Any,
        features: Features = None,
        mode: str | None = None,
        regularization_losses: Penalties = None,
    ) -> Losses:
        with sharing.one_reading_per_batch():
            by_tag = self._losses(labels, logits, features, mode, regularization_losses).by_tag
            total = self.loss(labels, logits, features, mode, regularization_losses)
        return Losses(total, by_tag | {"loss": total})

    def predictions(self, logits: Any, keys: Sequence[Any] | None = None) -> Predictions:
        """`keys` are pairs `(name, key)`, or plain keys that apply to each head that has them."""
        parts = sharing.once(self._split, logits)
        found = _merged({name: head.predictions(parts[name]) for name, head in self.heads.items()})
        if not {*found, *(key for _, key in found)}.issuperset(keys or ()):
            raise ValueError(f"{self._owner}: keys must be among {list(found)}, got {keys}.")
        return {k: v for k, v in found.items() if not keys or k in keys or k[1] in keys}

    def served_predictions(self, features: Features, logits: Any) -> Predictions:
        parts = sharing.once(self._split, logits)
        heads = self.heads.items()
        return _merged(
            {name: head.served_predictions(features, parts[name]) for name, head in heads}
        )

    def export_outputs(self, predictions: Predictions) -> dict[str, ExportOutput]:
        outputs: dict[str, ExportOutput] = {}
        for name, head in self.heads.items():
            own = {key: value for (owner, key), value in predictions.items() if owner == name}
            for key, output in head.export_outputs(own).items():
                if key == DEFAULT_KEY:
                    outputs.setdefault(DEFAULT_KEY, output)
                outputs[name if key == DEFAULT_KEY else f"{name}/{key}"] = output
        return outputs | {"predict": PredictOutput(predictions)}

    def encode_labels(self, labels: Any, weights: Any = None) -> dict[str, Any]:
        """`weights`, if given, is a dict by head name too."""
        labels, weights = self._by_head("labels", labels), weights or {}
        heads = self.heads.items()
        return {name: head.encode_labels(labels[name], weights.get(name)) for name, head in heads}

    def metrics(self, regularization_losses: Penalties = None) -> Metrics:
        parts: list[Metrics] = []
        if regularization_losses is not None:
            parts.append(sharing.step_mean(self._key("regularization_loss")))
        for name, head in self.heads.items():
            parts += [sharing.step_mean(f"loss/{name}"), head.metrics()]
        validation.distinct(self._owner, "metric keys", [key for part in parts for key in part])
        return {key: metric for part in parts for key, metric in part.items()}

    def update_metrics(
        self,
        eval_metrics: Metrics,
        features: Features,
        logits: Any,
        labels: Any,
        regularization_losses: Penalties = None,
    ) -> Metrics:
        with sharing.one_reading_per_batch():
            means, add = self._loss_means(features, logits, labels, regularization_losses)
            add(eval_metrics, means)
            for head, *batch in sharing.once(self._batches, features, logits, labels):
                eval_metrics |= head.update_metrics(eval_metrics, *batch)
        return eval_metrics

    def _deferred_update(
        self, features: Features, logits: Any, labels: Any, penalties: Penalties
    ) -> Deferred:
        batches = sharing.once(self._batches, features, logits, labels)
        parts = [self._loss_means(features, logits, labels, penalties)]
        parts += [head._deferred_update(*batch, None) for head, *batch in batches]

        def finish(metrics: Metrics, arrived: list[Any]) -> None:
            for part, part_tensors in zip(parts, arrived, strict=True):
                part.finish(metrics, part_tensors)

        return Deferred([part.tensors for part in parts], finish)

    def _loss_means(
        self, features: Features, logits: Any, labels: Any, penalties: Penalties
    ) -> Deferred:
        losses = dict(sharing.once(self._head_losses, features, logits, labels, ModeKeys.EVAL))
        if (penalty := sharing.total_penalty(penalties)) is not None:
            losses[self._key("regularization_loss")] = penalty
        sums = {key: sharing.step_sums(loss) for key, loss in losses.items()}

        def add(metrics: Metrics, sums: dict[str, Any]) -> None:
            for key in filter(metrics.__contains__, sums):
                metrics[key].accumulator.add(sums[key])

        return Deferred(sums, add)

    def _losses(
        self, labels: Any, logits: Any, features: Features, mode: str | None, penalties: Penalties
    ) -> Losses:
        by_tag = dict(sharing.once(self._head_losses, features, logits, labels, mode))
        terms = list(by_tag.values())
        if self._weights:
            terms = [term * weight for term, weight in zip(terms, self._weights, strict=True)]
        if (penalty := sharing.total_penalty(penalties)) is not None:
            by_tag["regularization_loss"] = penalty
            terms.append(penalty)
        return Losses(tf.add_n(terms), by_tag)

    def _head_losses(
        self, features: Features, logits: Any, labels: Any, mode: str | None
    ) -> dict[str, tf.Tensor]:
        return {
            f"loss/{head.name}": head.losses(y, part, x, mode).total
            for head, x, part, y in sharing.once(self._batches, features, logits, labels)
        }

    def _batches(self, features: Features, logits: Any, labels: Any) -> list[Any]:
        """Each head, with its features, logits and labels."""
        logits, labels = sharing.once(self._split, logits), self._by_head("labels", labels)
        by_head = features.get(SAMPLE_WEIGHT) if isinstance(features, Mapping) else None

        def own(name: str) -> Features:
            if not isinstance(by_head, Mapping):
                return features
            others = {key: value for key, value in features.items() if key != SAMPLE_WEIGHT}
            return others | ({SAMPLE_WEIGHT: by_head[name]} if name in by_head else {})

        return [(head, own(name), logits[name], labels[name]) for name, head in self.heads.items()]

    def _split(self, logits: Any) -> Mapping[str, Any]:
        if isinstance(logits, Mapping):
            return self._by_head("logits", logits)
        with checks.as_value_errors(self._owner):
            logits = tensors.read_logits(logits, self.logits_dimension, Checks(self._owner))
        widths = [head.logits_dimension for head in self.heads.values()]
        return dict(zip(self.heads, tf.split(logits, widths, -1), strict=True))

    def _by_head(self, argument: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping) or not value.keys() >= self.heads.keys():
            got = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(
                f"{self._owner}: {argument} must be a dict with keys {list(self.heads)}, got {got}."
            )
        return value


def _merged(by_head: Mapping[str, Predictions]) -> Predictions:
    return {(name, key): value for name, own in by_head.items() for key, value in own.items()}
