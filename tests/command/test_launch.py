"""The `estimator-heads` command, on programs that know nothing of this library."""

import subprocess
import sys

import pytest

from tests.stacks import HAS_ESTIMATOR, ROOT, child_environment

pytestmark = pytest.mark.slow

TF1_PROGRAM = """
import sys
import tensorflow as tf
from tensorflow.contrib import tpu
from tensorflow.contrib.tpu.python.tpu import tpu_config
from tensorflow.contrib.training.python.training.hparam import HParams
from tensorflow.python.estimator.canned import head as head_lib
import neighbour

tf.flags.DEFINE_integer("steps", 0, "")

def model_fn(features, labels, mode, params):
    logits = tf.layers.dense(features, 1, use_bias=False, kernel_initializer=tf.zeros_initializer())
    optimizer = tf.train.GradientDescentOptimizer(params.rate)
    return head_lib._regression_head().create_estimator_spec({}, mode, logits, labels, optimizer)

def input_fn(params):
    rows = tf.data.Dataset.from_tensors(1.0).repeat()
    return rows.apply(tf.contrib.data.map_and_batch(lambda x: ([x], [x]), params.batch_size))

def main(_):
    assert not tf.executing_eagerly() and tf.estimator is tf.compat.v1.estimator
    estimator = tpu.TPUEstimator(
        model_fn, None, tpu_config.RunConfig(), HParams(rate=neighbour.RATE), False, 2
    )
    estimator.train(input_fn, steps=tf.flags.FLAGS.steps)
    print("weight", round(estimator.get_variable_value("dense/kernel").item(), 4))
    sys.exit(3)

if __name__ == "__main__":
    tf.app.run()
"""


def launch(directory, *arguments, **variables):
    command = [sys.executable, "-m", "estimator_heads", "run", *arguments]
    environment = child_environment(**variables)
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_a_tensorflow_1_program_runs_with_its_flags_and_exit_status(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(TF1_PROGRAM)
    (tmp_path / "job/neighbour.py").write_text("RATE = 0.1")
    ended = launch(tmp_path, "--tf1", "job/train.py", "--steps", "2")
    assert (ended.returncode, ended.stdout) == (3, "weight 0.64\n"), ended.stderr[-3000:]


@pytest.mark.no_estimator
def test_a_tpu_program_runs_in_shards_on_the_devices(tmp_path, engine):
    program = TF1_PROGRAM.replace("False, 2", "True, 2").replace("size))", "size, None, True))")
    program = program.replace("    logits =", "    print(features.shape)\n    logits =")
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "neighbour.py").write_text("RATE = 0.1")
    shards = ["--devices=cpu:0,cpu:1", *["--engine=jax"] * (engine == "jax")]
    ended = launch(tmp_path, "--tf1", *shards, "train.py", "--steps", "2", JAX_NUM_CPU_DEVICES="1")
    assert (ended.returncode, ended.stdout) == (3, "(1, 1)\nweight 0.64\n"), ended.stderr[-3000:]


@pytest.mark.no_estimator
def test_a_module_gets_every_argument_and_may_keep_keras_3(tmp_path):
    program = "import sys, tensorflow as tf;"
    program += "print(sys.argv[1:], hasattr(tf.keras, 'ops'), tf.estimator.ModeKeys.EVAL)"
    (tmp_path / "task.py").write_text(program)
    ended = launch(tmp_path, "-m", "task", "--tf1", "-m", "--", "a b", TF_USE_LEGACY_KERAS="0")
    assert ended.stdout == "['--tf1', '-m', '--', 'a b'] True eval\n", ended.stderr[-3000:]


RESOLVING = """
import tensorflow as tf, tensorflow.compat.v2 as v2
from tensorflow.compat.v1.distribute.cluster_resolver import TPUClusterResolver as public
from tensorflow.python.distribute.cluster_resolver import TPUClusterResolver as private

kinds = {public, private, tf.contrib.cluster_resolver.TPUClusterResolver}
kinds |= {each.distribute.cluster_resolver.TPUClusterResolver for each in (tf, v2)}
assert {kind.__module__ for kind in kinds} == {"estimator_heads.legacy.resolver"}, kinds
resolver = public("a name", zone="a zone", project="a project")
print(repr(resolver.get_master()), repr(tf.contrib.tpu.RunConfig(cluster=resolver).master))
"""


