import functools

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.export import serving_rules
from tests.graphs import assert_close, v1

TRAIN, EVAL, PREDICT = eh.ModeKeys.TRAIN, eh.ModeKeys.EVAL, eh.ModeKeys.PREDICT
SUM, MEAN, BY_WEIGHT = (
    eh.Reduction.SUM,
    eh.Reduction.SUM_OVER_BATCH_SIZE,
    eh.Reduction.SUM_OVER_WEIGHTS,
)
layers = tf.keras.layers


def sgd():
    return v1.train.GradientDescentOptimizer(0.01)


def column(*values):
    return np.array(values, np.float32)[:, None]


def replicated(model_fn, towers=2, reduction=MEAN):
    return eh.replicate_model_fn(model_fn, reduction, graphs.cpus(towers))


def run(model_fn, batches, mode=TRAIN, static=False):
    """The variables, metrics or predictions that the batches lead to."""
    with graphs.new_graph():
        inputs, feed = graphs.placeholders(batches[0], *([list] if static else []))
        spec = model_fn(*inputs, mode)
        with graphs.session() as session:
            if mode == PREDICT:
                return session.run(spec.predictions, feed(batches[0]))
            if mode == EVAL:
                metrics = graphs.evaluate(session, spec.eval_metric_ops, map(feed, batches))
                return metrics | {"loss": session.run(spec.loss, feed(batches[0]))}
            for batch in batches:
                session.run(spec.train_op, feed(batch))
            return graphs.variables(session)


def with_head(network, optimizer=sgd, **options):
    def model_fn(features, labels, mode):
        head = eh.RegressionHead(**options)
        return head.create_estimator_spec(features, mode, network(features["x"]), labels, optimizer)

    return model_fn


def scaled(x):
    return x * v1.get_variable("w", initializer=0.0)


def by_hand(train):
    def model_fn(features, labels, mode):
        loss = tf.reduce_mean((scaled(features["x"]) - labels) ** 2)
        return eh.EstimatorSpec(mode, loss=loss, train_op=train(loss))

    return model_fn


def dense(units=1, value=0.0, **options):
    start = tf.keras.initializers.Constant(value)
    return layers.Dense(units, use_bias=False, kernel_initializer=start, **options)


A = [({"x": column(1, 3)}, column(2, 6))]
UNEVEN = [({"x": column(1, 2, 3)}, column(2, 4, 6))]


def random_batch(rng, rows):
    features = {
        "x": rng.normal(size=(rows, 3)).astype(np.float32),
        "id": rng.integers(0, 5, rows),
        "w": (rng.uniform(0.5, 2, rows) * (np.arange(rows) != 1)).astype(np.float32),
        "gain": np.float32(0.5),
    }
    return features, rng.normal(size=(rows, 1)).astype(np.float32)


def network(features):
    """Variables of every make, with no random start."""
    table = v1.get_variable("table", initializer=np.linspace(-1, 1, 10, dtype="f").reshape(5, 2))
    hidden = tf.tanh(dense(2, 0.3)(features["x"]) + tf.gather(table, features["id"]))
    with tf.name_scope("block"):
        gain = tf.Variable([[1.0], [-0.5]], name="gain")
    return hidden @ gain * features["gain"] + dense(1, 0.1)(hidden), 0.1 * tf.reduce_sum(gain**2)


def head_model(reduction, optimizer):
    def model_fn(features, labels, mode):
        logits, penalty = network(features)
        activity = 0.01 * tf.reduce_mean(logits**2) + 0.02 * tf.reduce_sum(logits**2)
        head = eh.RegressionHead(1, "w", reduction, extra_metrics=[eh.metrics.RMSE()])
        return head.create_estimator_spec(
            features, mode, logits, labels, optimizer(), regularization_losses=[penalty, activity]
        )

    return model_fn


