"""Heads under the real TPUEstimator: true TPU graphs, and whole jobs without a TPU."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.tpu.graph import build_tpu_graph
from estimator_heads.tpu.lint import faults
from tests import graphs
from tests.export import serving_rules
from tests.graphs import assert_close, v1
from tests.stacks import ROOT, child_environment

TRAIN = eh.ModeKeys.TRAIN
X = np.array([[1], [2], [3], [4]], np.float32)
W = np.array([1, 0, 2, 4], np.float32)
keras = tf.keras.optimizers


def sgd():
    return v1.train.GradientDescentOptimizer(0.01)


def cross_shard(reduction=v1.losses.Reduction.MEAN):
    return v1.tpu.CrossShardOptimizer(sgd(), reduction)


def stepping(optimizer):
    return lambda loss: optimizer.minimize(loss, v1.train.get_global_step())


def input_fn(params):
    rows = params["batch_size"]
    return graphs.batches({"x": X[:rows], "w": W[:rows]}, 2 * X[:rows])()


def model(training, reduction=eh.Reduction.SUM_OVER_BATCH_SIZE, layer=lambda x: x):
    def model_fn(features, labels, mode, params):
        w = v1.get_variable("w", [], initializer=v1.ones_initializer)
        return eh.RegressionHead(1, "w", reduction).create_tpu_estimator_spec(
            features,
            mode,
            layer(features["x"]) * w,
            labels,
            regularization_losses=[w * w],
            **training(),
        )

    return model_fn


TRAINING = {
    "v1": lambda: {"optimizer": sgd()},
    "cross shard": lambda: {"optimizer": cross_shard()},
    "cross shard sum": lambda: {"optimizer": cross_shard(v1.losses.Reduction.SUM)},
    "train_op_fn": lambda: {"train_op_fn": stepping(cross_shard())},
    "legacy": lambda: {"optimizer": keras.legacy.SGD(0.01)},
    "keras": lambda: {"optimizer": keras.SGD(0.01)},
}


def with_bodies(graph):
    yield from graph.get_operations()
    for function in graph._functions.values():
        yield from function.graph.get_operations()


@pytest.mark.estimator
@pytest.mark.parametrize("control_flow_v2", [False, True])
@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.sweep
def test_every_optimizer_syncs_exactly_once(name, control_flow_v2):
    graph = build_tpu_graph(model(TRAINING[name]), input_fn, TRAIN, control_flow_v2=control_flow_v2)
    assert list(faults(graph, training=True)) == []
    sums = [
        op for op in with_bodies(graph) if op.type == "CrossReplicaSum" and "_grad" not in op.name
    ]
    assert len(sums) == 3  # The loss's numerator and denominator, and the one gradient.


@pytest.mark.estimator
@pytest.mark.parametrize("control_flow_v2", [False, True])
@pytest.mark.parametrize("optimizer", ["Adam", "legacy.Adam"])
def test_slots_batch_norm_and_summaries_build(optimizer, control_flow_v2, tmp_path):
    made = (keras.legacy if "legacy" in optimizer else keras).Adam()
    norm = lambda x: tf.keras.layers.BatchNormalization()(x, training=True)  # noqa: E731
    model_fn = model(lambda: {"optimizer": made, "summary_dir": tmp_path}, layer=norm)
    graph = build_tpu_graph(model_fn, input_fn, TRAIN, control_flow_v2=control_flow_v2)
    assert list(faults(graph, training=True)) == []
    assert sum(op.type == "WriteSummary" for op in with_bodies(graph)) == 2


@pytest.mark.estimator
@pytest.mark.parametrize(
    ("training", "message"),
    [
        (lambda: {"train_op_fn": stepping(sgd())}, "must average its gradients"),
        (lambda: {"train_op_fn": stepping(cross_shard("weighted_sum"))}, "must average"),
        (lambda: {"optimizer": eh.TowerOptimizer(cross_shard())}, "must not hide"),
        (
            lambda: {"optimizer": v1.tpu.CrossShardOptimizer(sgd(), group_assignment=[[0], [1]])},
            "group_assignment",
        ),
    ],
)
def test_what_cannot_be_made_right_is_refused(training, message):
    with pytest.raises(ValueError, match=f"RegressionHead.*{message}"):
        build_tpu_graph(model(training), input_fn, TRAIN)


def run_shards(model_fn):
    """Builds two shards' graphs as a TPU would, and runs them with their sums done by hand."""
    from tensorflow.python.tpu import tpu_function

    with graphs.new_graph() as graph, tpu_function.tpu_shard_context(2):
        specs, sums = [], []
        for shard, rows in enumerate((slice(0, 2), slice(2, 4))):
            start = len(graph.get_operations())
            with v1.variable_scope(f"shard{shard}"):
                specs.append(
                    model_fn({"x": tf.constant(X[rows]), "w": W[rows]}, 2 * X[rows], TRAIN, {})
                )
            sums.append(
                [op for op in graph.get_operations()[start:] if op.type == "CrossReplicaSum"]
            )
        # No CPU kernel exists, so each sum becomes an addition of the two shards' inputs.
        definition = graph.as_graph_def()
        nodes = {node.name: node for node in definition.node}
        for pair in zip(*sums, strict=True):
            for op in pair:
                nodes[op.name].op = "AddV2"
                nodes[op.name].input[:] = [other.inputs[0].name for other in pair]
        initializers = [variable.initializer.name for variable in v1.global_variables()]
        initializers += [variable.initializer.name for variable in v1.local_variables()]
        reads = [v.read_value().name for v in v1.trainable_variables()]
        definition.node.extend(n for n in graph.as_graph_def().node if n.name not in nodes)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(definition, name="")
        session.run(initializers)
        losses, _ = session.run(([s.loss.name for s in specs], [s.train_op.name for s in specs]))
        return losses, session.run(reads)


