"""The `estimator-heads` command, on programs that know nothing of this library."""

import subprocess
import sys

import pytest

from tests.stacks import child_environment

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


@pytest.mark.no_estimator
def test_several_machines_need_all_their_options(tmp_path):
    ended = launch(tmp_path, "--engine=jax", "--num-processes=2", "-m", "this")
    assert ended.returncode == 2
    assert "need all of --engine=jax, --coordinator" in ended.stderr