def plain_model(reduction, optimizer):
    def model_fn(features, labels, mode):
        logits, penalty = network(features)
        if mode == PREDICT:
            return eh.EstimatorSpec(mode, logits)
        weights = features["w"][:, None]
        loss = penalty + v1.losses.mean_squared_error(labels, logits, weights, reduction=reduction)
        if mode == TRAIN:
            step = eh.TowerOptimizer(optimizer()).minimize(loss, v1.train.get_global_step())
            return eh.EstimatorSpec(mode, loss=loss, train_op=step)
        keras_metric, head = tf.keras.metrics.MeanAbsoluteError(), eh.RegressionHead()
        keras_metric.update_state(labels, logits)
        metrics = {
            "v1": v1.metrics.mean_squared_error(labels, logits, weights),
            "keras": keras_metric,
        }
        metrics |= head.update_metrics(head.metrics(), features, logits, labels)
        return eh.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    return model_fn


V1 = v1.losses.Reduction
PROGRAMS = [(head_model, reduction) for reduction in (SUM, MEAN, BY_WEIGHT)] + [
    (plain_model, reduction)
    for reduction in (V1.SUM, V1.SUM_OVER_BATCH_SIZE, V1.MEAN, V1.SUM_BY_NONZERO_WEIGHTS)
]
OPTIMIZERS = [
    lambda: v1.train.AdamOptimizer(0.01),
    lambda: tf.keras.optimizers.SGD(0.05, momentum=0.9, global_clipnorm=1.0),
]


@pytest.mark.parametrize("seed", range(2 * len(PROGRAMS)))
@pytest.mark.slow
def test_towers_give_what_one_device_gives(seed):
    rng, (program, reduction) = np.random.default_rng(seed), PROGRAMS[seed % len(PROGRAMS)]
    static, towers = seed >= len(PROGRAMS), int(rng.integers(2, 5))
    sizes = [int(rng.integers(1, 12))] * 3 if static else [int(rng.integers(4, 12)), 1, 3]
    batches = [random_batch(rng, rows) for rows in sizes]
    model_fn = program(reduction, OPTIMIZERS[seed % 2])
    for mode in (TRAIN, EVAL, PREDICT):
        on_towers = run(replicated(model_fn, towers, reduction), batches, mode, static)
        assert_close(on_towers, run(model_fn, batches, mode, static))


def test_a_checkpoint_moves_between_tower_counts(tmp_path):
    data = graphs.batches(*random_batch(np.random.default_rng(0), 7))
    model_fn = head_model(MEAN, OPTIMIZERS[1])
    alone = graphs.estimator(model_fn, tmp_path / "alone").train(data, steps=6)
    for towers in (3, 1, 2):
        moved = graphs.estimator(replicated(model_fn, towers), tmp_path / "moved").train(
            data, steps=2
        )
    assert moved.get_variable_names() == alone.get_variable_names()
    for name in alone.get_variable_names():
        assert_close(moved.get_variable_value(name), alone.get_variable_value(name))
    assert_close(moved.evaluate(data, steps=2), alone.evaluate(data, steps=2))


@pytest.mark.parametrize("static", [False, True])
def test_uneven_shards(static):
    assert_close(run(replicated(with_head(scaled)), UNEVEN, static=static)["w"], 0.186667)


def kept_layer_first():
    kept = functools.cache(lambda graph: dense(1, 1.0, trainable=False))
    return lambda x: dense()(kept(x.graph)(x))


def feature_columns(x):
    columns = [tf.feature_column.numeric_column("x")]
    return v1.feature_column.linear_model({"x": x}, columns)


@pytest.mark.tf_keras
@pytest.mark.parametrize(
    "network",
    [
        lambda x: dense()(x),
        lambda x: tf.keras.Sequential([dense(), dense(1, 1.0)])(x),
        lambda x: x * tf.Variable(0.0) + tf.Variable(1.0),
        kept_layer_first(),
        feature_columns,
        pytest.param(
            lambda x: v1.layers.dense(
                v1.layers.dense(x, 1, kernel_initializer="ones"), 1, None, True, "ones"
            ),
            marks=pytest.mark.keras_2,
        ),
    ],
)
def test_variables_exist_once_under_their_own_names(network):
    assert_close(run(replicated(with_head(network), 3), UNEVEN), run(with_head(network), UNEVEN))


def test_a_keras_layer_has_one_kernel():
    values = run(replicated(with_head(lambda x: dense()(x))), A)
    assert_close([value for name, value in values.items() if "kernel" in name], [[[0.2]]])