@pytest.mark.no_estimator
@pytest.mark.parametrize("option", ["--devices=cpu:0", "--engine=session"])
def test_a_tpu_resolver_names_this_machine(tmp_path, option):
    (tmp_path / "program.py").write_text(RESOLVING)
    ended = launch(tmp_path, "--tf1", option, "program.py")
    assert ended.stdout == "'' ''\n", ended.stderr[-3000:]


LIKE_PYTHON = """
import atexit, multiprocessing, os, pickle, subprocess, sys
os.environ["SET_BEFORE_THE_IMPORT"] = str("tensorflow" in sys.modules)

class Result:
    pass

def mode():
    import {first}
    import tensorflow as tf
    return hasattr(tf, "Session") and tf.estimator.ModeKeys.EVAL

if __name__ == "__main__":
    print(__file__, sys.argv, sys.path, __spec__, os.environ["SET_BEFORE_THE_IMPORT"], sys.hooked)
    atexit.register(lambda: print(len(pickle.dumps(Result()))))
    if "children" in os.environ:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(mode), flush=True)
        subprocess.run([sys.executable, "-c", "import job; print(job.mode())"])
"""


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_a_program_sees_what_it_sees_under_python(tmp_path, target):
    (tmp_path / "job.py").write_text(LIKE_PYTHON.format(first="os").replace("__spec__", "0"))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.hooked = True")
    path = {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}"}
    plain = subprocess.check_output(
        [sys.executable, *target, "a b"], cwd=tmp_path, env=child_environment(**path), text=True
    )
    assert launch(tmp_path, *target, "a b", **path).stdout == plain


@pytest.mark.parametrize("first", ["estimator_heads", "keras" if HAS_ESTIMATOR else "tf_keras"])
def test_children_have_the_old_names_whatever_they_import_first(tmp_path, first):
    (tmp_path / "job.py").write_text(LIKE_PYTHON.format(first=first).replace("sys.hooked", "0"))
    ended = launch(tmp_path, "--tf1", "job.py", children="1")
    assert ended.stdout.splitlines()[1:3] == ["eval", "eval"], ended.stderr[-3000:]


CENSUS = """
import tensorflow as tf
columns = tf.feature_column
word = columns.categorical_column_with_vocabulary_list("word", ["a", "b"])
given = [columns.numeric_column("x"), word, columns.crossed_column([word, "word"], 5)]

def input_fn():
    return {"x": tf.constant([-1.0, 1.0]), "word": tf.constant(["a", "b"])}, tf.constant([0, 1])

estimator = tf.estimator.LinearClassifier(given).train(input_fn, steps=3)
print(estimator.evaluate(input_fn, steps=1)["accuracy"])
"""


@pytest.mark.parametrize("flags", [[], ["--tf1"]])
def test_a_binary_classifier_is_evaluated_with_one_notice_at_most(tmp_path, flags):
    (tmp_path / "census.py").write_text(CENSUS)
    ended = launch(tmp_path, *flags, "census.py")
    assert ended.stdout == "1.0\n", ended.stderr[-3000:]
    assert ended.stderr.count("is deprecated and will be removed") <= 1, ended.stderr