@pytest.mark.keras_2
@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.parametrize(
    ("reduction", "denominator"), [("sum", 1), ("sum_over_batch_size", 4), ("sum_over_weights", 7)]
)
@pytest.mark.sweep
def test_shards_update_as_one_device_does(name, reduction, denominator):
    losses, weights = run_shards(model(TRAINING[name], reduction))
    error = np.sum(W * X[:, 0] ** 2) / denominator
    assert_close(losses, [error + 1] * 2)
    assert_close(weights, [1 - 0.01 * (2 - 2 * error)] * 2)


@pytest.mark.estimator
@pytest.mark.parametrize("export_to_tpu", [False, True])
def test_a_job_without_a_tpu(export_to_tpu, tmp_path):
    head = eh.MultiHead([eh.BinaryClassHead(label_vocabulary=["no", "yes"], name="a")])

    def model_fn(features, labels, mode, params):
        logits = features["x"] * v1.get_variable("w", [], initializer=v1.ones_initializer)
        return head.create_tpu_estimator_spec(
            features, mode, logits, labels, sgd, summary_dir=tmp_path / "logs"
        )

    def data(params):
        labels = head.encode_labels({"a": ["no", "no", "yes", "yes"]})
        return graphs.batches({"x": X}, labels)()

    tpu = v1.estimator.tpu
    job = tpu.TPUEstimator(
        model_fn,
        str(tmp_path),
        tpu.RunConfig(),
        use_tpu=False,
        train_batch_size=4,
        eval_batch_size=4,
        export_to_tpu=export_to_tpu,
    )
    assert job.train(data, steps=2).evaluate(data, steps=1)["auc/a"] == 1
    (events,) = (tmp_path / "logs").iterdir()
    logged = [v for event in v1.train.summary_iterator(str(events)) for v in event.summary.value]
    first = next(tf.make_ndarray(value.tensor) for value in logged if value.tag == "loss")
    assert_close(first, np.mean(np.logaddexp(0, [1, 2, -3, -4])))
    receive = eh.export.build_parsing_serving_input_receiver_fn(
        {"x": tf.io.FixedLenFeature([1], tf.float32)}
    )
    directory = job.export_saved_model(str(tmp_path), receive)
    with serving_rules.served(directory) as served:
        outputs = served.check({"examples": serving_rules.examples(x=X)})
    assert outputs["predict"]["a/classes"].tolist() == [[b"yes"]] * 4
    from tensorflow.python.saved_model import loader_impl

    tags = [set(g.meta_info_def.tags) for g in loader_impl.parse_saved_model(directory).meta_graphs]
    assert ({"serve", "tpu"} in tags) == export_to_tpu


@pytest.mark.slow
def test_the_example_job(tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/tpu_job.py",
        f"--model_dir={tmp_path}",
    ]
    output = subprocess.run(
        command, env=child_environment(), check=True, capture_output=True, text=True
    )
    assert float(output.stdout.split("accuracy: ")[1].split()[0]) > 0.9
    assert "train: no findings" in output.stdout
    assert list(tmp_path.glob("export/*/saved_model.pb"))
