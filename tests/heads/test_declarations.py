"""What heads say about themselves: their arguments and the features that they read."""

import inspect
import re

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads import heads
from tests.heads.own_heads import absolute_error_head
from tests.metrics.test_features import Revenue


@pytest.mark.parametrize("name", sorted(set(heads.__all__) - {"Head"}))
def test_constructors_list_and_document_every_argument(name):
    kind = getattr(eh, name)
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    assert not [each for each in parameters if each.kind.name.startswith("VAR_")]
    documented = re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.MULTILINE)
    assert documented == [each.name for each in parameters]


def test_required_features_cover_every_part_of_a_head():
    column = tf.feature_column.numeric_column("w")
    ours = eh.RegressionHead(
        1, column, name="a", extra_metrics=[Revenue()], forward_features=["id"]
    )
    own = absolute_error_head("ours", required_features=["w", "z"])
    head = eh.SequentialHeadWrapper(eh.MultiHead([ours, own]), "mask", "steps")
    assert ours.required_features == ("w", "id", "price")
    assert sorted(head.required_features) == ["id", "mask", "price", "steps", "w", "z"]
    assert eh.BinaryClassHead().required_features == ()
