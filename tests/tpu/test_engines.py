"""The contract of docs/tpu.md on each engine, beside NumPy's arithmetic for the same shards."""

import functools
import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.tpu.graph import _control_flow_version
from tests import gpu
from tests.graphs import assert_close, v1
from tests.runner.programs import Record, variables
from tests.stacks import child_environment
from tests.tpu import programs
from tests.tpu.programs import X, Y, descend, hand_written, input_fn, with_a_head

pytestmark = pytest.mark.filterwarnings("error:TPUEstimator")
PIPELINES = eh.tpu.InputPipelineConfig


@pytest.fixture
def estimator(engine):
    return functools.partial(programs.estimator, engine=engine)


def weights(job):
    return job.get_variable_value("w")


@pytest.mark.tf_keras
@pytest.mark.parametrize(
    ("model_fn", "shards", "clip", "options"),
    [
        (hand_written(), 1, None, {}),
        (hand_written(clip=0.5), 4, 0.5, {}),
        (hand_written(optimizer=programs.AssigningOptimizer), 2, None, {}),
        (with_a_head(), 2, None, {}),
        (hand_written(clip=0.5), 2, 0.5, {"jit_compile": True}),
    ],
    ids=["one shard", "clipped", "assigning", "head", "xla"],
)
def test_variables_are_numpys_and_max_steps_is_met(
    estimator, tmp_path, model_fn, shards, clip, options
):
    seen = []
    job = estimator(model_fn, tmp_path, shards, **options)
    job.train(input_fn, [AfterEachCall(seen)], max_steps=7)
    assert seen == [3, 6, 7]
    assert_close(weights(job), descend(range(7), shards, clip))


class AfterEachCall(v1.train.SessionRunHook):
    def __init__(self, steps):
        self._steps = steps

    def after_run(self, run_context, run_values):
        self._steps.append(run_context.session.run(v1.train.get_global_step()))


def test_a_checkpoint_moves_between_shard_counts_and_no_shards(estimator, tmp_path):
    for shards in (2, None, 4):
        job = estimator(hand_written(), tmp_path, shards).train(input_fn, steps=2)
    assert job.get_variable_value("global_step") == 6
    assert_close(weights(job), descend([0, 1] * 3))


@pytest.mark.estimator
def test_a_checkpoint_moves_to_and_from_tensorflow_2_15(estimator, tmp_path):
    real = v1.estimator.tpu
    theirs = real.TPUEstimator(
        hand_written(), str(tmp_path), real.RunConfig(), use_tpu=False, train_batch_size=8
    )
    ours = estimator(hand_written(), tmp_path)
    for job in (theirs, ours, theirs):
        job.train(input_fn, steps=2)
    assert_close(weights(ours), descend([0, 1] * 3))


