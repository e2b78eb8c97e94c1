"""State that is written more than once, read afterwards, or written in loops and branches."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import NATIVE, TRAIN, assert_as_eager, layers, ones
from tests.stacks import HAS_ESTIMATOR, KERAS_3

pytestmark = pytest.mark.tf_keras
BATCHES = list(np.random.default_rng(0).normal(size=(5, 4, 2)).astype(np.float32))


class Counter(layers.Layer):
    """Has a write that needs no input, and one that reads what the first wrote."""

    def build(self, shape):
        self.calls = self.add_weight(name="calls", shape=[], initializer="zeros", trainable=False)
        self.mean = self.add_weight(name="mean", shape=[], initializer="zeros", trainable=False)

    def call(self, x, training=None):
        if training:
            self.calls.assign_add(1.0)
            self.mean.assign(self.mean + (tf.reduce_mean(x) - self.mean) / self.calls)
        return x * self.calls + self.mean


def batch_norm():
    return layers.BatchNormalization(momentum=0.5)


def spectral():
    return layers.SpectralNormalization(layers.Dense(2))


def dropout():
    return layers.Dropout(0.5)


def twice(layer, x):
    return layer(x, training=True) + layer(2 * x + 1, training=True)


def unused(layer, x):
    layer(x, training=True)
    return x


def in_a_branch(layer, x):
    return tf.cond(x[0, 0] > 0, lambda: twice(layer, x), lambda: layer(x, training=False))


def in_a_branch_that_drops_it(layer, x):
    return tf.cond(x[0, 0] > 0, lambda: unused(layer, x), lambda: -x)


def in_a_branch_without_outputs(layer, x):
    def call():
        layer(x, training=True)

    tf.cond(x[0, 0] > 0, call, lambda: None)
    return x


def in_a_loop(layer, x):
    def body(i, total):
        return i + 1, total + layer(x + i, training=True)

    return tf.while_loop(lambda i, _: i < 3, body, (0.0, x))[1]


def in_a_branch_in_a_loop(layer, x):
    def body(i):
        tf.cond(i > 0, lambda: unused(layer, x * i), lambda: x)
        return (i + 1,)

    tf.while_loop(lambda i: i < 3, body, (0.0,))
    return x


def in_a_function_called_twice(layer, x):
    call = tf.function(lambda x: layer(x, training=True))
    call(x)
    return call(x + 1)


def in_a_functional_model(layer, x):
    inputs = tf.keras.Input([2])
    return tf.keras.Model(inputs, layer(inputs, training=True))(x)


def in_a_subclassed_model(layer, x):
    class Outer(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = layer

        def call(self, x):
            return twice(self.inner, x)

    return Outer()(x)


PLACES = [
    twice,
    unused,
    in_a_branch,
    in_a_branch_that_drops_it,
    in_a_branch_without_outputs,
    in_a_loop,
    in_a_branch_in_a_loop,
    in_a_function_called_twice,
    in_a_functional_model,
    in_a_subclassed_model,
]


def step_of(make_layer, place):
    def make_step():
        layer = make_layer()
        layer.build(tf.TensorShape([4, 2]))
        layer.built = True

        def step(x):
            before = layer(x, training=False)
            outputs = [before, place(layer, x), layer(x, training=False)]
            return [*outputs, *(tf.identity(variable) for variable in layer.variables)]

        return step

    return make_step


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "make_layer", [Counter, batch_norm, spectral, pytest.param(dropout, marks=pytest.mark.keras_3)]
)
@pytest.mark.sweep
def test_a_layer_does_what_it_does_eagerly_wherever_it_is_called(make_layer, place, tmp_path):
    is_traced = place in (in_a_function_called_twice, in_a_functional_model)
    if HAS_ESTIMATOR and make_layer is spectral and is_traced:
        pytest.skip("eager Keras 2.15 cannot trace this layer, so there is nothing to compare with")
    assert_as_eager(step_of(make_layer, place), BATCHES, tmp_path, NATIVE)


@pytest.mark.parametrize("place", [in_a_function_called_twice, in_a_loop])
def test_the_order_survives_tensorflows_full_graph_optimization(place, tmp_path):
    runner = functools.partial(harness.ours, session_config=v1.ConfigProto())
    assert_as_eager(step_of(Counter, place), BATCHES, tmp_path, runner)


@contextlib.contextmanager
def v1_control_flow():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("place", [in_a_branch, in_a_branch_that_drops_it])
@pytest.mark.parametrize("make_layer", [Counter, batch_norm])
def test_v1_branches_do_too(make_layer, place, tmp_path):
    with v1_control_flow():
        assert_as_eager(step_of(make_layer, place), BATCHES, tmp_path, NATIVE)


def test_a_write_in_a_v1_loop_gets_a_warning(tmp_path):
    with v1_control_flow(), pytest.warns(match="inside a v1 while loop"):
        harness.in_a_model_fn(step_of(batch_norm, in_a_loop), BATCHES, tmp_path)


def moving_mean(estimator):
    (mean,) = [v for name, v in harness.state_of(estimator).items() if "moving_mean" in name]
    return mean


@pytest.mark.parametrize("runner", harness.RUNNERS)
def test_two_calls_of_one_batch_norm_both_count(runner, tmp_path):
    def body(x):
        norm = batch_norm()
        return harness.unit()(norm(2 * x, training=True) + norm(10 * x, training=True))

    estimator = runner(harness.case_a(lambda: body), tmp_path).train(ones, steps=1)
    assert_close(moving_mean(estimator), [5.5])


def test_towers_see_the_kernel_that_spectral_normalization_wrote(tmp_path):
    def model_fn(features, labels, mode):
        layer = spectral()
        layer.build(tf.TensorShape([None, 2]))
        layer.set_weights(
            [np.arange(w.shape.num_elements()).reshape(w.shape) + 1.0 for w in layer.weights]
        )
        logits = twice(layer, features)[:, :1]
        sgd = tf.keras.optimizers.SGD(0.01)
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, sgd)

    data = graphs.batches(np.abs(BATCHES[0]), np.ones([4, 1], np.float32))
    one, towers = (
        harness.state_of(runner(model_fn, tmp_path / runner.__name__).train(data, steps=3))
        for runner in (harness.ours, harness.on_towers)
    )
    assert_close(towers, one)


def test_towers_that_cannot_see_a_write_get_a_warning(tmp_path):
    def body(x):
        (layer := spectral()).build(tf.TensorShape([None, 1]))
        return in_a_branch(layer, x)[:, :1]

    with pytest.warns(match="only the first tower sees the new value"):
        harness.on_towers(harness.case_a(lambda: body), tmp_path).train(ones, steps=1)


def test_a_layer_may_branch_on_a_tensor(tmp_path):
    class Clamp(Counter):
        def call(self, x, training=None):
            if x[0, 0] > 0:
                self.calls.assign_add(1.0)
            return x * self.calls

    assert_as_eager(step_of(Clamp, twice), BATCHES, tmp_path, NATIVE)


def test_a_layer_may_compare_with_operators(tmp_path):
    class Compare(Counter):
        def call(self, x, training=None):
            signs = tf.sign(x)
            first = self.calls == 0
            self.calls.assign_add(1.0)
            found = [signs == 1, signs != signs[::-1], tf.broadcast_to(first, tf.shape(x))]
            return tf.add_n([tf.cast(each, tf.float32) for each in found])

    assert_as_eager(step_of(Compare, twice), BATCHES, tmp_path, NATIVE)


def test_the_programs_own_comparisons_stay_those_of_a_v1_graph():
    with graphs.new_graph():
        x = harness.unit()(tf.ones([1, 1]))
        assert (x == 1) is False
        assert x in [tf.ones([1, 1]), x]


def test_a_stateful_rnn_goes_on_from_its_state_until_it_is_reset(tmp_path):
    def make_step():
        rnn = layers.GRU(2, stateful=True)

        def step(x):
            first = rnn(x[..., None])
            second = rnn(x[..., None])
            (rnn.reset_state if KERAS_3 else rnn.reset_states)()
            return first, second, rnn(x[..., None])

        return step

    assert_as_eager(make_step, BATCHES, tmp_path, NATIVE)


def test_a_stateful_rnn_on_towers_gets_a_warning(tmp_path):
    def body(x):
        return layers.SimpleRNN(1, stateful=True, name="memory")(x[..., None])

    with pytest.warns(match="stateful layer 'memory'"):
        harness.on_towers(harness.case_a(lambda: body), tmp_path).train(ones, steps=1)


@pytest.mark.keras_3
@pytest.mark.parametrize(("after_the_step", "expected"), [(True, 0.77), (False, 0.9)])
def test_an_assignment_beside_a_head_happens_where_it_is_written(
    after_the_step, expected, tmp_path
):
    def model_fn(features, labels, mode):
        online, target = harness.unit(), harness.unit(name="target")
        online.build([1]), target.build([1])

        def follow():
            target.kernel.assign((target.kernel + online.kernel) / 2)

        if not after_the_step:
            follow()
        spec = harness.case_a(lambda: online)(features, labels, mode)
        if after_the_step:
            follow()
        return spec

    estimator = harness.ours(model_fn, tmp_path).train(ones, steps=2)
    assert_close(estimator.get_variable_value("target/kernel"), [[expected]])


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
def test_reading_state_between_steps_sets_off_no_write(runner, tmp_path):
    class Look(v1.train.SessionRunHook):
        def __init__(self, tensor):
            self._tensor = tensor

        def after_run(self, run_context, run_values):
            seen.append(run_context.session.run(self._tensor))

    def model_fn(features, labels, mode):
        counter = Counter()
        body = harness.case_a(lambda: lambda x: harness.unit()(counter(x, training=True)))
        spec = body(features, labels, mode)
        scaffold = v1.train.Scaffold(saver=v1.train.Saver())
        return spec._replace(training_hooks=[Look(counter.calls * 1)], scaffold=scaffold)

    seen = []
    estimator = runner(model_fn, tmp_path, save_checkpoints_steps=1).train(lambda: ones().take(3))
    assert seen == [1, 2, 3]
    assert estimator.get_variable_value("counter/calls") == 3


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
def test_evaluation_and_prediction_make_their_writes_too(runner, tmp_path):
    def model_fn(features, labels, mode):
        counter = Counter()
        before = counter(features["x"], training=False)
        counter(0 * features["x"], training=mode != TRAIN)
        return harness.case_a(optimizer=lambda: tf.keras.optimizers.SGD(0.0))(
            {"x": before}, labels, mode
        )

    estimator = runner(model_fn, tmp_path).train(ones, steps=1)
    rows = estimator.predict(lambda: ones().take(3))
    assert [row["predictions"][0] for row in rows] == [0, 0, 1, 1, 2, 2]
    assert estimator.evaluate(ones, steps=3)["loss"] == pytest.approx((0 + 1 + 4) / 3)


@pytest.mark.keras_2
def test_v1_layers_leave_their_updates_to_a_program_without_a_head(tmp_path):
    def model_fn(features, mode):
        v1.layers.batch_normalization(features["x"], momentum=0.5, training=True)
        step = v1.train.get_global_step().assign_add(1)
        return eh.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    estimator = NATIVE(model_fn, tmp_path).train(lambda: ones().map(lambda x, _: x), steps=1)
    assert moving_mean(estimator) == [0]


@pytest.mark.parametrize("make_layer", [Counter, batch_norm])
def test_a_head_orders_the_writes_of_a_bare_graph(make_layer):
    eager = make_layer()
    for _ in range(2):
        twice(eager, tf.constant(BATCHES[0]))
    with graphs.new_graph():
        body = harness.case_a(lambda: lambda x: harness.unit()(twice(make_layer(), x)))
        spec = body({"x": tf.constant(BATCHES[0])}, tf.zeros([4, 1]), TRAIN)
        with graphs.session() as session:
            session.run(spec.train_op), session.run(spec.train_op)
            state = graphs.variables(session)
    kept = [value for name, value in state.items() if "mean" in name or "moving" in name]
    assert_close(kept, [each.numpy() for each in eager.non_trainable_weights[-len(kept) :]])
