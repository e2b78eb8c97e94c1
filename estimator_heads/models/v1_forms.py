"""The canned estimators as `tf.compat.v1.estimator` had them.

Their losses default to a sum, their optimizers' names mean v1 optimizers, and they partition their
variables over the parameter servers. Most take a partitioner for their tables, beside `config`.
"""

import inspect
from typing import Any

import tensorflow as tf

from estimator_heads.models import baseline, dnn, linear, wide_and_deep
from estimator_heads.models.base import Canned

__all__ = [
    f"{family}{task}"
    for family in ("Baseline", "DNN", "DNNLinearCombined", "Linear")
    for task in ("Classifier", "Estimator", "Regressor")
]


def _v1_form(kind: type[Canned], partitioner: str | None = None, place: int = 0) -> Any:
    """A subclass of `kind`, whose argument `partitioner` stands `place` places after `config`."""
    parameters = dict(inspect.signature(kind.__init__).parameters)
    if "loss_reduction" in parameters:
        default = tf.compat.v1.losses.Reduction.SUM
        parameters["loss_reduction"] = parameters["loss_reduction"].replace(default=default)
    ordered = list(parameters.values())
    if partitioner is not None:
        added = inspect.Parameter(
            partitioner, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None
        )
        ordered.insert(list(parameters).index("config") + place, added)
    signature = inspect.Signature(ordered)

    def initialize(self: Canned, *args: object, **kwargs: object) -> None:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        self._partitioner = given.arguments.pop(partitioner or "", None)
        kind.__init__(**given.arguments)

    vars(initialize)["__signature__"] = signature
    members = {"__init__": initialize, "__doc__": kind.__doc__, "__module__": __name__}
    return type(kind.__name__, (kind,), members | {"_is_v1": True})


_FOR_INPUTS = "input_layer_partitioner"
BaselineClassifier = _v1_form(baseline.BaselineClassifier)
BaselineEstimator = _v1_form(baseline.BaselineEstimator)
BaselineRegressor = _v1_form(baseline.BaselineRegressor)
DNNClassifier = _v1_form(dnn.DNNClassifier, _FOR_INPUTS)
DNNEstimator = _v1_form(dnn.DNNEstimator, _FOR_INPUTS)
DNNRegressor = _v1_form(dnn.DNNRegressor, _FOR_INPUTS)
DNNLinearCombinedClassifier = _v1_form(wide_and_deep.DNNLinearCombinedClassifier, _FOR_INPUTS)
DNNLinearCombinedEstimator = _v1_form(wide_and_deep.DNNLinearCombinedEstimator, _FOR_INPUTS)
DNNLinearCombinedRegressor = _v1_form(wide_and_deep.DNNLinearCombinedRegressor, _FOR_INPUTS)
LinearClassifier = _v1_form(linear.LinearClassifier, "partitioner", 1)
LinearEstimator = _v1_form(linear.LinearEstimator, "partitioner", 1)
LinearRegressor = _v1_form(linear.LinearRegressor, "partitioner", 1)
