"""Makes the whole batch's loss from the losses that towers computed by themselves."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from estimator_heads import graphs
from estimator_heads.replicated.split import Shard
from estimator_heads.specs.modes import Reduction

_LINEAR: dict[str, Callable[..., tf.Tensor]] = {
    "Add": tf.add,
    "AddV2": tf.add,
    "Sub": tf.subtract,
    "AddN": lambda *terms: tf.add_n(terms),
    "Neg": tf.negative,
    "Identity": tf.identity,
}
_QUOTIENTS = {"RealDiv": tf.divide, "DivNoNan": tf.math.divide_no_nan}
_SHAPES = ("Shape", "Size", "OnesLike", "ZerosLike")


class LossMerger:
    """Takes a loss apart into its terms, and merges each.

    A term that does not depend on the rows, such as regularization, counts once, and so does one
    that a head has merged already. Any other is a sum or a mean of rows, as `reduction` says.
    With no `reduction`, a term's own last op says which.

    Args:
        shards: Of the towers; the lead's comes first.
        local: The lead's ops that depend on its own rows.
        merged: Its ops that depend on something already merged.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        local: set[tf.Operation],
        merged: set[tf.Operation],
        reduction: str | None,
    ) -> None:
        self._shards, self._local, self._merged, self._reduction = shards, local, merged, reduction
        self.is_plain = True
        """Whether `weighted` alone would have given the same."""

    def merge(self, losses: Sequence[tf.Tensor]) -> tf.Tensor:
        lead = losses[0]
        if lead.op not in self._local:
            is_constant = tf.get_static_value(lead) is not None
            self.is_plain &= is_constant or self._reduction != Reduction.SUM
            return lead
        forms = {(loss.op.type, len(loss.op.inputs)) for loss in losses}
        operands = list(zip(*(loss.op.inputs for loss in losses), strict=False))
        kind = lead.op.type if len(forms) == 1 else None
        if kind in _LINEAR:
            return _LINEAR[kind](*map(self.merge, operands))
        if kind in ("Reshape", "Squeeze", "Cast") and operands[0][0].dtype.is_floating:
            return tf.cast(tf.reshape(self.merge(operands[0]), tf.shape(lead)), lead.dtype)
        if kind == "Sum" and operands[0][0].op.type == "Pack":  # A list of terms.
            terms = zip(*(packed.op.inputs for packed in operands[0]), strict=True)
            return tf.reduce_sum([self.merge(term) for term in terms])
        if kind == "Mul" and any(map(self._is_factor, operands)):
            return tf.multiply(*(o[0] if self._is_factor(o) else self.merge(o) for o in operands))
        if kind in _QUOTIENTS and self._is_factor(operands[1]) and self._reduction is not None:
            return _QUOTIENTS[kind](self.merge(operands[0]), operands[1][0])
        if lead.op in self._merged:
            raise ValueError(
                f"replicate_model_fn: cannot merge {lead.name!r}, which mixes a head's loss with "
                "one tower's rows. Add such terms to the head's loss instead."
            )
        if kind in _QUOTIENTS and self._reduction != Reduction.SUM and self._counts(operands[1][0]):
            return _QUOTIENTS[kind](*(self.weighted(o, o[0].op.type != "Mean") for o in operands))
        return self.weighted(losses, self._is_sum(lead))

    def weighted(self, values: Sequence[tf.Tensor], add: bool) -> tf.Tensor:
        """The values' sum if `add`, else their mean weighted by rows."""
        is_sparse = all(isinstance(value, tf.IndexedSlices) for value in values)
        dense = [value.values if is_sparse else tf.convert_to_tensor(value) for value in values]
        parts = [
            shard.unless_borrowed(part) if add else part * tf.cast(shard.fraction, part.dtype)
            for shard, part in zip(self._shards, dense, strict=True)
        ]
        if not is_sparse:
            return tf.add_n(parts)
        indices = tf.concat([value.indices for value in values], 0)
        return tf.IndexedSlices(tf.concat(parts, 0), indices, values[0].dense_shape)

    def _is_factor(self, tensors: Sequence[tf.Tensor]) -> bool:
        """Whether this is the same in every tower, and not, say, one over the shard's size."""
        if tensors[0].op in self._local:
            return False
        first, *others = map(tf.get_static_value, tensors)
        return all(np.array_equal(first, other) for other in others)

    def _counts(self, denominator: tf.Tensor) -> bool:
        """Whether a denominator is a count of the rows, or a sum of their weights."""
        if denominator.op not in self._local:
            return False
        sources = (tensor.op for tensor in self._shards[0].tensors)
        self.is_plain &= denominator.op not in graphs.descendants(
            sources, stop=lambda op: op.type in _SHAPES
        )
        return True

    def _is_sum(self, term: tf.Tensor) -> bool:
        looks_like_a_sum = term.op.type in ("Sum", "L2Loss")
        if self._reduction is None:
            return looks_like_a_sum
        if self._reduction == Reduction.SUM_OVER_WEIGHTS and term.op.type != "Mean":
            raise ValueError(
                "replicate_model_fn: under SUM_OVER_WEIGHTS the loss must be a sum of losses "
                f"divided by a sum of weights, got {term.name!r}."
            )
        is_sum = self._reduction == Reduction.SUM
        if is_sum and term.op.type == "Mean":
            logging.warning("loss_reduction is SUM, but the loss %s is a mean.", term.name)
        elif not is_sum and looks_like_a_sum:
            logging.warning("%s is averaged over towers. If it is a sum, pass SUM.", term.name)
        return is_sum
