"""Every head, with sample batches and their right answers from NumPy."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

import estimator_heads as eh
from tests.heads.test_ranking import terms as list_terms

WORDS = np.array(["ant", "bée", "猫", "dog"], object)
TABLE = np.float32([[1, 0, -1], [0.5, 2, 0], [-1, 1, 1], [0, -0.5, 0.3]])
BIASES = np.float32([0.1, -0.2, 0.3, 0])
QUANTILES = np.array([0.1, 0.5, 0.9])


class Sample(NamedTuple):
    features: dict
    logits: np.ndarray
    labels: Any


@dataclasses.dataclass
class Case:
    """A head with one output. `losses` and `predict` take arrays and keep their last axis."""

    id: str
    head: Callable
    draw_labels: Callable
    losses: Callable
    key: Any
    predict: Callable
    bad_label: float
    classes: int = 0
    steps: tuple = ()
    rows_see_each_other: bool = False

    def make(self, weighted=True, words=False, **options):
        """The head; if `weighted`, it reads the feature `w`."""
        if words:
            options["label_vocabulary"] = list(WORDS[: self.classes])
        return self.head(weight_column="w" if weighted else None, **options)

    def sample(self, rows, seed=0):
        """A batch whose second row has weight 0."""
        rng, lead = np.random.default_rng(seed), (rows, *self.steps)
        weights = rng.uniform(0.5, 2, (*lead, 1)).astype(np.float32)
        weights[1:2] = 0
        logits = rng.normal(size=(*lead, self.make().logits_dimension)).astype(np.float32)
        return Sample({"w": weights}, logits, self.draw_labels(rng, lead))

    def as_words(self, labels):
        if self.id == "multi_label":
            return np.where(labels > 0, WORDS[: self.classes], "")
        return WORDS[labels.astype(int)]

    def spoil(self, labels, row, value):
        labels = labels.astype(np.float32)
        labels[row] = value
        return labels

    def loss(self, sample, reduction=eh.Reduction.SUM_OVER_BATCH_SIZE, weighted=True):
        losses = self.losses(sample.labels, sample.logits.astype(np.float64))
        counted = np.ones_like(losses) * sample.features.get("mask", np.array(True))[..., None]
        weights = counted * (sample.features["w"] if weighted else 1)
        axes = tuple(range(losses.ndim - 1)) if self.id == "multi_task" else None
        denominator = {
            eh.Reduction.SUM: 1,
            eh.Reduction.SUM_OVER_BATCH_SIZE: counted.sum(axes),
            eh.Reduction.SUM_OVER_WEIGHTS: weights.sum(axes),
        }[reduction]
        return np.sum((losses * weights).sum(axes) / denominator)

    def average_losses(self, sample):
        """The metrics whose keys start with `average_loss`, bar a multi-task head's tasks."""
        tasks = 3 if self.id == "multi_task" else 1
        return {"average_loss": self.loss(sample, eh.Reduction.SUM_OVER_WEIGHTS) / tasks}

    def gradient(self, sample, **options):
        """The loss's gradient by the logits, from central differences."""
        logits = sample.logits.astype(np.float64)
        nudges = np.eye(logits.size).reshape(-1, *logits.shape) * 1e-6

        def at(nudged):
            return self.loss(sample._replace(logits=nudged), **options)

        slopes = [(at(logits + nudge) - at(logits - nudge)) / 2e-6 for nudge in nudges]
        return np.reshape(slopes, logits.shape)


class SequentialCase(Case):
    def make(self, weighted=True, words=False, **options):
        return eh.SequentialHeadWrapper(super().make(weighted, words, **options), "mask")

    def sample(self, rows, seed=0):
        sample = super().sample(rows, seed)
        lengths = 1 + (np.arange(rows) + seed) % self.steps[0]
        sample.features["mask"] = np.arange(self.steps[0]) < lengths[:, None]
        return sample


class RankingCase(Case):
    """Lists of three items, the last of which is padding in every other list."""

    def sample(self, rows, seed=0):
        features, logits, labels = super().sample(rows, seed)
        labels[:, 0] += 1
        labels[::2, -1] = -1
        return Sample({"w": features["w"][:, 0]}, logits, labels)