@pytest.mark.parametrize(
    "make", [tf.Variable, lambda start: v1.get_variable("b", initializer=start)]
)
def test_towers_that_make_different_variables_are_refused(make):
    calls = []

    def network(x):
        calls.append(x)
        return scaled(x) + (make(0.0) if len(calls) > 1 else 0.0)

    with pytest.raises(ValueError, match="only some towers make"):
        run(replicated(with_head(network)), A)


def test_variables_that_cannot_be_told_apart_are_refused():
    kept = functools.cache(lambda graph: dense())

    def network(x):
        for layer in (kept(x.graph), dense()):
            x = layer(x)
        return x

    with pytest.raises(ValueError, match=r"cannot tell .* apart"):
        run(replicated(with_head(network)), A)


class Clipping(v1.train.Optimizer):
    def __init__(self, inner):
        super().__init__(False, "clipping")
        self.inner, self.compute_gradients = inner, inner.compute_gradients

    def apply_gradients(self, pairs, global_step=None, name=None):
        return self.inner.apply_gradients([(tf.clip_by_norm(g, 1.0), v) for g, v in pairs])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Clipping(eh.TowerOptimizer(sgd())),
        lambda: eh.TowerOptimizer(Clipping(sgd())),
        lambda: eh.TowerOptimizer(lambda: tf.keras.optimizers.SGD(0.01, clipnorm=1.0)),
    ],
)
def test_clipping_sees_the_summed_gradient(make):
    batch = ({"x": column(1, 1)}, column(10, -4))
    assert_close(run(replicated(by_hand(lambda loss: make().minimize(loss))), [batch])["w"], 0.01)


def two_optimizers(second):
    def model_fn(features, labels, mode):
        w, b = (v1.get_variable(name, initializer=0.5) for name in "wb")
        errors = features["x"] * w + b - labels
        first = eh.TowerOptimizer(sgd()).minimize(tf.reduce_mean(errors**2), var_list=[w])
        loss = tf.reduce_mean(tf.abs(errors) ** 3)
        step = v1.train.get_global_step().assign_add(1)
        return eh.EstimatorSpec(
            mode, loss=loss, train_op=tf.group(first, second().minimize(loss, var_list=[b]), step)
        )

    return model_fn


def test_several_optimizers_in_one_function():
    model_fn = two_optimizers(lambda: eh.TowerOptimizer(v1.train.AdagradOptimizer(0.1)))
    assert_close(run(replicated(model_fn), UNEVEN), run(model_fn, UNEVEN))


@pytest.mark.parametrize(
    "model_fn", [by_hand(lambda loss: sgd().minimize(loss)), two_optimizers(sgd)]
)
def test_forgetting_tower_optimizer_is_an_error(model_fn):
    with pytest.raises(ValueError, match="Wrap every optimizer in TowerOptimizer"):
        run(replicated(model_fn), A)


@pytest.mark.parametrize("reduction", [V1.SUM, V1.SUM_BY_NONZERO_WEIGHTS])
def test_collected_losses_count_once(reduction):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=1.0, regularizer=tf.square)
        v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, 3 * w)
        v1.losses.mean_squared_error(labels, features["x"] * w, reduction=reduction)
        loss = v1.losses.get_total_loss()
        return eh.EstimatorSpec(mode, loss=loss, train_op=eh.TowerOptimizer(sgd()).minimize(loss))

    gradient = 5 - 28 / (1 if reduction == V1.SUM else 3)
    assert_close(run(replicated(model_fn, 2, reduction), UNEVEN)["w"], 1 - 0.01 * gradient)


def test_terms_may_be_added_to_a_heads_loss():
    def model_fn(features, labels, mode):
        logits = scaled(features["x"]) + 1
        loss = 2 * eh.RegressionHead(loss_reduction=SUM).loss(labels, logits) + tf.reduce_mean(
            logits**2
        )
        return eh.EstimatorSpec(mode, loss=loss, train_op=eh.TowerOptimizer(sgd()).minimize(loss))

    assert_close(run(replicated(model_fn), UNEVEN), run(model_fn, UNEVEN))


