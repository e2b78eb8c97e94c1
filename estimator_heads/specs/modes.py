"""The modes of a `model_fn` and the reductions of a loss."""


class ModeKeys:
    """What a `model_fn` is asked to build."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


class Reduction:
    """How weighted losses become one number.

    Attributes:
        SUM: Their sum.
        SUM_OVER_BATCH_SIZE: Their sum, divided by how many there are.
        SUM_OVER_WEIGHTS: Their sum, divided by the sum of the weights. Padding does not change it.
    """

    SUM = "sum"
    SUM_OVER_BATCH_SIZE = "sum_over_batch_size"
    SUM_OVER_WEIGHTS = "sum_over_weights"


# From `tf.compat.v1.losses.Reduction`, which makes it the default.
SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"

_REDUCTIONS = {
    Reduction.SUM: Reduction.SUM,
    Reduction.SUM_OVER_BATCH_SIZE: Reduction.SUM_OVER_BATCH_SIZE,
    Reduction.SUM_OVER_WEIGHTS: Reduction.SUM_OVER_WEIGHTS,
    SUM_OVER_NONZERO_WEIGHTS: SUM_OVER_NONZERO_WEIGHTS,
    "weighted_sum": Reduction.SUM,
    "auto": Reduction.SUM_OVER_BATCH_SIZE,
    "mean": Reduction.SUM_OVER_BATCH_SIZE,
    "weighted_sum_over_batch_size": Reduction.SUM_OVER_BATCH_SIZE,
    "weighted_mean": Reduction.SUM_OVER_WEIGHTS,
    "mean_with_sample_weight": Reduction.SUM_OVER_WEIGHTS,
}


def read_reduction(owner: str, reduction: object) -> str:
    """Our name for one of our reductions, or Keras's, or `tf.compat.v1.losses`'s."""
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(
            f"{owner}: loss_reduction must be one of {list(_REDUCTIONS)}, got {reduction!r}."
        )
    return _REDUCTIONS[reduction]


def is_sum(reduction: str) -> bool:
    return _REDUCTIONS.get(reduction) == Reduction.SUM


def check_mode(owner: str, mode: object) -> None:
    modes = (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT)
    if mode not in modes:
        raise ValueError(f"{owner}: mode must be one of {modes}, got {mode!r}.")
