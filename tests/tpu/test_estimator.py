"""`TPUEstimator` programs on a CPU."""

import dataclasses
import inspect
import sys

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.runner.run_config import Settings
from tests.runner import programs
from tests.runner.programs import v1
from tests.stacks import HAS_JAX


def test_batch_sizes_metrics_and_host_calls(tmp_path):
    seen, hosted = [], []

    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices(({"x": programs.X}, programs.Y)).repeat()
        return rows.batch(params["batch_size"], drop_remainder=True)

    def model_fn(features, labels, mode, params):
        seen.append(params)
        spec = programs.line_model(features, labels, mode)
        return eh.tpu.TPUEstimatorSpec(
            mode,
            spec.predictions,
            spec.loss,
            spec.train_op,
            eval_metrics=(lambda x: {"x": v1.metrics.mean(x)}, [features["x"]]),
            host_call=(lambda x: tf.numpy_function(hosted.append, [x], []), [features["x"]]),
        )

    config = eh.tpu.RunConfig(eh.tpu.TPUConfig(num_shards=8), model_dir=tmp_path)
    sizes = {"train_batch_size": 2, "eval_batch_size": 3, "predict_batch_size": 1}
    estimator = eh.TPUEstimator(model_fn, config=config, params={"a": 1}, use_tpu=False, **sizes)
    assert estimator.train(input_fn, steps=2).evaluate(input_fn, 1)["x"] == pytest.approx(5 / 3)
    assert next(estimator.predict(input_fn))["y"] == pytest.approx(programs.line_weight(2))
    assert seen == [{"a": 1, "use_tpu": False, "batch_size": size} for size in (2, 3, 1)]
    assert [len(batch) for batch in hosted] == [2, 2, 3, 1]
    assert estimator.config.tpu_config.num_shards == 8


def test_the_config_lists_the_settings_and_defaults_of_the_plain_one():
    defaults = {field.name: field.default for field in dataclasses.fields(eh.RunConfig)}
    parameters = inspect.signature(eh.tpu.RunConfig).parameters.values()
    assert {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY} == defaults
    assert list(Settings.__annotations__) == list(defaults)


def test_the_config_keeps_its_settings_through_replace():
    settings = {"tf_random_seed": 1, "save_checkpoints_steps": 2, "keep_checkpoint_max": 3}
    config = eh.tpu.RunConfig(eh.tpu.TPUConfig(7), **settings)
    assert config.replace(protocol="grpc").tpu_config.iterations_per_loop == 7
    changed = config.replace(tpu_config=eh.tpu.TPUConfig(9))
    assert (changed.tpu_config.iterations_per_loop, config.tpu_config.iterations_per_loop) == (9, 7)
    assert {name: getattr(changed, name) for name in settings} == settings
    with pytest.raises(ValueError, match=r"got \['tf_seed'\]"):
        config.replace(tf_seed=1)


@pytest.mark.parametrize("where", ["master", "evaluation_master", "cluster"])
def test_a_remote_tpu_is_refused_with_the_remedy(tmp_path, where):
    address = "grpc://127.0.0.1:1"
    jobs = tf.train.ClusterSpec({})
    cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(jobs, address)
    config = eh.tpu.RunConfig(**{where: cluster if where == "cluster" else address})
    estimator = eh.TPUEstimator(programs.line_model, tmp_path, config, train_batch_size=2)
    with pytest.raises(ValueError, match=r"got the master 'grpc://127.0.0.1:1'.*TPU's own machine"):
        estimator.train(programs.line_input(1))


def test_the_jax_engine_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    estimator = eh.TPUEstimator(programs.line_model, tmp_path, train_batch_size=2)
    lacking = r'needs JAX.*"jax\[tpu\]"' if HAS_JAX else r"needs a TensorFlow that lowers.*got 2"
    with pytest.raises((ImportError, RuntimeError), match=lacking + r".*devices=.*use_tpu=False"):
        estimator.train(programs.line_input(1))


def test_prediction_goes_to_the_master_and_evaluation_to_its_own(tmp_path, monkeypatch):
    targets, start = [], v1.Session.__init__

    def start_locally(session, target="", graph=None, config=None):
        targets.append(target)
        start(session, "", graph, config)

    monkeypatch.setattr(v1.Session, "__init__", start_locally)
    config = eh.tpu.RunConfig(evaluation_master="evaluator", master="trainer")
    estimator = eh.TPUEstimator(programs.line_model, tmp_path, config, use_tpu=False)
    estimator.train(programs.line_input(1)).evaluate(programs.line_input(1))
    list(estimator.predict(programs.line_input(1)))
    assert targets == ["trainer", "evaluator", "trainer"]


def test_wrong_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"engine must be one of .*'jax'.*got 'xla'"):
        eh.TPUEstimator(programs.line_model, tmp_path, engine="xla")
    with pytest.raises(ValueError, match="cluster must be a cluster resolver"):
        eh.tpu.RunConfig(cluster="a name")


def test_an_export_serves_any_batch_size(tmp_path):
    def model_fn(features, labels, mode, params):
        x = tf.reshape(features["x"], [params.get("batch_size", -1), 1])
        return programs.line_model({"x": x}, labels, mode)

    def input_fn(params):
        assert params["use_tpu"] is False  # The first release gave an input_fn this too.
        return programs.line_input(1)()

    sizes = {"train_batch_size": 2, "predict_batch_size": 8}
    with pytest.warns(RuntimeWarning, match="export_to_tpu is ignored"):
        estimator = eh.TPUEstimator(model_fn, tmp_path, use_tpu=False, export_to_tpu=True, **sizes)
    path = estimator.train(input_fn).export_saved_model(tmp_path, programs.line_receiver)
    assert programs.serve(path, x=[[1.0]] * 3)["y"] == pytest.approx(programs.line_weight(1))

    def needs_the_size(features, mode, params):
        return programs.line_model({"x": features["x"] * params["batch_size"]}, None, mode)

    estimator = eh.TPUEstimator(needs_the_size, tmp_path, use_tpu=False, **sizes)
    with pytest.warns(RuntimeWarning, match="serve only requests of that size"):
        path = estimator.export_saved_model(tmp_path, programs.line_receiver)
    assert programs.serve(path, x=[[1.0]])["x"] == 8