def test_sparse_gradients_stay_sparse():
    model_fn = with_head(lambda x: tf.gather(v1.get_variable("table", [9]), tf.cast(x, tf.int32)))
    with graphs.new_graph() as graph:
        replicated(model_fn)(*tf.nest.map_structure(tf.constant, A[0]), TRAIN)
    updates = [
        op.type for op in graph.get_operations() if "Apply" in op.type or "Scatter" in op.type
    ]
    assert updates == ["ResourceScatterAdd"]


@pytest.mark.tf_keras
def test_batch_norm_updates_once_from_the_first_shard():
    model_fn = with_head(lambda x: layers.BatchNormalization(momentum=0.5)(x, training=True))
    values = run(replicated(model_fn), [({"x": column(0, 2, 10, 12)}, column(0, 0, 0, 0))])
    assert [value for name, value in values.items() if "moving_mean" in name] == [0.5]


@pytest.mark.tf_keras
@pytest.mark.parametrize("seed", [None, 1])
def test_dropout_differs_between_towers(seed):
    def model_fn(features):
        return eh.EstimatorSpec(PREDICT, layers.Dropout(0.5, seed=seed)(features, training=True))

    with graphs.new_graph():
        spec = replicated(model_fn, 3)(tf.ones([3, 64]), None, PREDICT)
        with graphs.session() as session:
            assert len({row.tobytes() for row in session.run(spec.predictions)}) == 3


def test_summaries_hooks_and_the_scaffold_appear_once():
    def model_fn(features, labels, mode, params, config):
        assert (params, config) == ("params", "config")
        hooks = [v1.train.SessionRunHook()]
        return with_head(scaled)(features, labels, mode)._replace(training_hooks=hooks)

    with graphs.new_graph():
        spec = replicated(model_fn)(
            *tf.nest.map_structure(tf.constant, A[0]), TRAIN, "params", "config"
        )
        with graphs.session() as session:
            summary = v1.Summary.FromString(session.run(v1.summary.merge_all()))
    assert [(value.tag, value.simple_value) for value in summary.value] == [("loss", 20)]
    assert len(spec.training_hooks) == 1


def evaluating(metric):
    def model_fn(features, labels, mode):
        loss = eh.RegressionHead().loss(labels, features["x"])
        return eh.EstimatorSpec(mode, loss=loss, eval_metric_ops={"m": metric(features["x"], loss)})

    return replicated(model_fn)


def test_a_mean_of_a_heads_loss_is_the_whole_batchs():
    assert_close(run(evaluating(lambda x, loss: v1.metrics.mean(loss)), UNEVEN, EVAL)["m"], 14 / 3)


def test_a_metric_that_is_no_sum_is_refused():
    def largest(x, loss):
        state = v1.get_variable(
            "top", initializer=0.0, trainable=False, collections=["local_variables"]
        )
        return state.read_value(), state.assign(tf.maximum(state, tf.reduce_max(x)))

    with pytest.raises(ValueError, match="must be sums"):
        run(evaluating(largest), UNEVEN, EVAL)


@pytest.mark.parametrize("rows", [1, 6])
def test_an_export_serves_any_batch_on_one_device(rows, tmp_path):
    def model_fn(features, labels, mode):
        logits = tf.function(tf.negative)(features["x"] * v1.get_variable("w", initializer=-1.0))
        head = eh.MultiClassHead(3, label_vocabulary=["a", "b", "c"])
        return head.create_estimator_spec(
            features, mode, logits, labels, lambda: v1.train.GradientDescentOptimizer(0.0)
        )

    x = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    data = graphs.batches({"x": x}, np.array(["a"] * rows), repeat=False)
    model = graphs.estimator(replicated(model_fn), tmp_path).train(data)
    assert [row["class_ids"][0] for row in model.predict(data)] == list(x.argmax(1))
    parse = eh.export.build_parsing_serving_input_receiver_fn(
        {"x": tf.io.FixedLenFeature([3], tf.float32)}
    )
    with serving_rules.served(model.export_saved_model(str(tmp_path), parse)) as served:
        outputs = served.check({"examples": serving_rules.examples(x=x)})["serving_default"]
        assert served.method() == "classify"
    scores = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_close(
        outputs, {"scores": scores, "classes": np.array([[b"a", b"b", b"c"]] * rows, object)}
    )
