"""Every optimizer that Keras exports is compared with eager Keras, with and without a head."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import NATIVE, case_a, layers, ones, predicted, unit
from tests.runner import programs
from tests.stacks import KERAS_3

pytestmark = pytest.mark.tf_keras
optimizers, LossScale = tf.keras.optimizers, tf.keras.mixed_precision.LossScaleOptimizer


def exported_by(module):
    return {
        name: kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and hasattr(kind, "apply_gradients") and name != "Optimizer"
    }


def multi_optimizer():
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(0.05), {".*kernel.*": optimizers.Adam(0.05)})
    )


MAKERS = {name: lambda kind=kind: kind(0.05) for name, kind in exported_by(optimizers).items()}
if KERAS_3:
    MAKERS["accumulating"] = lambda: optimizers.Adam(0.05, gradient_accumulation_steps=2)
    MAKERS |= {"MultiOptimizer": multi_optimizer} if "MultiOptimizer" in MAKERS else {}
else:
    MAKERS |= {
        f"{module.__name__.rpartition('.')[2]}.{name}": lambda kind=kind: kind(0.05)
        for module in (optimizers.legacy, optimizers.experimental)
        for name, kind in exported_by(module).items()
        if kind not in exported_by(optimizers).values()
    }
MAKERS["LossScaleOptimizer"] = lambda: LossScale(optimizers.Adam(0.05), dynamic_growth_steps=1)
MAKERS["overwriting_ema"] = lambda: optimizers.SGD(0.05, use_ema=True, ema_overwrite_frequency=2)

IDS = np.array([[0], [2], [2]])
Y = np.array([[1.0], [-1.0], [2.0]], np.float32)


def body():
    """It has a sparse gradient, a matrix, a vector and a constraint."""
    limit = tf.keras.constraints.MaxNorm(0.9)
    parts = [layers.Embedding(3, 2), layers.Flatten(), layers.Dense(1, kernel_constraint=limit)]
    model = tf.keras.Sequential([tf.keras.Input([1], dtype="int64"), *parts])
    model.set_weights([np.arange(6.0).reshape(3, 2) / 5, np.array([[0.5], [-0.7]]), np.ones(1)])
    return model


def keras_step(model, optimizer, ids, labels):
    """What a Keras user writes."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(ids) - labels) ** 2)
        scale = getattr(optimizer, "scale_loss", getattr(optimizer, "get_scaled_loss", tf.identity))
        scaled = scale(loss)
    gradients = tape.gradient(scaled, model.trainable_weights)
    gradients = getattr(optimizer, "get_unscaled_gradients", list)(gradients)
    return loss, optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))


@pytest.mark.parametrize("route", ["head", "own_step"])
@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.slow
def test_every_optimizer_is_as_eager_across_a_restart(name, route, tmp_path):
    model, optimizer = body(), MAKERS[name]()
    expected = [float(keras_step(model, optimizer, tf.constant(IDS), Y)[0]) for _ in range(5)]

    def model_fn(features, labels, mode):
        if route == "head":
            logits = body()(features)
            spec = eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, MAKERS[name])
        else:
            loss, step = keras_step(body(), MAKERS[name](), features, labels)
            counted = tf.group(step, v1.train.get_global_step().assign_add(1))
            spec = eh.EstimatorSpec(mode, loss=loss, train_op=counted)
        return spec._replace(training_hooks=[harness.Record(spec.loss, losses)])

    losses, data = [], graphs.batches(IDS, Y)
    NATIVE(model_fn, tmp_path).train(data, steps=3).train(data, steps=2)
    assert_close(losses, expected, 1e-4)


def counting_with_the_step(optimizer):
    optimizer.iterations = v1.train.get_global_step()
    return optimizer


def halving():
    return optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))


def own_step(make_optimizer):
    def model_fn(features, labels, mode):
        if mode == harness.PREDICT:
            return case_a()(features, labels, mode)
        loss, step = keras_step(unit(), make_optimizer(), features["x"], labels)
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    return model_fn


def with_head(make_optimizer):
    return case_a(optimizer=make_optimizer)


