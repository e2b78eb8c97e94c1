"""Weights that a `model_fn` loads or sets."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import case_a, layers, ones, predicted, unit
from tests.stacks import KERAS_3

pytestmark = pytest.mark.tf_keras
FIVE = np.array([[5.0]], np.float32)


def model():
    return tf.keras.Sequential([tf.keras.Input([1]), unit(name="line")])


def changed(change):
    def make_body():
        change(body := model())
        return body

    return make_body


def saved(path, weights_only):
    trained = changed(lambda body: body.set_weights([FIVE]))()
    (trained.save_weights if weights_only else trained.save)(str(path))
    return str(path)


def by_set_weights(folder):
    return changed(lambda body: body.set_weights([FIVE]))


def by_load_weights(name):
    def way(folder):
        path = saved(folder / name, weights_only=True)
        return changed(lambda body: body.load_weights(path))

    return way


def by_load_model(name):
    def way(folder):
        path = saved(folder / name, weights_only=False)
        return lambda: tf.keras.models.load_model(path, compile=False)

    return way


def by_get_weights(folder):
    load = by_load_model("model.keras")(folder)
    return changed(lambda body: body.set_weights(load().get_weights()))


def after_a_call(folder):
    def body(x):
        layer = unit()
        logits = layer(x)
        layer.set_weights([FIVE])
        return logits

    return lambda: body


def by_embedding(folder):
    return lambda: lambda x: layers.Embedding(1, 1, weights=[FIVE])(tf.zeros_like(x[:, 0], "int32"))


WAYS = {
    "set_weights": by_set_weights,
    "after_a_call": after_a_call,
    "get_weights": by_get_weights,
    "embedding": by_embedding,
    "assign": lambda _: changed(lambda body: body.weights[0].assign(FIVE)),
    "assign_a_tensor": lambda _: changed(lambda body: body.weights[0].assign(tf.ones([1, 1]) * 5)),
    "load_weights": by_load_weights("model.weights.h5"),
    "load_model": by_load_model("model.keras"),
    "load_model_h5": by_load_model("model.h5"),
}
if not KERAS_3:
    WAYS["load_weights_h5"] = by_load_weights("weights.h5")
    WAYS["load_weights_checkpoint"] = by_load_weights("checkpoint/model")
    WAYS["load_saved_model"] = by_load_model("saved_model")
    WAYS["set_value"] = lambda _: changed(lambda m: tf.keras.backend.set_value(m.weights[0], FIVE))


@pytest.mark.parametrize(
    ("way", "runner"),
    [
        *((way, harness.NATIVE) for way in WAYS),
        *((way, harness.on_towers) for way in ("set_weights", "load_model", "get_weights")),
        pytest.param("load_weights", harness.ours, marks=pytest.mark.estimator),
    ],
)
@pytest.mark.sweep
def test_they_are_where_training_starts_and_a_checkpoint_overrules_them(way, runner, tmp_path):
    estimator = runner(case_a(WAYS[way](tmp_path)), tmp_path / "run")
    assert predicted(estimator.train(ones, steps=1)) == pytest.approx(4.0)
    assert predicted(estimator.train(ones, steps=1)) == pytest.approx(3.2)


def test_they_reach_every_replica(tmp_path):
    config = {"train_distribute": graphs.mirrored()}
    estimator = harness.ours(case_a(by_set_weights(None)), tmp_path, **config)
    assert predicted(estimator.train(ones, steps=2)) == pytest.approx(3.2)


def test_an_untrained_model_predicts_with_them(tmp_path):
    with pytest.warns(match="UNTRAINED"):
        assert predicted(harness.ours(case_a(by_set_weights(None)), tmp_path)) == 5


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
@pytest.mark.parametrize("loaded", [False, True])
def test_they_stay_out_of_the_graph(runner, loaded, tmp_path):
    table = np.random.default_rng(0).normal(size=(1, 200_000)).astype(np.float32)

    def wide():
        body = tf.keras.Sequential([tf.keras.Input([1]), layers.Dense(200_000, use_bias=False)])
        body.set_weights([table])
        return body

    wide().save(path := str(tmp_path / "wide.keras"))

    def body(x):
        return (tf.keras.models.load_model(path) if loaded else wide())(x)[:, :1]

    estimator = runner(case_a(lambda: body), tmp_path / "run", checkpoint_save_graph_def=True)
    assert predicted(estimator.train(ones, steps=1)) == pytest.approx(0.8 * table[0, 0])
    assert (tmp_path / "run/graph.pbtxt").stat().st_size < table.nbytes / 2


def test_the_programs_own_scaffold_still_works(tmp_path):
    def model_fn(features, labels, mode):
        start = v1.placeholder(tf.float32, [])
        gain = v1.get_variable("gain", initializer=start, trainable=False)
        spec = case_a(by_set_weights(None))({"x": features["x"] * gain}, labels, mode)
        return spec._replace(scaffold=v1.train.Scaffold(init_feed_dict={start: 2.0}))

    estimator = harness.NATIVE(model_fn, tmp_path).train(ones, steps=1)
    assert predicted(estimator) == pytest.approx(2 * 5 * (1 - 0.8))


def test_a_warm_start_overrules_them(tmp_path):
    harness.ours(case_a(model), tmp_path / "first").train(ones, steps=1)
    warm = eh.Estimator(
        case_a(by_set_weights(None)), tmp_path / "second", warm_start_from=tmp_path / "first"
    )
    assert predicted(warm.train(ones, steps=1)) == pytest.approx(0.64)


def test_a_copy_of_random_weights_is_a_copy(tmp_path):
    def model_fn(features, labels, mode):
        online, target = (layers.Dense(3, name=name) for name in ("online", "target"))
        gap = online(features["x"]) - target(features["x"])
        target.set_weights(online.get_weights())
        return case_a(lambda: tf.identity)({"x": gap[:, :1]}, labels, mode)

    state = harness.state_of(harness.NATIVE(model_fn, tmp_path).train(ones, steps=1))
    assert np.abs(state["online/kernel"]).max() > 0
    assert_close(state["target/kernel"], state["online/kernel"])


class WeightNorm(layers.Layer):
    def build(self, shape):
        self.direction = self.add_weight(name="v", shape=[1, 1], initializer="ones")
        self.direction.assign(FIVE)
        self.length = self.add_weight(name="g", shape=[], initializer="zeros")
        self.length.assign(tf.norm(self.direction))

    def call(self, x):
        return x * self.length


def test_what_a_build_assigns_is_assigned_once(tmp_path):
    estimator = harness.NATIVE(case_a(WeightNorm), tmp_path)
    assert predicted(estimator.train(ones, steps=2)) == pytest.approx(3.2)


def test_a_learning_rate_that_is_set_later_is_used(tmp_path):
    def optimizer():
        sgd = tf.keras.optimizers.SGD(0.3)
        sgd.learning_rate = 0.1
        return sgd

    estimator = harness.NATIVE(case_a(optimizer=optimizer), tmp_path)
    assert predicted(estimator.train(ones, steps=1).train(ones, steps=1)) == pytest.approx(0.64)


def adapted(layer, data):
    def make_body():
        (made := layer()).adapt(data())
        return lambda x: unit()(made(x))

    return case_a(make_body, lambda: tf.keras.optimizers.SGD(0.0))


@pytest.mark.keras_3
def test_normalization_adapts_to_an_array(tmp_path):
    model_fn = adapted(layers.Normalization, lambda: np.array([[3.0], [7.0]], np.float32))
    assert predicted(harness.ours(model_fn, tmp_path).train(ones, steps=1)) == pytest.approx(-2)


@pytest.mark.parametrize(
    ("layer", "data"),
    [
        (layers.Normalization, lambda: tf.data.Dataset.from_tensors([[3.0], [7.0]])),
        pytest.param(layers.Normalization, lambda: FIVE, marks=pytest.mark.keras_2),
        (layers.StringLookup, lambda: ["a", "b"]),
        (lambda: layers.Discretization(num_bins=2), lambda: FIVE),
    ],
)
def test_any_other_adapt_is_refused_by_name(layer, data, tmp_path):
    with pytest.raises(ValueError, match=r"\w+\.adapt cannot run in a model_fn"):
        harness.NATIVE(adapted(layer, data), tmp_path).train(ones, steps=1)


@pytest.mark.keras_2
def test_a_v1_program_with_its_own_session_is_undisturbed():
    with graphs.new_graph():
        body = model()
        body.compile(tf.keras.optimizers.legacy.SGD(0.1), "mse", ["mae"])
        body.set_weights([FIVE])
        history = body.fit(np.ones([2, 1]), np.zeros([2, 1]), epochs=2, verbose=0).history
        assert_close(body.get_weights()[0], [[3.2]])
        assert_close(history["mae"], [5, 4])


def test_a_warm_start_overrules_what_a_build_assigns(tmp_path):
    harness.ours(case_a(WeightNorm), tmp_path / "first").train(ones, steps=1)
    warm = eh.Estimator(case_a(WeightNorm), tmp_path / "second", warm_start_from=tmp_path / "first")
    assert predicted(warm.train(ones, steps=1)) == pytest.approx(3.2)


def test_a_learning_rate_that_is_set_to_a_tensor_follows_it(tmp_path):
    def optimizer():
        sgd = tf.keras.optimizers.SGD(0.0)
        sgd.learning_rate = 0.1 * tf.cast(v1.train.get_global_step() + 1, tf.float32)
        return sgd

    estimator = harness.NATIVE(case_a(optimizer=optimizer), tmp_path).train(ones, steps=2)
    assert predicted(estimator) == pytest.approx(0.8 * 0.6)


@pytest.mark.keras_3
def test_a_constant_after_the_programs_own_update_and_noise_are_part_of_the_step(tmp_path):
    def make_step():
        total, noise = (tf.keras.Variable(0.0, trainable=False) for _ in range(2))

        def step(x):
            total.assign_add(x)
            seen = total * 1
            total.assign(0.0)
            noise.assign(tf.random.uniform([]))
            return seen, noise * 1

        return step

    totals, noises = zip(
        *harness.in_a_model_fn(make_step, list(np.float32([1, 2, 3, 4])), tmp_path), strict=True
    )
    assert totals == (1, 2, 3, 4)
    assert noises[0] != noises[1]
