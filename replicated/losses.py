"""Makes the whole batch's loss from the losses that towers computed by themselves."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from estimator_heads import graphs
from estimator_heads.replicated.split import Shard
from estimator_heads.specs.modes import Reduction

# Ops for which merging the operands and then applying the op gives the whole batch's value.
_LINEAR_OPS: dict[str, Callable[..., tf.Tensor]] = {
    "Add": tf.add,
    "AddV2": tf.add,
    "Sub": tf.subtract,
    "AddN": lambda *terms: tf.add_n(terms),
    "Neg": tf.negative,
    "Identity": tf.identity,
}
_DIVISIONS = {"RealDiv": tf.divide, "DivNoNan": tf.math.divide_no_nan}
# Ops that look at their input's shape, and not at its values.
_SHAPE_OPS = ("Shape", "Size", "OnesLike", "ZerosLike")


class LossMerger:
    """Takes a loss apart into its terms, and merges each.

    A term that does not depend on the rows, such as regularization, counts once, and so does one
    that a head has merged already. Any other is a sum or a mean of rows, as `reduction` says.
    With no `reduction`, a term's own last op says which.

    Args:
        shards: Each tower's part of the batch. The first is that of the lead tower, whose graph
            goes on to train.
        local: The lead's ops that depend on its own rows.
        merged: The lead's ops that depend on something that has been merged already.
        reduction: How each tower reduced its rows' losses, or `None` if that is not known.

    Attributes:
        is_plain: Whether `weighted` alone would have given the same as every `merge` so far. Only
            then can gradients that the towers took by themselves be combined.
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

    def merge(self, losses: Sequence[tf.Tensor]) -> tf.Tensor:
        """The whole batch's value of a loss, or of one of its terms, from each tower's."""
        lead = losses[0]
        if lead.op not in self._local:
            # Every tower has this same term. It counts once, where a sum over towers repeats it.
            is_constant = tf.get_static_value(lead) is not None
            self.is_plain &= is_constant or self._reduction != Reduction.SUM
            return lead
        # A term is taken apart only if every tower computed it with the same kind of op.
        forms = {(loss.op.type, len(loss.op.inputs)) for loss in losses}
        # `operands[i]` holds every tower's input `i` of that op.
        operands = list(zip(*(loss.op.inputs for loss in losses), strict=False))
        kind = lead.op.type if len(forms) == 1 else None
        if kind in _LINEAR_OPS:
            return _LINEAR_OPS[kind](*map(self.merge, operands))
        if kind in ("Reshape", "Squeeze", "Cast") and operands[0][0].dtype.is_floating:
            return tf.cast(tf.reshape(self.merge(operands[0]), tf.shape(lead)), lead.dtype)
        if kind == "Sum" and operands[0][0].op.type == "Pack":  # A sum over a list of terms.
            terms = zip(*(packed.op.inputs for packed in operands[0]), strict=True)
            return tf.reduce_sum([self.merge(term) for term in terms])
        if kind == "Mul" and any(map(self._is_shared_factor, operands)):
            left, right = (
                operand[0] if self._is_shared_factor(operand) else self.merge(operand)
                for operand in operands
            )
            return tf.multiply(left, right)
        if (
            kind in _DIVISIONS
            and self._is_shared_factor(operands[1])
            and self._reduction is not None
        ):
            return _DIVISIONS[kind](self.merge(operands[0]), operands[1][0])
        if lead.op in self._merged:
            raise ValueError(
                f"replicate_model_fn: cannot merge {lead.name!r}, which mixes a head's loss with "
                "one tower's rows. Add such terms to the head's loss instead."
            )
        may_be_a_mean = kind in _DIVISIONS and self._reduction != Reduction.SUM
        if may_be_a_mean and self._depends_on_rows(denominator=operands[1][0]):
            # A weighted mean is the total of the numerators over the total of the denominators.
            numerator, denominator = (
                self.weighted(operand, add=operand[0].op.type != "Mean") for operand in operands
            )
            return _DIVISIONS[lead.op.type](numerator, denominator)
        return self.weighted(losses, self._is_sum(lead))

    def weighted(self, values: Sequence[tf.Tensor], add: bool) -> tf.Tensor:
        """The sum of the towers' values if `add`, or else their mean weighted by the towers' rows.

        The values may be losses or gradients. Sparse gradients stay sparse.
        """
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

    def _is_shared_factor(self, tensors: Sequence[tf.Tensor]) -> bool:
        """Whether this is the same in every tower, unlike, say, one over the shard's size."""
        if tensors[0].op in self._local:
            return False
        first, *others = map(tf.get_static_value, tensors)
        return all(np.array_equal(first, other) for other in others)

    def _depends_on_rows(self, denominator: tf.Tensor) -> bool:
        """Whether a denominator is a count of the rows, or a sum of their weights.

        A sum of weights also clears `is_plain`, since `weighted` weighs the towers by their rows.
        """
        if denominator.op not in self._local:
            return False
        inputs = (tensor.op for tensor in self._shards[0].tensors)
        from_values = graphs.descendants(inputs, stop=lambda op: op.type in _SHAPE_OPS)
        self.is_plain &= denominator.op not in from_values
        return True

    def _is_sum(self, term: tf.Tensor) -> bool:
        """Whether to add a term up over the towers, and not to average it."""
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