class RetrievalCase(Case):
    """A row of weight 0 is no candidate either, so the losses depend on the weights."""

    def loss(self, sample, reduction=eh.Reduction.SUM_OVER_BATCH_SIZE, weighted=True):
        is_real = sample.features["w"][:, 0] > 0 if weighted else True
        plain = Case(**vars(self) | {"losses": lambda y, z: self.losses(y, z, is_real)})
        return plain.loss(sample, reduction, weighted)


class MultiCase(Case):
    """A binary head `a` and a regression head `b`, weighted 2 and 0.5."""

    def make(self, weighted=True, words=False, **options):
        a = BINARY.make(weighted, words, name="a", **options)
        return eh.MultiHead([a, REGRESSION.make(weighted, name="b", **options)], [2, 0.5])

    def as_words(self, labels):
        return {**labels, "a": BINARY.as_words(labels["a"])}

    def spoil(self, labels, row, value):
        return {**labels, "a": BINARY.spoil(labels["a"], row, value)}

    def _parts(self, sample):
        features, logits, labels = sample
        return Sample(features, logits[:, :1], labels["a"]), Sample(
            features, logits[:, 1:], labels["b"]
        )

    def loss(self, sample, *args, **options):
        a, b = self._parts(sample)
        return 2 * BINARY.loss(a, *args, **options) + 0.5 * REGRESSION.loss(b, *args, **options)

    def average_losses(self, sample):
        pairs = zip("ab", (BINARY, REGRESSION), self._parts(sample), strict=True)
        return {f"average_loss/{n}": c.average_losses(s)["average_loss"] for n, c, s in pairs}


def _bits(width):
    return lambda rng, lead: (rng.random((*lead, width)) < 0.5).astype(np.float32)


def _ids(rng, lead):
    return rng.integers(0, 4, (*lead, 1))


def _reals(width, draw):
    return lambda rng, lead: draw(rng, (*lead, width)).astype(np.float32)


def _identity(z):
    return z


def _log_loss(y, z):
    return np.logaddexp(0, z) - y * z


def _softmax(z):
    return special.softmax(z, -1)


def _surprise(probabilities):
    return lambda y, z: -np.log(np.take_along_axis(probabilities(z), y.astype(int), -1))


def _ordinal(z):
    ones = np.ones_like(z[..., :1])
    at_least = np.concatenate([ones, np.cumprod(special.expit(z), -1), 0 * ones], -1)
    return -np.diff(at_least)


def _pinball(y, z):
    return np.maximum(QUANTILES * (y - z), (QUANTILES - 1) * (y - z)).mean(-1, keepdims=True)


def _tweedie(y, z):
    y, mean = y.astype(np.float64), np.exp(z)
    return 2 * (-4 * y**0.5 + 2 * y * mean**-0.5 + 2 * mean**0.5)


def _of_lists(loss):
    def losses(labels, logits):
        lists = zip(labels[..., 0], logits[..., 0], strict=True)
        return np.array([[list_terms(loss, y[y >= 0], s[y >= 0]).sum()] for y, s in lists])

    return losses


def _list_softmax(y, z):
    log_shares = special.log_softmax(np.where(y >= 0, z, -1e9), 1)
    return -(np.maximum(y, 0) * log_shares).sum(1)


def _in_batch_softmax(ids, z, is_real):
    competes = np.eye(len(z), dtype=bool) | ((ids != ids.T) & is_real)
    scores = np.where(competes, z[:, :2] @ z[:, 2:].T / 0.5, -np.inf)
    return -np.diag(special.log_softmax(scores, 1))[:, None]


def _over_the_table(z):
    return _softmax(z @ TABLE.T + BIASES)


def _with(head, *args, **fixed):
    return lambda **options: head(*args, **fixed, **options)


_counts = _reals(2, lambda rng, shape: rng.poisson(1.5, shape))
_expit = special.expit

# fmt: off
BINARY = Case("binary", _with(eh.BinaryClassHead, thresholds=[0.3]), _bits(1), _log_loss,
              "logistic", _expit, 5, 2)
