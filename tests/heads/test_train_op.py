"""x = [1, 3], y = 2x, logit = w * x from w = 0: the gradient is 10w - 20."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.graphs import ancestors
from tests import graphs
from tests.graphs import v1

X = np.array([[1.0], [3.0]], np.float32)
DATA = graphs.batches({"x": X}, 2 * X)
keras = tf.keras.optimizers

SGD = [
    pytest.param(lambda: v1.train.GradientDescentOptimizer(0.01), id="v1"),
    pytest.param(lambda: keras.legacy.SGD(0.01), id="legacy", marks=pytest.mark.keras_2),
    pytest.param(lambda: keras.SGD(0.01), id="keras", marks=pytest.mark.tf_keras),
]
MOMENTUM = [
    pytest.param(lambda: v1.train.MomentumOptimizer(0.01, 0.5), id="v1"),
    pytest.param(lambda: keras.legacy.SGD(0.01, 0.5), id="legacy", marks=pytest.mark.keras_2),
    pytest.param(lambda: keras.SGD(0.01, 0.5), id="keras"),
]
KERAS_SGD = [
    pytest.param(lambda *a, **k: keras.legacy.SGD(*a, **k), id="legacy", marks=pytest.mark.keras_2),
    pytest.param(keras.SGD, id="keras"),
]


def linear(make_arguments, start=0.0, head=None):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=start)
        v1.get_variable("unused", initializer=7.0)
        return (head or eh.RegressionHead()).create_estimator_spec(
            features, mode, features["x"] * w, labels, **make_arguments()
        )

    return model_fn


def train(model_fn, steps=1, x=X):
    with graphs.new_graph():
        spec = model_fn({"x": tf.constant(x)}, tf.constant(2 * x), eh.ModeKeys.TRAIN)
        with graphs.session() as session:
            for _ in range(steps):
                session.run(spec.train_op)
            return graphs.variables(session)


@pytest.mark.parametrize("make", SGD)
@pytest.mark.parametrize("how", ["inside", "outside", "function"])
def test_one_step_moves_the_weight_and_the_step(make, how):
    outside = make()
    optimizer = {"inside": make, "outside": lambda: outside, "function": lambda: make}[how]
    values = train(linear(lambda: {"optimizer": optimizer()}))
    assert (values["w"], values["global_step"], values["unused"]) == (pytest.approx(0.2), 1, 7)


@pytest.mark.tf_keras
@pytest.mark.parametrize("make", MOMENTUM)
@pytest.mark.parametrize("made", ["eagerly", "in the first graph"])
def test_one_object_resumes_its_slots_across_train_calls(make, made, tmp_path):
    kept = [make()] if made == "eagerly" else []

    def arguments():
        kept.extend([] if kept else [make()])
        return {"optimizer": kept[0]}

    model = graphs.estimator(linear(arguments), tmp_path)
    w = velocity = 0
    for step in (1, 2, 3):
        model.train(DATA, steps=1)
        velocity = 0.5 * velocity - 0.01 * (10 * w - 20)
        w += velocity
        assert model.get_variable_value("w") == pytest.approx(w)
        assert model.get_variable_value("global_step") == step
    assert model.evaluate(DATA, steps=1)["loss"] == pytest.approx(5 * (2 - w) ** 2)


@pytest.mark.parametrize("sgd", KERAS_SGD)
def test_a_schedule_continues_after_a_restart(sgd, tmp_path):
    optimizer = sgd(keras.schedules.ExponentialDecay(0.01, 1, 0.5))
    model = graphs.estimator(linear(lambda: {"optimizer": optimizer}), tmp_path)
    model.train(DATA, steps=1).train(DATA, steps=1)
    assert model.get_variable_value("w") == pytest.approx(0.2 + 0.005 * 18)


@pytest.mark.parametrize("sgd", KERAS_SGD)
def test_a_new_learning_rate_overrules_the_checkpoint(sgd, tmp_path):
    for rate in (0.01, 0.001):
        model = graphs.estimator(linear(lambda rate=rate: {"optimizer": sgd(rate)}), tmp_path)
        model.train(DATA, steps=1)
    assert model.get_variable_value("w") == pytest.approx(0.2 + 0.001 * 18)


@pytest.mark.parametrize("sgd", KERAS_SGD)
@pytest.mark.parametrize("clip", ["clipnorm", "clipvalue", "global_clipnorm"])
def test_clipping_applies(sgd, clip):
    optimizer = sgd(0.01, **{clip: 1.0})
    assert train(linear(lambda: {"optimizer": optimizer}))["w"] == pytest.approx(0.01)


@pytest.mark.parametrize(("excluded", "decay"), [("unused", 0.005), ("w", 0)])
def test_weight_decay_and_its_exclusions_apply(excluded, decay):
    optimizer = keras.SGD(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=[excluded])
    values = train(linear(lambda: {"optimizer": optimizer}, start=1.0))
    assert values["w"] == pytest.approx(1 - decay + 0.1)


@pytest.mark.parametrize("sgd", KERAS_SGD)
@pytest.mark.parametrize("outside", [False, True])
def test_a_loss_scale_cancels_out(sgd, outside):
    def make():
        return tf.keras.mixed_precision.LossScaleOptimizer(sgd(0.01))

    optimizer = make() if outside else make
    values = train(linear(lambda: {"optimizer": optimizer}))
    assert (values["w"], values["global_step"]) == (pytest.approx(0.2), 1)


@pytest.mark.keras_2
@pytest.mark.parametrize("sgd", KERAS_SGD)
def test_an_optimizer_that_counts_with_the_global_step_advances_it_once(sgd):
    def arguments():
        optimizer = sgd(0.01)
        optimizer.iterations = v1.train.get_global_step()
        return {"optimizer": optimizer}

    assert train(linear(arguments), steps=2)["global_step"] == 2


def test_the_step_advances_when_an_optimizer_ignores_it():
    class Forgetful(v1.train.Optimizer):
        def apply_gradients(self, grads_and_vars, global_step=None, name=None):
            return tf.group([w.assign_sub(0.01 * gradient) for gradient, w in grads_and_vars])

    values = train(linear(lambda: {"optimizer": Forgetful(False, "forgetful")}))
    assert (values["w"], values["global_step"]) == (pytest.approx(0.2), 1)


def test_train_op_fn_and_update_ops_run():
    def arguments():
        runs = v1.get_variable("runs", initializer=0, trainable=False)
        sgd = v1.train.GradientDescentOptimizer(0.01)
        return {"train_op_fn": sgd.minimize, "update_ops": [runs.assign_add(1)]}

    values = train(linear(arguments))
    assert (values["w"], values["runs"]) == (pytest.approx(0.2), 1)


def functional_batch_norm():
    inputs = tf.keras.Input([1])
    return tf.keras.Model(inputs, tf.keras.layers.BatchNormalization(momentum=0.5)(inputs))


def with_layer(layer):
    def model_fn(features, labels, mode):
        logits = layer(features["x"]) * v1.get_variable("w", initializer=1.0)
        idle = v1.get_variable("idle", initializer=0.0, trainable=False)
        idle.assign_add(1.0)
        sgd = v1.train.GradientDescentOptimizer(0.0)
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, sgd)

    return model_fn


@pytest.mark.tf_keras
@pytest.mark.parametrize(
    "layer",
    [
        lambda x: tf.keras.layers.BatchNormalization(momentum=0.5)(x, training=True),
        lambda x: tf.keras.Sequential([tf.keras.layers.BatchNormalization(momentum=0.5)])(
            x, training=True
        ),
        lambda x: functional_batch_norm()(x, training=True),
        pytest.param(
            lambda x: v1.layers.batch_normalization(x, momentum=0.5, training=True),
            marks=pytest.mark.keras_2,
        ),
        pytest.param(
            lambda x: tf.keras.layers.BatchNormalization(momentum=0.5)(
                x, training=v1.placeholder_with_default(True, [])
            ),
            marks=pytest.mark.keras_2,
        ),
    ],
)
def test_batch_norm_updates_and_nothing_else_run_without_wiring(layer):
    values = train(with_layer(layer), steps=2)
    (mean,) = [value for name, value in values.items() if name.endswith("moving_mean")]
    assert (mean, values["idle"]) == ([1.5], 0)


def test_dropout_changes_with_every_step():
    with graphs.new_graph():
        model_fn = with_layer(lambda x: tf.keras.layers.Dropout(0.5)(x, training=True))
        spec = model_fn({"x": tf.ones([64, 1])}, tf.ones([64, 1]), eh.ModeKeys.TRAIN)
        with graphs.session() as session:
            masks = [session.run([spec.train_op, spec.predictions])[1] for _ in range(20)]
    assert len({mask["predictions"].tobytes() for mask in masks}) == 20


@pytest.mark.parametrize("make", SGD)
def test_sparse_gradients_train_an_embedding(make):
    def model_fn(features, labels, mode):
        table = v1.get_variable("table", initializer=tf.zeros([3, 1]))
        logits = tf.gather(table, [0, 2])
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, make)

    graphs.assert_close(train(model_fn)["table"], [[0.02], [0], [0.06]])


@pytest.mark.tf_keras
@pytest.mark.parametrize("reduction", [eh.Reduction.SUM, eh.Reduction.SUM_OVER_BATCH_SIZE])
@pytest.mark.parametrize(
    "make",
    [
        *SGD,
        pytest.param(None, id="train_op_fn"),
        pytest.param(lambda: keras.SGD(0.01, clipnorm=5.0), id="clipped"),
    ],
)
def test_uneven_replicas_update_as_one_device_does(make, reduction):
    x = np.array([[1.0], [2.0], [3.0]], np.float32)

    def replica():
        rows = [x[:2], x[2:]][int(tf.get_static_value(context().replica_id_in_sync_group))]
        w = v1.get_variable("w", initializer=1.0)
        sgd = v1.train.GradientDescentOptimizer(0.01)
        how = {"optimizer": make()} if make else {"train_op_fn": lambda y: sgd.minimize(y, step)}
        spec = eh.RegressionHead(loss_reduction=reduction).create_estimator_spec(
            {}, eh.ModeKeys.TRAIN, rows * w, 2 * rows, regularization_losses=[w * w], **how
        )
        return spec.train_op

    context = tf.distribute.get_replica_context
    with tf.Graph().as_default():
        strategy = graphs.mirrored()
        with strategy.scope():
            step = v1.train.get_or_create_global_step()
            ops = strategy.experimental_local_results(
                strategy.extended.call_for_each_replica(replica)
            )
        with graphs.session() as session:
            session.run(ops)
            values = graphs.variables(session)
    gradient = 2 - 28 / (1 if reduction == eh.Reduction.SUM else 3)
    if getattr(make and make(), "clipnorm", None):
        gradient = -5
    assert (values["w"], values["global_step"]) == (pytest.approx(1 - 0.01 * gradient), 1)


@pytest.mark.estimator
def test_a_checkpoint_of_a_tf_estimator_head_resumes(tmp_path):
    def arguments():
        optimizer = keras.legacy.Adam(0.01)
        optimizer.iterations = v1.train.get_global_step()
        return {"optimizer": optimizer, "trainable_variables": v1.trainable_variables()[:1]}

    theirs = linear(arguments, head=tf.estimator.RegressionHead())
    whole = graphs.estimator(theirs, tmp_path / "whole").train(DATA, steps=4)
    graphs.estimator(theirs, tmp_path / "resumed").train(DATA, steps=2)
    ours = linear(lambda: {"optimizer": keras.legacy.Adam(0.01)})
    resumed = graphs.estimator(ours, tmp_path / "resumed").train(DATA, steps=2)
    assert resumed.get_variable_names() == whole.get_variable_names()
    assert resumed.get_variable_value("w") == pytest.approx(whole.get_variable_value("w"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one of optimizer and train_op_fn, got neither"),
        ({"optimizer": keras.SGD, "train_op_fn": tf.identity}, "got both"),
        ({"optimizer": "adam"}, "optimizer must be .* got 'adam'"),
        ({"train_op_fn": lambda loss: None}, "train_op_fn must return an op"),
        ({"optimizer": keras.SGD, "trainable_variables": []}, "depends on none"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=f"RegressionHead: .*{message}"):
        train(linear(lambda: arguments))


def through(make_layer, optimizer):
    def model_fn(features, labels, mode):
        logits = make_layer()(features["x"]) * v1.get_variable("w", initializer=1.0)
        gc.collect()
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer)

    return model_fn


def unit(**options):
    return tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)


def frozen_once_built():
    model = tf.keras.Sequential([tf.keras.Input([1]), unit()])
    model.trainable = False
    return model


@pytest.mark.tf_keras
@pytest.mark.parametrize("make_layer", [lambda: unit(trainable=False), frozen_once_built])
def test_frozen_layers_stay_frozen(make_layer):
    values = train(through(make_layer, lambda: keras.SGD(0.01)))
    assert [value for name, value in values.items() if name.endswith("kernel")] == [1]
    assert values["w"] == pytest.approx(1.1)


def test_constraints_apply():
    limit = tf.keras.constraints.MaxNorm(1.05)
    values = train(through(lambda: unit(kernel_constraint=limit), lambda: keras.SGD(0.01)))
    assert values["dense/kernel"] == pytest.approx(1.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Nadam(0.1),
        pytest.param(
            lambda: keras.SGD(0.01, gradient_accumulation_steps=2), marks=pytest.mark.keras_3
        ),
    ],
)
def test_optimizers_that_compare_their_step_do_as_they_do_eagerly(make):
    w, optimizer = tf.Variable(0.0), make()
    for _ in range(4):
        optimizer.apply_gradients([(10 * w - 20, w)])
    values = train(linear(lambda: {"optimizer": make()}), steps=4)
    assert values["w"] == pytest.approx(w.numpy(), rel=1e-5)


@pytest.mark.keras_2
def test_no_initializer_reads_a_variable():
    schedule = keras.schedules.ExponentialDecay(0.01, 1, 0.5)
    with graphs.new_graph():
        linear(lambda: {"optimizer": keras.SGD(schedule)})({"x": X}, 2 * X, eh.ModeKeys.TRAIN)
        starts = [variable.initializer for variable in v1.global_variables()]
        assert "ReadVariableOp" not in {op.type for op in ancestors(starts)}


def test_a_rate_that_keras_would_freeze_is_refused():
    def decaying():
        return {"optimizer": keras.SGD(0.5 ** tf.cast(v1.train.get_global_step(), tf.float32))}

    with pytest.raises(ValueError, match="learning_rate"):
        train(linear(decaying))


@pytest.mark.parametrize("update_ops", [lambda: None, lambda: [tf.no_op()]])
def test_the_train_op_has_the_value_that_train_op_fn_returned(update_ops):
    with graphs.new_graph():
        model_fn = linear(lambda: {"train_op_fn": lambda y: 2 * y, "update_ops": update_ops()})
        spec = model_fn({"x": tf.constant(X)}, 2 * X, eh.ModeKeys.TRAIN)
        with graphs.session() as session:
            assert session.run(spec.train_op) == 40