SIGNALLED_INSIDE_A_LOOP = """
import os, sys, tensorflow as tf
from tests.tpu import programs

directory, engine, number, every = sys.argv[1:]

def kill(x):
    if (x == programs.X[32:40]).all():
        os.kill(os.getpid(), int(number))

host_call = lambda x, _: (lambda x: tf.numpy_function(kill, [x], []), [x])
model_fn = programs.hand_written(host_call=host_call)
config = {"save_checkpoints_steps": int(every)}
job = programs.estimator(model_fn, directory, config=config, engine=engine)
job.train(programs.input_fn, max_steps=7)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "every", "saved"), [(signal.SIGKILL, 3, 3), (signal.SIGTERM, 100, 6)]
)
def test_a_job_that_is_ended_in_its_fifth_step_resumes(engine, tmp_path, number, every, saved):
    arguments = map(str, [tmp_path, engine, int(number), every])
    command = [sys.executable, "-c", SIGNALLED_INSIDE_A_LOOP, *arguments]
    assert subprocess.run(command, env=child_environment()).returncode == -number
    job = programs.estimator(hand_written(), tmp_path, engine=engine).train(input_fn, max_steps=7)
    assert_close(weights(job), descend([*range(saved), *range(7 - saved)]))


@pytest.mark.parametrize(
    ("pipeline", "calls", "shard_size", "rows"),
    [
        (PIPELINES.PER_HOST_V1, [(8, 0, 1)], 4, programs.rows_in_turn),
        (PIPELINES.PER_HOST_V2, [(4, 0, 1)], 4, programs.rows_in_turn),
        (
            PIPELINES.PER_SHARD_V1,
            [(4, 0, 2), (4, 1, 2)],
            4,
            lambda s, _: [np.arange(4) + 4 * s] * 2,
        ),
        (PIPELINES.BROADCAST, [(8, 0, 1)], 8, lambda s, _: [np.arange(8) + 8 * s] * 2),
    ],
)
def test_input_pipelines(estimator, tmp_path, pipeline, calls, shard_size, rows):
    seen, shapes = [], []

    def counting_input_fn(params):
        seen.append((params["batch_size"], *params["context"].current_input_fn_deployment()[1:3]))
        return input_fn(params)

    def model_fn(features, labels, mode, params):
        shapes.append((params["batch_size"], features["x"].shape))
        return hand_written(clip=0.5)(features, labels, mode, params)

    job = estimator(model_fn, tmp_path, tpu={"per_host_input_for_training": pipeline})
    job.train(counting_input_fn, steps=4)
    assert (seen, shapes) == (calls, [(shard_size, [shard_size, 2])])
    assert_close(weights(job), descend(range(4), clip=0.5, rows=rows))

    def eleven_rows(params):
        return tf.data.Dataset.from_tensor_slices({"x": X[:11]}).batch(params["batch_size"])

    assert_close([row["y"] for row in job.predict(eleven_rows)], X[:11] @ weights(job))


@pytest.mark.tf_keras
def test_the_host_gets_joined_tensors(estimator, tmp_path):
    hosted = []

    def metrics(x):
        largest = tf.keras.metrics.Mean()
        largest.update_state(tf.reduce_max(x))
        return {"mean": v1.metrics.mean(x), "largest": largest}

    model_fn = hand_written(
        host_call=lambda x, _: (lambda x: tf.numpy_function(hosted.append, [x], []), {"x": x}),
        eval_metrics=lambda x, _: (metrics, [x]),
    )
    job = estimator(model_fn, tmp_path).train(input_fn, steps=4)
    assert_close(np.concatenate(hosted), X[:32])
    expected = {
        "mean": X[:16].mean(),
        "largest": X[:16].reshape(2, -1).max(1).mean(),
        "loss": np.mean((X[:16] @ weights(job) - Y[:16]) ** 2),
        "global_step": 4,
    }
    assert_close(job.evaluate(input_fn, 2), expected)
    hosted.clear()
    sparing = {"experimental_host_call_every_n_steps": 2}
    estimator(model_fn, tmp_path, iterations=4, tpu=sparing).train(input_fn, steps=4)
    assert_close(hosted, [X[:8], X[16:24]])


def test_a_head_evaluates_and_exports_as_without_shards(estimator, tmp_path):
    job = estimator(with_a_head(), tmp_path).train(input_fn, steps=2)
    plain = estimator(with_a_head(), tmp_path, None)
    assert_close(job.evaluate(input_fn, 3), plain.evaluate(input_fn, 3))
    receive = eh.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None, 2])})
    served = eh.contrib.predictor.from_saved_model(
        job.export_saved_model(tmp_path, receive), "predict"
    )
    assert_close(served({"x": X[:3]})["predictions"], X[:3] @ weights(job))


def test_a_scaffold_fn_sets_the_first_weights(estimator, tmp_path):
    def scaffold_fn():
        (w,) = v1.trainable_variables()
        assign = w.assign([[2.0], [3.0]])
        return v1.train.Scaffold(init_fn=lambda _, session: session.run(assign))

    job = estimator(hand_written(scaffold_fn=lambda *_: scaffold_fn), tmp_path)
    with pytest.warns(RuntimeWarning, match="UNTRAINED"):
        assert_close(job.evaluate(input_fn, 1)["loss"], np.mean((X[:8] @ [[2], [3]] - Y[:8]) ** 2))


def test_the_steps_before_the_end_of_the_input_are_saved(estimator, tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(tf.get_logger(), "warning", lambda text, *_: logged.append(text))
    job = estimator(hand_written(), tmp_path, iterations=100)
    job.train(lambda params: input_fn(params).take(0))
    job.train(lambda params: input_fn(params).take(5))
    assert logged == ["Training ran no step. Is the input empty?"]
    assert job.get_variable_value("global_step") == 5
    assert_close(weights(job), descend(range(5)))


def test_a_nan_inside_a_loop_is_not_saved(estimator, tmp_path):
    def model_fn(features, labels, mode, params):
        spec = hand_written()(features, labels, mode, params)
        # Only the second shard's loss is NaN, at the fifth step, and no weight ever is.
        is_hit = tf.reduce_any(tf.equal(features["x"], X[37]))
        return spec._replace(loss=spec.loss + tf.where(is_hit, np.nan, 0.0))

    job = estimator(model_fn, tmp_path, config={"save_checkpoints_steps": 3})
    with pytest.raises(v1.train.NanLossDuringTrainingError), pytest.warns(match="no mean"):
        job.train(input_fn, steps=6)
    assert job.get_variable_value("global_step") == 3


def test_a_loop_may_be_given_as_a_time(estimator, tmp_path):
    seen = []
    job = estimator(hand_written(), tmp_path, iterations="1h")
    job.train(input_fn, [AfterEachCall(seen)], steps=9)
    assert seen == [1, 9]


def test_sums_in_the_forward_pass_have_gradients(estimator, tmp_path):
    def model_fn(features, labels, mode, params):
        y = programs.line(features)
        total = (
            v1.tpu.cross_replica_sum(tf.reduce_sum(y)) if params["use_tpu"] else tf.reduce_sum(y)
        )
        logits = eh.whole_batch(y - total / 8)
        optimizer = v1.train.GradientDescentOptimizer(0.1)
        head = eh.RegressionHead()
        return head.create_tpu_estimator_spec(
            {}, mode, logits**2, eh.whole_batch(labels), optimizer
        )

    sharded, plain = (estimator(model_fn, tmp_path / str(n), n) for n in (4, None))
    assert_close(*(weights(job.train(input_fn, steps=3)) for job in (sharded, plain)))


@pytest.mark.tf_keras
def test_layers_keep_the_first_shards_state_and_a_seed_repeats(estimator, tmp_path):
    def model_fn(features, labels, mode):
        layers = tf.keras.layers
        x = layers.BatchNormalization(momentum=0.5, name="norm")(features["x"], training=True)
        y = layers.Dense(1)(layers.Dropout(0.5)(x, training=True))
        head = eh.RegressionHead()
        return head.create_tpu_estimator_spec({}, mode, y, labels, tf.keras.optimizers.Adam())

    jobs = [estimator(model_fn, tmp_path / name, config={"tf_random_seed": 1}) for name in "ab"]
    first, second = (variables(job.train(input_fn, steps=4)) for job in jobs)
    assert_close(first, second)
    means = X[:32].reshape(4, 2, 4, 2)[:, 0].mean(1)
    assert_close(first["norm/moving_mean"], 0.5 ** np.arange(4, 0, -1) @ means)


@pytest.mark.tf_keras
@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.uniform([4, 50], seed=1),
        lambda: tf.keras.layers.Dropout(0.5, seed=1)(tf.ones([4, 50]), training=True),
    ],
    ids=["op", "layer"],
)
def test_each_shard_and_batch_has_its_own_noise(estimator, tmp_path, draw):
    job = estimator(lambda features, mode: eh.TPUEstimatorSpec(mode, {"noise": draw()}), tmp_path)
    with pytest.warns(RuntimeWarning, match="UNTRAINED"):
        rows = list(itertools.islice(job.predict(lambda params: input_fn(params).take(2)), 99))
    assert len({row["noise"].tobytes() for row in rows}) == len(rows) == 16


def test_ops_with_one_seed_draw_the_same(estimator, tmp_path):
    def model_fn(features, mode):
        x, y = (tf.random.uniform([4], seed=1) for _ in range(2))
        return eh.TPUEstimatorSpec(mode, {"x": x, "y": y, "z": tf.random.uniform([4], seed=2)})

    with pytest.warns(RuntimeWarning, match="UNTRAINED"):
        row = next(estimator(model_fn, tmp_path).predict(input_fn))
    assert row["x"] == row["y"] != row["z"]


def test_a_batch_is_split_along_its_batch_axis(estimator, tmp_path):
    def time_major(params):
        return input_fn(params).map(lambda x, y: ({"x": tf.transpose(x["x"])}, y))

    def model_fn(features, labels, mode, params):
        return hand_written(clip=0.5)({"x": tf.transpose(features["x"])}, labels, mode, params)

    job = estimator(model_fn, tmp_path, batch_axis=({"x": 1}, 0)).train(time_major, steps=2)
    assert_close(weights(job), descend(range(2), clip=0.5))
    rows = job.predict(lambda params: tf.data.Dataset.from_tensors({"x": X[:5].T}))
    assert_close([row["y"] for row in rows], X[:5] @ weights(job))


def trained_both_ways(estimator, tmp_path, loss_and_step, hooks=(), v2=True):
    """The variables after six steps in two shards, and after the same without shards."""

    def model_fn(features, labels, mode, params):
        sgd = v1.train.GradientDescentOptimizer(0.1)
        optimizer = v1.tpu.CrossShardOptimizer(sgd) if params["use_tpu"] else sgd
        loss, train_op = loss_and_step(features, labels, optimizer)
        with tf.control_dependencies([train_op]):
            counted = v1.train.get_global_step().assign_add(1)
        return eh.TPUEstimatorSpec(mode, loss=loss, train_op=counted)

    config = {"session_config": v1.ConfigProto(operation_timeout_in_ms=60_000)}
    with _control_flow_version(v2):
        jobs = [estimator(model_fn, tmp_path / str(n), n, config=config) for n in (2, None)]
        return [variables(job.train(input_fn, hooks, steps=6)) for job in jobs]


def squared_error(y, labels):
    return tf.reduce_mean((y - labels) ** 2)


def with_a_loop(features, labels, optimizer):
    loss = squared_error(tf.map_fn(tf.tanh, programs.line(features)), labels)
    return loss, optimizer.minimize(loss)


def counter():
    return v1.get_variable("count", initializer=0.0, trainable=False, use_resource=True)


def with_a_write_in_a_branch(features, labels, optimizer):
    count = counter()
    scale = tf.cond(count < 4, lambda: count.assign_add(1.0) + 0, lambda: count + 0)
    loss = squared_error(programs.line(features) / scale, labels)
    return loss, optimizer.minimize(loss)


def with_two_steps_in_turn(features, labels, optimizer):
    first = optimizer.minimize(squared_error(programs.line(features), labels))
    with tf.control_dependencies([first]):
        y = features["x"] @ v1.trainable_variables()[0].read_value()
    loss = squared_error(y, -labels)
    return loss, optimizer.minimize(loss)


def stepping_in_a_branch(features, labels, optimizer, is_due=None):
    loss = squared_error(programs.line(features), labels)
    pairs = optimizer.compute_gradients(loss)
    is_due = tf.equal(counter().assign_add(1) % 2, 0) if is_due is None else is_due(loss)
    return loss, tf.cond(is_due, lambda: optimizer.apply_gradients(pairs), tf.no_op)


@pytest.mark.parametrize(
    ("loss_and_step", "v2"),
    [
        (with_a_loop, False),
        (with_a_loop, True),
        (with_a_write_in_a_branch, False),
        (with_a_write_in_a_branch, True),
        (with_two_steps_in_turn, True),
        (stepping_in_a_branch, False),
    ],
)
@pytest.mark.sweep
def test_loops_branches_and_writes_give_what_they_do_without_shards(
    estimator, tmp_path, loss_and_step, v2
):
    assert_close(*trained_both_ways(estimator, tmp_path, loss_and_step, v2=v2))


def test_a_hook_can_feed_a_default(estimator, tmp_path):
    def scaled(features, labels, optimizer):
        scale = v1.placeholder_with_default(0.0, [], "scale")
        loss = scale * squared_error(programs.line(features), labels)
        return loss, optimizer.minimize(loss)

    sharded, plain = trained_both_ways(
        estimator, tmp_path, scaled, [v1.train.FeedFnHook(lambda: {"scale:0": 1})]
    )
    assert_close(sharded, plain)
    assert (plain["w"] != 1).all()


@pytest.mark.tf_keras
@pytest.mark.slow
def test_a_recurrent_layer_with_dropout_trains(estimator, tmp_path):
    def model_fn(features, labels, mode):
        layer = tf.keras.layers.GRU(
            1, dropout=1e-9, kernel_initializer="ones", recurrent_initializer="ones"
        )
        y = layer(features["x"][..., None], training=True)
        return eh.RegressionHead().create_tpu_estimator_spec(
            {}, mode, y, labels, tf.keras.optimizers.SGD(0.5)
        )

    jobs = [estimator(model_fn, tmp_path / str(n), n).train(input_fn, steps=4) for n in (2, None)]
    assert_close(*({k: v for k, v in variables(job).items() if "seed" not in k} for job in jobs))


def accumulating_its_own_gradients(features, labels, optimizer):
    loss = squared_error(programs.line(features), labels)
    ((gradient, w),) = optimizer.compute_gradients(loss)
    total = v1.get_variable("total", initializer=tf.zeros([2, 1]), trainable=False)
    return loss, optimizer.apply_gradients([(total.assign_add(gradient), w)])


@pytest.mark.parametrize(
    ("loss_and_step", "message"),
    [
        (accumulating_its_own_gradients, "'total', which would hold the first shard's rows only"),
        (lambda *given: stepping_in_a_branch(*given, lambda loss: loss > 1), "only some of them"),
    ],
)
def test_shards_that_would_part_ways_are_refused(estimator, tmp_path, loss_and_step, message):
    with pytest.raises(ValueError, match=message):
        trained_both_ways(estimator, tmp_path, loss_and_step, v2=False)


def unsynced(features, labels, mode, params):
    return hand_written()(features, labels, mode, params | {"use_tpu": False})


def test_the_session_engine_refuses_a_sum_inside_a_function(tmp_path):
    def model_fn(features, labels, mode, params):
        return tf.function(v1.tpu.cross_replica_sum)(features["x"])

    with pytest.raises(ValueError, match=r'exchange values inside a tf.function.*engine="jax"'):
        programs.estimator(model_fn, tmp_path).train(input_fn, steps=1)


@pytest.mark.parametrize(
    ("model_fn", "options", "message"),
    [
        (unsynced, {}, r"only the first shard's rows would train \['w'\].*CrossShardOptimizer"),
        (hand_written(host_call=lambda _, y: (abs, [y])), {}, "host_call are joined along axis 0"),
        (
            hand_written(host_call=lambda x, y: (lambda _: y, [x])),
            {},
            "uses a tensor of the model_fn",
        ),
        (hand_written(), {"size": 7}, "multiple of the 2 shards, got 7"),
        (hand_written(), {"size": None}, "needs train_batch_size"),
        (hand_written(), {"iterations": "fast"}, "iterations_per_loop must be"),
        (hand_written(), {"tpu": {"num_cores_per_replica": 2}}, "num_cores_per_replica is not"),
        (hand_written(), {"embedding_config_spec": "tables"}, "embedding_config_spec is not"),
    ],
)
def test_what_cannot_be_honoured_is_refused(estimator, tmp_path, model_fn, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(model_fn, tmp_path, **options).train(input_fn, steps=1)


def test_a_batch_of_unknown_size_is_refused(estimator, tmp_path):
    with pytest.raises(ValueError, match=r"fixed shapes, got .*None, 2.*drop_remainder=True"):
        estimator(hand_written(), tmp_path).train(lambda params: input_fn(params).rebatch(5))


def test_hooks_and_summaries_cannot_reach_into_a_shard(estimator, tmp_path):
    def hooks(x, loss):
        v1.summary.scalar("inside", loss)
        return [Record(loss, [])]

    with (
        pytest.raises(ValueError, match=r"a hook cannot fetch.*host_call"),
        pytest.warns(match="'inside'.*host_call"),
    ):
        estimator(hand_written(training_hooks=hooks), tmp_path).train(input_fn, steps=1)


class Built(Exception):
    pass


class StopBeforeTheSession(v1.train.SessionRunHook):
    def begin(self):
        raise Built(v1.get_default_graph())


@gpu.needs_gpu_kernels
def test_eight_gpus_each_get_a_shard_that_they_can_run(tmp_path, monkeypatch):
    names = [f"/device:GPU:{index}" for index in range(8)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: names)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda device: None)
    with pytest.warns(RuntimeWarning, match=r"has 8 GPUs, so the shards for \['/device:GPU:8'\]"):
        eh.TPUEstimator(with_a_head(), tmp_path, devices=["gpu:7", "gpu:8"])
    job = eh.TPUEstimator(with_a_head(), tmp_path, train_batch_size=16, devices=names)
    with pytest.raises(Built) as built:
        job.train(input_fn, [StopBeforeTheSession()], steps=1)
    everything = built.value.args[0].get_operations()
    (loop,) = (op for op in everything if op.type == "While")
    ops = [op for body in gpu.graph_internals.called_graphs(loop) for op in body.get_operations()]
    assert {op.device for op in everything if op.type == "VarHandleOp"} == {names[0]}
    assert {op.device for op in ops if op.type == "MatMul"} == set(names)
    assert {op.device for op in ops if op.type == "IteratorGetNext"} == {"/device:CPU:0"}
    assert gpu.without_a_kernel(op for op in ops if "GPU" in op.device) == []
    writes = [op for op in ops if eh.graphs.written_handles(op)]
    assert {op.device for op in writes} == {names[0]}


@pytest.mark.slow
def test_a_whole_job_with_two_heads_and_a_warm_start(estimator, tmp_path):
    head = eh.MultiHead([eh.RegressionHead(name="size"), eh.BinaryClassHead(name="sign")])

    def model_fn(features, labels, mode, params):
        y = programs.line(features)
        labels = None if labels is None else {"size": labels, "sign": labels > 0}
        optimizer = v1.train.AdamOptimizer(params.rate)
        return head.create_tpu_estimator_spec({}, mode, {"size": y, "sign": y}, labels, optimizer)

    def data(params):
        return input_fn({"batch_size": params.batch_size})

    start = estimator(hand_written(), tmp_path / "start").train(input_fn, steps=1).model_dir
    options = {"params": eh.contrib.training.HParams(rate=0.1), "warm_start_from": start}
    receive = eh.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None, 2])})
    results = []
    for shards in (2, None):
        config = {"save_checkpoints_steps": 3}
        job = estimator(model_fn, tmp_path / str(shards), shards, config=config, **options)
        stop = eh.early_stopping.stop_if_lower_hook(
            job, "loss", 1e9, run_every_secs=None, run_every_steps=6
        )
        evaluation = eh.EvalSpec(
            data, 2, exporters=eh.BestExporter("best", receive), throttle_secs=0
        )
        results.append(eh.train_and_evaluate(job, eh.TrainSpec(data, 8), evaluation)[0])
        assert list((tmp_path / str(shards)).glob("export/best/*/saved_model.pb"))
        assert job.train(data, [stop], steps=60).get_variable_value("global_step") < 20
    assert_close(*results)


@pytest.mark.tf_keras
@pytest.mark.parametrize("pipeline", [PIPELINES.PER_HOST_V1, PIPELINES.PER_HOST_V2])
def test_no_write_runs_outside_a_step(estimator, tmp_path, pipeline):
    """Neither as a loop ends, nor when the input ends between two shards' batches."""

    def model_fn(features, labels, mode):
        head, adam = eh.RegressionHead(loss_reduction="sum"), tf.keras.optimizers.Adam(0.1)
        return head.create_tpu_estimator_spec({}, mode, programs.line(features), labels, adam)

    def four_and_a_half_steps(params):
        return input_fn(params).take(36 // params["batch_size"])

    tpu = {"per_host_input_for_training": pipeline}
    jobs = [estimator(model_fn, tmp_path / str(n), n, 1, tpu=tpu) for n in (2, None)]
    sharded, plain = (variables(job.train(four_and_a_half_steps)) for job in jobs)
    assert [value for name, value in sharded.items() if "iter" in name] == [4]
    assert_close(sharded, plain)


PENALTIES = {
    "sum": lambda y, size: 0.1 * tf.reduce_sum(y**2),
    "mean": lambda y, size: 0.1 * tf.reduce_mean(y**2),
    "sum over the size": lambda y, size: 0.1 * tf.reduce_sum(y**2) / size,
    "norm": lambda y, size: 0.1 * tf.norm(y),
    "largest": lambda y, size: 0.1 * tf.reduce_max(y),
    "variance": lambda y, size: 0.1 * tf.math.reduce_variance(y),
    "joined": lambda y, size: 0.1 * tf.reduce_sum(eh.whole_batch(y) ** 2),
}
FOUR = np.float32([[1], [2], [3], [4]])


def four_rows(params):
    return tf.data.Dataset.from_tensors(({"x": FOUR}, FOUR))


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.sweep
def test_a_penalty_on_the_rows_is_the_whole_batchs(estimator, tmp_path, name):
    def model_fn(features, labels, mode, params):
        y = features["x"] * v1.get_variable("w", [], initializer=v1.ones_initializer)
        sgd, penalty = v1.train.GradientDescentOptimizer(0.1), PENALTIES[name]
        return eh.RegressionHead().create_tpu_estimator_spec(
            {}, mode, y, labels, sgd, regularization_losses=[penalty(y, params["batch_size"])]
        )

    w = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        penalty = PENALTIES[name](w * FOUR, 4)
    w.assign_sub(0.1 * tape.gradient(penalty, w))  # The head's own loss is 0.
    job = estimator(model_fn, tmp_path, size=4).train(four_rows)
    assert_close(weights(job), w)
    assert_close(job.evaluate(four_rows)["regularization_loss"], PENALTIES[name](w * FOUR, 4))


@pytest.mark.keras_3
@pytest.mark.parametrize(("shards", "expected"), [(1, 1.814), (2, 0.998)])
def test_shards_add_up_the_gradients_of_an_id_before_the_optimizer_squares_them(
    estimator, tmp_path, shards, expected
):
    def model_fn(features, labels, mode):
        table = v1.get_variable("w", [2, 1], initializer=v1.zeros_initializer)
        y = tf.gather(table, tf.zeros(features["x"].shape[:1], tf.int32))
        adagrad = tf.keras.optimizers.Adagrad(1.0)
        return eh.RegressionHead().create_tpu_estimator_spec({}, mode, y, labels, adagrad)

    job = estimator(model_fn, tmp_path, shards, size=4).train(four_rows)
    assert_close(weights(job), [[expected], [0]], 1e-3)


@pytest.mark.tf_keras
@pytest.mark.parametrize(
    "optimizer", [lambda: v1.train.AdagradOptimizer(0.1), lambda: tf.keras.optimizers.Adam(0.1)]
)
def test_one_shard_trains_a_table_as_no_shards_do(estimator, tmp_path, optimizer):
    def model_fn(features, labels, mode):
        table = v1.get_variable("w", [3, 1], initializer=v1.ones_initializer)
        y = tf.gather(table, tf.cast(features["x"][:, 0] > 0, tf.int32))
        return eh.RegressionHead().create_tpu_estimator_spec({}, mode, y, labels, optimizer)

    jobs = [estimator(model_fn, tmp_path / str(n), n).train(input_fn, steps=3) for n in (1, None)]
    assert_close(*map(variables, jobs))


def recurrent(y):
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    return tf.keras.layers.LSTM(1, **ones)(tf.stack([y, -y, y], 1))


DIFFERENTIATED = {
    "cond": lambda y: tf.cond(v1.train.get_global_step() < 2, lambda: tf.tanh(y), lambda: y * y),
    "scan": lambda y: tf.scan(lambda total, row: tf.tanh(total + row), tf.stack([y, y, y]))[-1],
    "map_fn": lambda y: tf.map_fn(tf.tanh, y),
    "lstm": recurrent,
    "slice": lambda y: tf.slice(tf.concat([y, y * y], 1), [0, 1], [-1, 1]),
}


@pytest.mark.tf_keras
@pytest.mark.parametrize("name", DIFFERENTIATED)
@pytest.mark.parametrize(
    ("engine", "options"),
    [pytest.param("jax", {}, marks=pytest.mark.jax), ("session", {"jit_compile": True})],
)
@pytest.mark.sweep
def test_branches_and_loops_compile_with_their_gradients(engine, tmp_path, options, name):
    def model_fn(features, labels, mode):
        y, sgd = DIFFERENTIATED[name](programs.line(features)), tf.keras.optimizers.SGD(0.1)
        return eh.RegressionHead().create_tpu_estimator_spec({}, mode, y, labels, sgd)

    seeded = {"tf_random_seed": 1}
    sharded = programs.estimator(
        model_fn, tmp_path / "sharded", engine=engine, config=seeded, **options
    )
    plain = programs.estimator(model_fn, tmp_path / "plain", None, config=seeded)
    assert_close(*(variables(job.train(input_fn, steps=4)) for job in (sharded, plain)))


class HalveTheWeights(v1.train.SessionRunHook):
    def begin(self):
        (w,) = v1.trainable_variables()
        self._halve, self.seen = w.assign(w / 2), []

    def after_run(self, run_context, run_values):
        self.seen.append(run_context.session.make_callable("w/Read/ReadVariableOp:0")())
        run_context.session.run(self._halve)


def test_hooks_read_and_write_variables_between_loops(estimator, tmp_path):
    model_fn = with_a_head(lambda: v1.train.GradientDescentOptimizer(0.1))
    job = estimator(model_fn, tmp_path, iterations=2).train(
        input_fn, [hook := HalveTheWeights()], 4
    )
    w, seen = np.ones((2, 1)), []
    for step, (x, y) in enumerate(zip(np.split(X[:32], 4), np.split(Y[:32], 4), strict=True)):
        w = w - 0.1 * 2 * x.T @ (x @ w - y) / 8
        seen, w = ([*seen, w], w / 2) if step % 2 else (seen, w)
    assert_close(hook.seen, seen)
    assert_close(weights(job), w)


def test_the_position_of_the_input_is_that_of_the_last_step(estimator, tmp_path):
    job = estimator(hand_written(), tmp_path, iterations=4)
    for _ in range(2):
        job.train(input_fn, [eh.CheckpointInputPipelineHook(job)], steps=5)
    assert_close(weights(job), descend(range(10)))


def test_an_input_may_be_tensors_and_have_features_that_no_shard_uses(estimator, tmp_path):
    def tensors(params):
        features, labels = v1.data.make_one_shot_iterator(input_fn(params)).get_next()
        return {**features, "id": tf.as_string(labels)}, labels

    job = estimator(hand_written(), tmp_path).train(tensors, steps=4)
    assert_close(weights(job), descend(range(4)))
    assert_close(job.evaluate(tensors, 2)["loss"], np.mean((X[:16] @ weights(job) - Y[:16]) ** 2))


@pytest.mark.no_estimator
def test_a_host_call_writes_contrib_summaries(estimator, tmp_path):
    summary = eh.contrib.summary

    def write(steps, losses):
        with summary.create_file_writer(str(tmp_path / "logs")).as_default():
            with summary.record_summaries_every_n_global_steps(2, steps[0]):
                summary.scalar("loss", tf.reduce_mean(losses), step=steps[0])
            return summary.all_summary_ops()

    def model_fn(features, labels, mode, params):
        step = tf.reshape(v1.train.get_global_step(), [1])
        with tf.control_dependencies([step]):
            spec = hand_written()(features, labels, mode, params)
        return spec._replace(host_call=(write, [step, spec.loss[None]]))

    estimator(model_fn, tmp_path).train(input_fn, steps=5)
    (file,) = (tmp_path / "logs").iterdir()
    events = [event for event in v1.train.summary_iterator(str(file)) if event.summary.value]
    expected = {
        step: np.mean((X[rows] @ descend(range(step)) - Y[rows]) ** 2)
        for step in (0, 2, 4)
        for rows in programs.rows_in_turn(step, 1)
    }
    assert_close({event.step: event.summary.value[0].simple_value for event in events}, expected)


def test_a_synchronized_batch_norm_sees_the_whole_batch(estimator, tmp_path):
    def model_fn(features, labels, mode):
        norm = tf.keras.layers.BatchNormalization(synchronized=True, name="norm")
        y, sgd = (
            norm(programs.line(features), training=True),
            v1.train.GradientDescentOptimizer(0.1),
        )
        return eh.RegressionHead().create_tpu_estimator_spec({}, mode, y, labels, sgd)

    jobs = [estimator(model_fn, tmp_path / str(shards), shards) for shards in (2, None)]
    assert_close(*(variables(job.train(input_fn, steps=3)) for job in jobs))


def test_a_model_that_is_given_a_feature_which_it_ignores_still_writes_its_state(engine, tmp_path):
    class Normalizing(tf.keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = tf.keras.layers.BatchNormalization(momentum=0.0)

        def call(self, features):
            return self.norm(features["x"], training=True)

    def model_fn(features, labels, mode, params):
        logits = programs.line({"x": Normalizing()(features)})
        optimizer = tf.keras.optimizers.SGD()
        return eh.RegressionHead().create_tpu_estimator_spec(
            features, mode, logits, labels, optimizer
        )

    def input_fn(params):
        return programs.input_fn(params).map(lambda f, y: (f | {"ignored": 2 * y}, y))

    estimator = programs.estimator(model_fn, tmp_path, 1, engine=engine).train(input_fn, steps=1)
    (name,) = (name for name in estimator.get_variable_names() if "moving_mean" in name)
    np.testing.assert_allclose(estimator.get_variable_value(name), programs.X[:8].mean(0), 1e-5)


def test_a_hand_written_loss_that_is_no_mean_gets_a_warning(tmp_path):
    def model_fn(features, labels, mode, params):
        loss = tf.sqrt(tf.reduce_mean((programs.line(features) - labels) ** 2))
        return eh.TPUEstimatorSpec(mode, loss=loss)

    with pytest.warns(RuntimeWarning, match=r"\(Sqrt\), built at .*test_engines.py.*batch_mean"):
        programs.estimator(model_fn, tmp_path).evaluate(programs.input_fn, steps=1)


def test_so_does_a_sum_of_all_shards_over_the_size_of_one(tmp_path):
    def model_fn(features, labels, mode, params):
        errors = eh.batch_sum((programs.line(features) - labels) ** 2)
        return eh.TPUEstimatorSpec(mode, loss=errors / params["batch_size"])

    with pytest.warns(RuntimeWarning, match=r"test_engines.py.*by the size of one"):
        programs.estimator(model_fn, tmp_path).evaluate(programs.input_fn, steps=1)
