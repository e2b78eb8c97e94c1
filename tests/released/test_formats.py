"""What the release stored goes on, here, to what it went on to there."""

import json
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from tests.graphs import assert_close
from tests.released import programs

pytestmark = pytest.mark.tf_keras

FIXTURES = Path(__file__).with_name("fixtures") / programs.KERAS
RECORDED = json.loads((FIXTURES / "recorded.json").read_text())


@pytest.fixture
def stored(tmp_path):
    tf.keras.backend.clear_session()
    return shutil.copytree(FIXTURES, tmp_path / "stored")


@pytest.mark.parametrize("name", programs.MODEL_FNS)
def test_a_model_dir_resumes(name, stored):
    continued, recorded = programs.continue_model_dir(name, stored / name), RECORDED["model_dir"]
    assert continued["names"] == recorded[name]["names"]
    assert_close(continued["loss"], recorded[name]["loss"], 1e-4)


def test_a_keras_file_trains_on(stored):
    assert_close(programs.continue_keras_file(stored / "model.keras"), RECORDED["keras_file"], 1e-4)


def test_the_loops_checkpoints_resume(stored):
    assert_close(programs.continue_loop(stored / "loop"), RECORDED["loop"], 1e-4)


@pytest.mark.parametrize("route", ["estimator", "head_model"])
def test_an_export_has_the_released_signatures(route, stored):
    if route == "estimator":
        model = programs.estimator("keras_adam", stored / "keras_adam")
    else:
        model = tf.keras.models.load_model(stored / "model.keras")
    served = programs.served(model.export_saved_model(stored / "export", programs.RECEIVER))
    assert served.keys() == RECORDED["served"][route].keys()
    for name, recorded in RECORDED["served"][route].items():
        assert_close(served[name]["values"], recorded["values"], 1e-4)
        assert served[name] | {"values": None} == recorded | {"values": None}
