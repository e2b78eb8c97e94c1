"""Each program here gives on our runner what it gives on `tf.estimator` 2.15."""

import json
import os
import tempfile
import types

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs
from tests.runner.programs import line_input, line_model, line_receiver, v1
from tests.runner.test_checkpoints import Listener
from tests.runner.test_run_config import PROPERTIES

pytestmark = [pytest.mark.estimator, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def assert_same(tmp_path):
    """Runs `program(library, directory)` on both. An error counts by its type."""
    theirs = types.SimpleNamespace(
        **{name: getattr(tf.estimator, name) for name in dir(tf.estimator) if name[0] != "_"},
        tpu=v1.estimator.tpu,
        early_stopping=tf.estimator.experimental,
        numpy_input_fn=v1.estimator.inputs.numpy_input_fn,
    )

    def check(program, may_raise=False):
        outcomes = []
        for library in (eh, theirs):
            try:
                outcomes.append(program(library, tempfile.mkdtemp(dir=tmp_path)))
            except (TypeError, ValueError) as error:
                if not may_raise:
                    raise
                outcomes.append(type(error))
        assert outcomes[1]
        assert outcomes[0] == outcomes[1]

    return check


def jobs(**counts):
    ports = iter(range(1, 99))
    return {job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in counts.items()}


def every_task(cluster, **more):
    tasks = [(job, index) for job in cluster for index in range(len(cluster[job]))]
    return [{"cluster": cluster, "task": {"type": t, "index": i}, **more} for t, i in tasks]


USUAL = jobs(chief=1, worker=2, ps=1)
TF_CONFIGS = [
    *every_task(USUAL),
    *every_task(jobs(master=1, worker=1, ps=2)),
    *every_task(jobs(chief=1, worker=2, ps=1, tensorboard=1, cache=2, evaluator=1)),
    *every_task(jobs(chief=1, evaluator=1), session_master="a", eval_session_master="b"),
    *every_task(jobs(chief=1), service={"a": 1}, model_dir="/model"),
    *every_task(jobs(master=1)),
    *every_task(jobs(chief=1, ps=0)),
    *every_task(jobs(chief=1, evaluator=1)),
    *every_task(jobs(worker=2)),
    *every_task(jobs(chief=2)),
    *every_task(jobs(chief=1, master=1)),
    *(
        {"cluster": USUAL, "task": {"type": job, "index": index}}
        for job, index in [
            ("evaluator", 12),
            ("evaluator", -1),
            ("worker", "1"),
            ("worker", 2),
            ("boss", 0),
        ]
    ),
    *({}, {"session_master": "a"}, {"eval_session_master": "b"}, {"model_dir": ""}),
    *({"cluster": USUAL}, {"cluster": {}, "task": {}}),
    *({"task": task} for task in ({"trial": "3"}, {"index": 1}, {"type": "chief", "index": 0})),
]


def settings_of(config):
    return {name: getattr(config, name) for name in [*PROPERTIES.split(), "session_config"]}


@pytest.mark.parametrize("tf_config", TF_CONFIGS, ids=range(len(TF_CONFIGS)))
def test_tf_config(assert_same, monkeypatch, tf_config):
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))

    def program(library, directory):
        own = library.RunConfig(session_config=v1.ConfigProto(), protocol="grpc+verbs")
        estimators = [
            library.Estimator(line_model, config=config.replace(model_dir="/model"))
            for config in (own, library.RunConfig())
        ]
        configs = [library.RunConfig(), *(each.config for each in estimators)]
        return [settings_of(config) for config in configs]

    assert_same(program, may_raise=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"save_checkpoints_steps": 0},
        {"save_checkpoints_steps": None},
        {"save_checkpoints_secs": None},
        {"save_checkpoints_steps": 5, "save_checkpoints_secs": None},
        {"save_checkpoints_steps": 0, "save_checkpoints_secs": 5},
        {"session_creation_timeout_secs": None, "save_summary_steps": 2.5},
        {"experimental_max_worker_delay_secs": -1, "keep_checkpoint_max": None},
        {"tf_random_seed": 1.0},
    ],
    ids=str,
)
def test_settings(assert_same, settings):
    assert_same(lambda library, _: settings_of(library.RunConfig(**settings)), True)
    assert_same(lambda library, _: settings_of(library.RunConfig().replace(**settings)), True)


