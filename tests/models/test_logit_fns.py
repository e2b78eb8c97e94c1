"""The canned networks as functions, beside those of `tf.estimator` 2.15."""

import numpy as np
import pytest
import tensorflow as tf

from estimator_heads.models import logit_fns
from tests import graphs
from tests.graphs import assert_close, v1
from tests.models import catalog

BUILDERS = {
    "dnn": lambda library: library.dnn_logit_fn_builder(
        2, [3], catalog.few(), tf.tanh, None, None, False
    ),
    "linear": lambda library: library.linear_logit_fn_builder(2, catalog.wide()[:3], "mean"),
}


def logits_and_names(library, kind):
    """The logits once each variable holds numbers that depend on its shape alone."""
    with graphs.new_graph():
        features = {key: tf.constant(catalog.batch()[0][key]) for key in ("x", "id", "ids", "word")}
        logits = library.call_logit_fn(BUILDERS[kind](library), features, "eval", None, None)
        variables = v1.trainable_variables()
        with graphs.session() as session:
            for each in variables:
                session.run(each.assign(np.random.default_rng(0).normal(size=each.shape)))
            return session.run(logits), sorted(each.name for each in variables)


@pytest.mark.estimator
@pytest.mark.parametrize("kind", BUILDERS)
def test_logits_and_variable_names(kind):
    ours, real = (logits_and_names(each, kind) for each in (logit_fns, v1.estimator.experimental))
    assert ours[1] == real[1]
    assert_close(ours[0], real[0])
