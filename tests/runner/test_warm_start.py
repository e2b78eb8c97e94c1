"""Warm starts that would leave something behind, or need new rows."""

import ast
import re
import warnings

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs
from tests.runner.programs import line_input, v1


@pytest.mark.tf_keras
def test_statistics_that_stay_behind_are_named_with_a_remedy_that_works(tmp_path):
    def model_fn(features, labels, mode):
        x = tf.keras.layers.BatchNormalization(momentum=0.5)(
            features["x"], training=mode == "train"
        )
        logits, optimizer = tf.keras.layers.Dense(1)(x), tf.keras.optimizers.Adam(0.1)
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer)

    source = eh.Estimator(model_fn, tmp_path / "source").train(line_input(2))
    with pytest.warns(RuntimeWarning, match="moving_mean, .*moving_variance") as seen:
        eh.Estimator(model_fn, tmp_path / "a", warm_start_from=source.model_dir).train(
            line_input(1)
        )
    remedy = re.search(r"vars_to_warm_start=(\[.*\])", str(seen.pop(RuntimeWarning).message))[1]
    settings = eh.WarmStartSettings(source.model_dir, ast.literal_eval(remedy))
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        results = eh.Estimator(model_fn, warm_start_from=settings).evaluate(line_input(1))
    assert results["global_step"] == 0
    assert results["loss"] == source.evaluate(line_input(1))["loss"]


@pytest.mark.parametrize(
    "make", [v1.constant_initializer, tf.constant_initializer, tf.keras.initializers.Constant]
)
def test_new_words_start_from_the_backup_initializer(tmp_path, make):
    def model_of(rows):
        def model_fn(features, labels, mode):
            v1.get_variable("table", initializer=tf.range(2.0 * rows, delta=2)[:, None] + [0, 1])
            return programs.line_model(features, labels, mode)

        return model_fn

    (tmp_path / "old").write_text("a\nb\n")
    (tmp_path / "new").write_text("b\nc\na\n")
    source = eh.Estimator(model_of(2), tmp_path / "source").train(line_input(1))
    words = v1.train.VocabInfo(f"{tmp_path}/new", 3, 0, f"{tmp_path}/old", -1, make(7))
    settings = eh.WarmStartSettings(source.model_dir, var_name_to_vocab_info={"table": words})
    estimator = eh.Estimator(model_of(3), tmp_path / "model", warm_start_from=settings)
    table = estimator.train(line_input(1)).get_variable_value("table")
    np.testing.assert_array_equal(table, [[2, 3], [7, 7], [0, 1]])
