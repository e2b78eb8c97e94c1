"""Runs of `tf.estimator` 2.15 go on here to the loss that they reach there."""

import json
import os
import shutil
import subprocess

import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import old_runs
from tests.stacks import child_environment

pytestmark = [pytest.mark.estimator, pytest.mark.slow]
# Keras 2 names each optimizer's slots in the same way on both stacks.
WITH_ADAM = [run for run in old_runs.RUNS if run.endswith("Adam")]


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    """A directory of runs that have reached step 4, and each one's loss at step 8."""
    directory, losses = tmp_path_factory.mktemp("runs"), {}
    tf.keras.utils.set_random_seed(0)
    for run in old_runs.RUNS:
        earlier = old_runs.loss_at(tf.estimator, run, directory / "going on", 4)
        shutil.copytree(directory / "going on" / run, directory / "halfway" / run)
        losses[run] = old_runs.loss_at(tf.estimator, run, directory / "going on", 8)
        assert losses[run] != pytest.approx(earlier, rel=1e-3), run
    return directory / "halfway", losses


def test_on_2_15(halfway, tmp_path):
    shutil.copytree(halfway[0], tmp_path, dirs_exist_ok=True)
    runs = [run for run in WITH_ADAM if run.startswith(("theirs", "several"))]
    found = {run: old_runs.loss_at(eh, run, tmp_path, 8) for run in runs}
    assert found == pytest.approx({run: halfway[1][run] for run in runs}, rel=1e-4)


@pytest.mark.skipif("CURRENT_STACK_PYTHON" not in os.environ, reason="needs CURRENT_STACK_PYTHON")
@pytest.mark.parametrize("legacy_keras", ["0", "1"])
def test_on_the_current_stack(halfway, tmp_path, legacy_keras):
    shutil.copytree(halfway[0], tmp_path, dirs_exist_ok=True)
    runs = WITH_ADAM if legacy_keras == "1" else old_runs.RUNS
    command = [os.environ["CURRENT_STACK_PYTHON"], "-m", old_runs.__name__, tmp_path, *runs]
    environment = child_environment(TF_USE_LEGACY_KERAS=legacy_keras)
    found = json.loads(subprocess.check_output(command, env=environment))
    assert found == pytest.approx({run: halfway[1][run] for run in runs}, rel=1e-4)