MULTI_CLASS = Case("multi_class", _with(eh.MultiClassHead, 4), _ids, _surprise(_softmax),
                   "probabilities", _softmax, 7, 4)
REGRESSION = Case("regression", _with(eh.RegressionHead, 2),
                  _reals(2, lambda rng, shape: rng.normal(size=shape)), lambda y, z: (y - z) ** 2,
                  "predictions", _identity, np.inf)
CASES = [
    BINARY,
    MULTI_CLASS,
    REGRESSION,
    Case("poisson", _with(eh.PoissonRegressionHead, 2, compute_full_loss=False), _counts,
         lambda y, z: np.exp(z) - y * z, "predictions", np.exp, -3),
    Case("logistic", eh.LogisticRegressionHead, _reals(1, lambda rng, shape: rng.random(shape)),
         _log_loss, "predictions", _expit, 5),
    Case("tweedie", _with(eh.TweedieRegressionHead, 1.5, label_dimension=2), _counts, _tweedie,
         "predictions", np.exp, -3),
    Case("quantile", _with(eh.QuantileRegressionHead, QUANTILES),
         _reals(1, lambda rng, shape: rng.normal(size=shape)), _pinball,
         "predictions", _identity, np.inf),
    Case("ordinal", _with(eh.OrdinalHead, 4), _ids, _surprise(_ordinal),
         "probabilities", _ordinal, 7, 4),
    Case("multi_label", _with(eh.MultiLabelHead, 3, thresholds=[0.4]), _bits(3),
         lambda y, z: _log_loss(y, z).mean(-1, keepdims=True), "probabilities", _expit, 5, 3),
    Case("multi_task", _with(eh.MultiTaskBinaryHead, ["x", "y", "z"]), _bits(3), _log_loss,
         "probabilities", _expit, 5),
    RankingCase("ranking", _with(eh.RankingHead, top_k=2),
                _reals(1, lambda rng, shape: rng.integers(0, 3, shape)), _list_softmax,
                "scores", lambda z: z[..., 0], np.inf, steps=(3,)),
    RetrievalCase("retrieval", _with(eh.RetrievalHead, 2, temperature=0.5, top_k=2), _ids,
                  _in_batch_softmax, "scores", lambda z: (z[:, :2] * z[:, 2:]).sum(1)[:, None],
                  0.5, rows_see_each_other=True),
    *(RankingCase(loss, _with(eh.RankingHead, loss, top_k=2, empty_lists="zero"),
                  _reals(1, lambda rng, shape: rng.integers(0, 3, shape)), _of_lists(loss),
                  "scores", lambda z: z[..., 0], np.inf, steps=(3,))
      for loss in ("lambda_rank", "approx_ndcg")),
    Case("sampled", _with(eh.SampledSoftmaxHead, TABLE, BIASES, top_k=2), _ids,
         _surprise(_over_the_table), "top_k_probabilities",
         lambda z: -np.sort(-_over_the_table(z))[:, :2], 7, 4),
    MultiCase("multi_head", None,
              lambda rng, lead: {"a": _bits(1)(rng, lead), "b": REGRESSION.draw_labels(rng, lead)},
              None, ("a", "logistic"), lambda z: _expit(z[:, :1]), 5, 2),
    SequentialCase(**vars(MULTI_CLASS) | {"id": "sequential", "steps": (3,)}),
]
# fmt: on
WITH_WORDS = [case for case in CASES if case.classes]


def every_metric(case):
    """All of `eh.metrics` that fit a head of one output."""
    m, head = eh.metrics, case.make()
    known = [m.AveragePrecision(), m.CalibrationError(), m.ConfusionMatrix(), m.F1(), m.MacroAUC()]
    known += [
        m.MAE(),
        m.PerClassPrecision(),
        m.PerClassRecall(),
        m.R2(),
        m.RMSE(),
        m.TopKAccuracy(2),
    ]
    known += [m.CalibrationRatio(), m.NormalizedEntropy(), m.Curves()]
    task = getattr(head, "static_head", head).task
    return [metric for metric in known if metric.why_unsuitable(task) is None]