ORIGINAL = """
import numpy as np, tensorflow as tf, estimator_heads as eh
from tensorflow.python.estimator.canned import head as head_lib
from tensorflow_estimator.python.estimator.canned import head as real_head_lib

assert head_lib._check_dense_labels_match_logits_and_reshape
assert head_lib._Head is real_head_lib._Head
assert tf.estimator.Estimator.__module__.startswith("tensorflow_estimator")
assert isinstance(eh.RegressionHead(), tf.compat.v2.estimator.Head)

def input_fn():
    return tf.data.Dataset.from_tensors(({"x": [[1.0], [2.0], [3.0]]}, [[2.0], [4.0], [6.0]]))

def model_fn(features, labels, mode):
    logits = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(features["x"])
    optimizer = tf.keras.optimizers.legacy.SGD(0.01)
    return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, optimizer)

two = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
mirrored = tf.compat.v1.distribute.MirroredStrategy(["/cpu:0"])
towers = eh.replicate_model_fn(model_fn, devices=["/cpu:0", "/cpu:1"])
for built, strategy in ((towers, None), (model_fn, mirrored)):
    config = tf.estimator.RunConfig(session_config=two, train_distribute=strategy)
    estimator = tf.estimator.Estimator(built, config=config).train(input_fn)
    print(f"{estimator.get_variable_value('dense/kernel').item():.4f}")

def with_the_real_head(features, labels, mode):
    head, logits = tf.compat.v2.estimator.BinaryClassHead(), tf.keras.layers.Dense(1)(features["x"])
    return head.create_estimator_spec(features, mode, logits, tf.cast(labels > 3, tf.int32))

print(f"{tf.estimator.Estimator(with_the_real_head).evaluate(input_fn)['accuracy_baseline']:.2f}")

model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1])])
model.compile(tf.keras.optimizers.legacy.SGD(), "mse")
tf.keras.estimator.model_to_estimator(model)

experimental = tf.compat.v1.estimator.experimental
points = lambda: tf.data.Dataset.from_tensors([[0.0], [1.0], [10.0], [11.0]]).repeat(5)
means = experimental.KMeans(2, initial_clusters=[[0.0], [9.0]], use_mini_batch=False).train(points)
print(*means.cluster_centers().ravel().round(3))

def with_ids():
    return {"x": tf.constant([[1.0], [-1.0]]), "id": tf.constant(["a", "b"])}, tf.constant([1, 0])

columns = [tf.feature_column.numeric_column("x")]
sdca = experimental.LinearSDCA("id", symmetric_l2_regularization=1.0)
linear = tf.compat.v1.estimator.LinearClassifier(columns, optimizer=sdca).train(with_ids, steps=9)
print(linear.evaluate(with_ids, steps=1)["accuracy"])

def sequences():
    return {"ids": tf.sparse.from_dense([[1, 1], [2, 2]])}, tf.constant([1, 0])

ids = tf.feature_column.sequence_categorical_column_with_identity("ids", 3)
rnn = tf.compat.v2.estimator.experimental.RNNClassifier(
    [tf.feature_column.indicator_column(ids)], units=[4],
    optimizer=tf.keras.optimizers.legacy.SGD(1.0),
)
print(rnn.train(sequences, steps=50).evaluate(sequences, steps=1)["accuracy"])
"""


@pytest.mark.parametrize("flags", [[], ["--tf1"]])
def test_the_original_runs_our_heads_and_its_own_models(tmp_path, flags):
    (tmp_path / "job.py").write_text(ORIGINAL)
    ended = launch(tmp_path, "--original", *flags, "job.py")
    assert ended.stdout == "0.1867\n0.1867\n0.67\n0.5 10.5\n1.0\n1.0\n", ended.stderr[-4000:]


TAGGER = """
import tensorflow as tf
from tensorflow.keras import layers
assert hasattr(layers, "CuDNNLSTM") and tf.keras.backend.get_session
outputs, _ = tf.contrib.rnn.LSTMBlockFusedCell(3)(tf.ones([4, 2, 1]), sequence_length=[4, 0])
tags, _ = tf.contrib.crf.crf_decode(tf.transpose(outputs, [1, 0, 2]), tf.eye(3), [4, 0])
with tf.train.MonitoredSession() as session:
    print(session.run(tags)[1])
"""


def test_our_own_modules_keep_tensorflow_2_under_tf1(tmp_path):
    (tmp_path / "job.py").write_text(TAGGER)
    ended = launch(tmp_path, "--tf1", "job.py")
    assert ended.stdout == "[0 0 0 0]\n", ended.stderr[-3000:]