@pytest.mark.parametrize("route", [with_head, own_step])
@pytest.mark.parametrize("outside", [False, True])
def test_iterations_may_be_the_global_step(route, outside, tmp_path):
    NATIVE(case_a(), tmp_path).train(ones, steps=1)  # This checkpoint holds no other counter.
    kept = halving()
    model_fn = route(lambda: counting_with_the_step(kept if outside else halving()))
    if not KERAS_3:  # Its checkpoints hold the last rate, and so must come from a schedule too.
        tmp_path /= "scheduled"
        NATIVE(model_fn, tmp_path).train(ones, steps=1)
    estimator = NATIVE(model_fn, tmp_path).train(ones, steps=1).train(ones, steps=1)
    assert estimator.get_variable_value("global_step") == 3
    assert predicted(estimator) == pytest.approx(0.8 * 0.9 * 0.95)


def averaging():
    return optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)


def after_fit(steps):
    model = tf.keras.Sequential([tf.keras.Input([1]), unit()])
    model.compile(averaging(), "mse")
    model.fit(np.ones([steps, 1]), np.zeros([steps, 1]), batch_size=1, verbose=0)
    return float(model.get_weights()[0][0, 0])


@pytest.mark.parametrize(
    ("runner", "route"),
    [(NATIVE, with_head), (harness.ours, own_step), (harness.on_towers, with_head)],
)
def test_the_moving_average_is_served_and_training_goes_on_without_it(runner, route, tmp_path):
    averages = after_fit(3), after_fit(4)
    estimator = runner(route(averaging), tmp_path).train(ones, steps=3)
    assert estimator.get_variable_value("dense/kernel") == pytest.approx(0.512)
    assert predicted(estimator) == pytest.approx(averages[0])
    exported = estimator.export_saved_model(str(tmp_path / "export"), programs.line_receiver)
    assert programs.serve(exported, x=[[1.0]])["predictions"] == pytest.approx(averages[0])
    assert predicted(estimator.train(ones, steps=1)) == pytest.approx(averages[1])
    if route is with_head:
        assert estimator.evaluate(ones, steps=1)["loss"] == pytest.approx(averages[1] ** 2)


def test_replicas_keep_a_moving_average_too(tmp_path):
    expected = after_fit(3)
    estimator = harness.ours(with_head(averaging), tmp_path, train_distribute=graphs.mirrored())
    assert predicted(estimator.train(ones, steps=3)) == pytest.approx(expected)


@pytest.mark.parametrize("route", [with_head, own_step])
def test_a_subclass_does_its_part_once(route, tmp_path):
    class Doubling(optimizers.SGD):
        def apply_gradients(self, grads_and_vars, **options):
            return super().apply_gradients([(2 * g, v) for g, v in grads_and_vars], **options)

    estimator = NATIVE(route(lambda: Doubling(0.05)), tmp_path).train(ones, steps=1)
    assert predicted(estimator) == pytest.approx(0.8)


def two_steps(step, x):
    return tf.group(step(x), step(x))


def in_a_branch(step, x):
    return tf.cond(x[0, 0] > 0, lambda: tf.group(step(x)), tf.no_op)


def in_a_loop(step, x):
    def body(i):
        step(x)
        return (i + 1,)

    return tf.while_loop(lambda i: i < 3, body, (0,))[0]


def in_a_function(step, x):
    return tf.function(lambda x: (step(x), x)[1])(x)


@pytest.mark.parametrize(
    ("place", "steps"), [(two_steps, 2), (in_a_branch, 1), (in_a_loop, 3), (in_a_function, 1)]
)
def test_a_step_trains_wherever_it_is_taken(place, steps, tmp_path):
    def model_fn(features, labels, mode):
        if mode == harness.PREDICT:
            return case_a()(features, labels, mode)
        layer, sgd = unit(), optimizers.SGD(0.1)
        loss = tf.reduce_mean(layer(features["x"]))
        train_op = place(lambda x: keras_step(layer, sgd, x, labels)[1], features["x"])
        return eh.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = NATIVE(model_fn, tmp_path).train(ones, steps=2)
    assert predicted(estimator) == pytest.approx(0.8 ** (2 * steps))
