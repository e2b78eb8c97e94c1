"""A mirrored run stores each variable once, and so moves between replica counts."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import random_batch
from tests.graphs import assert_close, v1

FEATURES, LABELS = random_batch(12)


def model_with(wrap=lambda layer: layer):
    def model_fn(features, labels, mode):
        layer = tf.keras.layers.Dense(1, "tanh", kernel_initializer="ones", name="d")
        layer.build((None, 3))
        logits = wrap(layer)(features["x"]) + tf.Variable(0.5, name="shift")
        optimizer = tf.keras.optimizers.Adam(0.1)
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, optimizer)

    return model_fn


def trained(model_fn, directory, *replica_counts, module=eh):
    for count in replica_counts:
        config = module.RunConfig(
            train_distribute=graphs.mirrored(count) if count > 1 else None,
            session_config=graphs.SESSION_CONFIG,
        )
        estimator = module.Estimator(model_fn, str(directory), config)
        rows = 12 // count
        estimator.train(
            lambda rows=rows: tf.data.Dataset.from_tensor_slices((FEATURES, LABELS)).batch(rows)
        )
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


@pytest.mark.tf_keras
def test_a_run_resumes_on_any_number_of_replicas(tmp_path):
    moved = trained(model_with(), tmp_path / "moved", 2, 3, 1, 4)
    assert_close(moved, trained(model_with(), tmp_path / "alone", 1, 1, 1, 1))


def test_a_checkpoint_with_a_copy_for_each_replica_still_loads(tmp_path):
    stored = trained(model_with(), tmp_path / "first", 2)
    copies = {f"{name}/replica_1": value for name, value in stored.items() if name != "global_step"}
    with tf.Graph().as_default(), v1.Session() as session:
        variables = {name: v1.Variable(value) for name, value in (stored | copies).items()}
        session.run(v1.global_variables_initializer())
        v1.train.Saver(variables).save(session, str(tmp_path / "old" / "model.ckpt"), 1)
    resumed = trained(model_with(), tmp_path / "old", 3)
    assert_close(resumed, trained(model_with(), tmp_path / "first", 1))


@pytest.mark.estimator
def test_a_mirrored_run_of_the_real_estimator_resumes(tmp_path):
    def model_fn(features, labels, mode):
        logits = features["x"] @ tf.Variable(np.ones((3, 1), np.float32), name="w")
        optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, optimizer)

    assert "w/replica_1" in trained(model_fn, tmp_path / "moved", 2, module=tf.estimator)
    assert_close(
        trained(model_fn, tmp_path / "moved", 3), trained(model_fn, tmp_path / "one", 1, 1)
    )


@pytest.mark.tf_keras
def test_a_recomputed_layer_trains(tmp_path):
    recomputed = trained(model_with(tf.recompute_grad), tmp_path / "mirrored", 2, 2)
    assert_close(recomputed, trained(model_with(), tmp_path / "alone", 1, 1))


def test_a_variable_that_the_checkpoint_lacks_is_named(tmp_path):
    trained(model_with(), tmp_path, 2)
    wider = model_with(lambda layer: lambda x: layer(x) * tf.Variable(1.0, name="scale"))
    with pytest.raises(ValueError, match=r"(?s)does not fit the model:.*\n  scale is missing"):
        trained(wider, tmp_path, 2)