@pytest.mark.parametrize("masters", [{"master": "a"}, {"evaluation_master": "b", "master": ""}])
@pytest.mark.parametrize("per_host", [True, False, 3])
def test_the_tpu_config(assert_same, masters, per_host):
    def program(library, _):
        tpu_config = library.tpu.TPUConfig(per_host_input_for_training=per_host)
        config = library.tpu.RunConfig(tpu_config, **masters).replace(tf_random_seed=1)
        return settings_of(config), repr(config.tpu_config)

    assert_same(program)


class Noting(v1.train.SessionRunHook):
    def __init__(self, name, calls):
        for method in ("begin", "after_create_session", "before_run", "after_run", "end"):
            setattr(self, method, lambda *_, method=method: calls.append(f"{name} {method}"))


@pytest.mark.parametrize("saver_is", ["the runner's", "given", "the chief's"])
def test_the_order_of_hooks_and_listeners(assert_same, saver_is):
    def program(library, directory):
        calls = (listener := Listener()).calls

        def hooks(name):
            saver = v1.train.CheckpointSaverHook(directory, save_steps=1)
            return [Noting(name, calls), *[saver] * (name == saver_is)]

        model_fn = programs.line_with(
            training_hooks=lambda _: hooks("the spec's"),
            training_chief_hooks=lambda _: hooks("the chief's"),
            evaluation_hooks=lambda _: [Noting("the spec's", calls)],
            prediction_hooks=lambda _: [Noting("the spec's", calls)],
        )
        config = library.RunConfig(directory, save_checkpoints_steps=1)
        estimator = library.Estimator(model_fn, config=config)
        estimator.train(line_input(), hooks("given"), 2, saving_listeners=[listener])
        estimator.train(line_input(1), hooks("given"), saving_listeners=[listener])
        estimator.evaluate(line_input(1), None, [Noting("given", calls)])
        list(estimator.predict(line_input(1), hooks=[Noting("given", calls)]))
        return calls

    assert_same(program)


@pytest.mark.parametrize(
    "fields",
    [
        lambda x, export: {"mode": "train", "loss": x, "train_op": tf.no_op()},
        lambda x, export: {"mode": "train", "loss": x, "train_op": [tf.no_op()]},
        lambda x, export: {"mode": "train", "loss": tf.concat([x, x], 0), "train_op": x},
        lambda x, export: {"mode": "eval", "loss": 1.0},
        lambda x, export: {"mode": "eval", "loss": x, "predictions": [x]},
        lambda x, export: {"mode": "eval", "loss": x, "eval_metric_ops": {"a": [x, x]}},
        lambda x, export: {"mode": "eval", "loss": x, "eval_metric_ops": {"a": ({"b": x}, x)}},
        lambda x, export: {"mode": "eval", "loss": x, "export_outputs": {"a": x, "b": x}},
        lambda x, export: {"mode": "eval", "loss": x, "training_hooks": [None]},
        lambda x, export: {"mode": "infer", "predictions": {}},
        lambda x, export: {"mode": "infer", "predictions": {1: x}},
        lambda x, export: {"mode": "infer", "predictions": x, "export_outputs": {}},
        lambda x, export: {"mode": "infer", "predictions": x, "export_outputs": {"a": x}},
        lambda x, export: {"mode": "infer", "predictions": x, "export_outputs": {"a": export(x)}},
    ],
)
def test_the_spec(assert_same, fields):
    def program(library, _):
        with tf.Graph().as_default():
            spec = library.EstimatorSpec(**fields(tf.ones([1]), library.export.PredictOutput))
        return [sorted(each) if isinstance(each, dict) else type(each) for each in spec]

    assert_same(program, may_raise=True)


