"""The library changes no other program, and a model of ours still gets what it needs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import case_a, layers, ones, predicted, unit
from tests.stacks import ROOT, child_environment

pytestmark = pytest.mark.tf_keras


def python(*arguments):
    command = [sys.executable, *arguments]
    ran = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout.splitlines()[-1])


def test_other_programs_give_the_same_outputs_errors_and_signatures():
    program = ROOT / "tests/keras_graph/guest_programs.py"
    alone, imported, used = (python(program, how) for how in ("alone", "imported", "used"))
    assert len(alone["fit"]) == 2
    assert imported == alone
    assert used == alone


def test_importing_adds_only_observers():
    listing = "from estimator_heads.compat import patching; import json; "
    names = python("-c", f"{listing}print(json.dumps([name for _, name in patching.PATCHES]))")
    assert set(names) - {"_call_model_fn"} == {"__init__", "__call__", "_maybe_build"}


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
def test_a_layer_may_look_for_a_tensor_in_a_list(runner, tmp_path):
    class Once(layers.Layer):
        def call(self, x):
            tensors = [x, 2 * x, tf.cast(x, tf.int32), tf.zeros([3, 5])]
            distinct = []
            for each in (*tensors, x):
                distinct += [each] if each not in distinct else []
            return x * len(distinct) / 4 + tf.cast(x == 0, x.dtype)

    model_fn = case_a(lambda: tf.keras.Sequential([Once(), unit()]))
    assert predicted(runner(model_fn, tmp_path).train(ones, steps=1)) == pytest.approx(0.8)


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
def test_a_hook_gets_and_sets_the_sessions_weights(runner, tmp_path):
    made, seen = [], []

    class Doubling(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            seen.append(made[-1].get_weights()[0].item())
            made[-1].set_weights([np.float32([[2 * seen[-1]]])])

    estimator = runner(case_a(lambda: made.append(unit()) or made[-1]), tmp_path)
    estimator.train(ones, [Doubling()], steps=2).train(ones, steps=1)
    estimator.train(ones, [Doubling()], steps=1)
    assert_close(seen, [0.8, 0.8 * 1.6, 0.8 * 0.8 * 1.6**2])


def test_a_loader_may_format_the_size_of_a_weight(tmp_path):
    def body():
        assert f"{tf.size(tf.zeros([100, 20])) + 1:,}" == "2,001"
        return unit()

    assert predicted(eh.Estimator(case_a(body), tmp_path).train(ones, steps=1)) == pytest.approx(
        0.8
    )


class OnlyGetUpdates:
    def get_updates(self, loss, params):
        pairs = zip(params, tf.gradients(loss, params), strict=True)
        return [variable.assign_sub(0.1 * gradient) for variable, gradient in pairs]


def legacy_with_only_get_updates():
    kind = type("Old", (OnlyGetUpdates, tf.keras.optimizers.legacy.Optimizer), {})
    return kind("old")


@pytest.mark.parametrize("runner", harness.RUNNERS)
@pytest.mark.parametrize(
    "optimizer",
    [OnlyGetUpdates, pytest.param(legacy_with_only_get_updates, marks=pytest.mark.keras_2)],
)
def test_an_optimizer_may_have_only_get_updates(runner, optimizer, tmp_path):
    estimator = runner(case_a(optimizer=optimizer()), tmp_path).train(ones, steps=2)
    assert predicted(estimator) == pytest.approx(0.64)


@pytest.mark.keras_3
def test_a_comparison_with_a_number_is_never_taken_for_one_of_objects(tmp_path):
    def body():
        return layers.Lambda(lambda x: x if tf.size(x) == 2 else -x, (1,))

    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        eh.Estimator(case_a(body), tmp_path).train(ones, steps=1)