@pytest.mark.parametrize(("steps", "name"), [(4, None), (5, "held_out")])
def test_exporters(assert_same, steps, name):
    def program(library, directory):
        calls = []

        class Own(library.Exporter):
            name = "own"

            def export(
                self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export
            ):
                paths = [
                    os.path.relpath(path, directory) for path in (export_path, checkpoint_path)
                ]
                calls.append((paths, list(eval_result), is_the_final_export))

        def compare_fn(current_eval_result, best_eval_result):
            calls.append([each["global_step"] for each in (current_eval_result, best_eval_result)])
            return current_eval_result["global_step"] == 4

        exporters = [Own(), library.BestExporter("best", line_receiver, compare_fn=compare_fn)]
        config = library.RunConfig(directory, save_checkpoints_steps=2)
        _, exports = library.train_and_evaluate(
            library.Estimator(line_model, config=config),
            library.TrainSpec(line_input(), steps),
            library.EvalSpec(line_input(), 1, name, None, exporters, throttle_secs=0),
        )
        return calls, list(map(type, exports)), len(os.listdir(f"{directory}/export/best"))

    assert_same(program)


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        ("lower", ("loss", 10.0)),
        ("higher", ("mean", 1.0, None, 6)),
        ("no_increase", ("loss", 3, None, 4)),
        ("no_decrease", ("mean", 2)),
    ],
)
def test_early_stopping(assert_same, rule, arguments):
    def model_fn(features, labels, mode):
        # The real hook skips a step if its read of the global step races with the update.
        read = v1.get_default_graph().as_graph_element(v1.train.get_global_step())
        with tf.control_dependencies([read]):
            features = {"x": tf.identity(features["x"])}
        return line_model(features, labels, mode)

    def program(library, directory):
        config = library.RunConfig(directory, save_checkpoints_steps=2)
        estimator = library.Estimator(model_fn, config=config)
        make_hook = getattr(library.early_stopping, f"stop_if_{rule}_hook")
        hook = make_hook(estimator, *arguments, run_every_secs=0)
        eval_spec = library.EvalSpec(line_input(), 1, throttle_secs=0)
        results, _ = library.train_and_evaluate(
            estimator, library.TrainSpec(line_input(), 12, [hook]), eval_spec
        )
        assert results["global_step"] < 12
        return results

    assert_same(program)


class HParams:
    """The part of `tf.contrib.training.HParams` that a TPUEstimator uses."""

    def __init__(self, **values):
        vars(self).update(values)

    def __contains__(self, name):
        return name in vars(self)

    def add_hparam(self, name, value):
        assert name not in self
        setattr(self, name, value)

    def set_hparam(self, name, value):
        assert name in self
        setattr(self, name, value)


@pytest.mark.parametrize("params", [None, {"use_tpu": True}, HParams(a=1), HParams(use_tpu=True)])
def test_a_tpu_estimators_params(assert_same, params):
    def program(library, directory):
        seen = []

        def input_fn(params):
            seen.append(params)
            return line_input(1)()

        def model_fn(features, labels, mode, params):
            seen.append(params)
            return line_model(features, labels, mode)

        sizes = {"train_batch_size": 4, "predict_batch_size": 8, "export_to_tpu": False}
        config = library.tpu.RunConfig(model_dir=directory)
        estimator = library.tpu.TPUEstimator(model_fn, None, config, params, False, **sizes)
        estimator.train(input_fn, steps=1).evaluate(input_fn, 1)
        next(estimator.predict(input_fn))
        estimator.export_saved_model(directory, line_receiver)
        return [
            each if isinstance(each, dict) else vars(each) for each in [*seen, estimator.params]
        ]

    assert_same(program)


def test_numpy_input_fn_inside_an_input_fn(assert_same):
    def program(library, directory):
        x = np.arange(5, dtype=np.float32)[:, None]

        def labelled():
            features, labels = library.numpy_input_fn({"x": x}, x, 2, shuffle=False)()
            return {"x": features["x"] + 1}, labels

        def unlabelled():
            features = library.numpy_input_fn({"y": x}, None, 2, shuffle=False)()
            features["x"] = features.pop("y")
            return features

        estimator = library.Estimator(line_model, directory).train(labelled)
        return [round(float(each["y"][0]), 5) for each in estimator.predict(unlabelled)]

    assert_same(program)
