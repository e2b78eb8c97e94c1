"""`make demo`, on the real Estimator where there is one."""

import re
import subprocess
import sys

import pytest

from tests.stacks import HAS_ESTIMATOR, ROOT, child_environment


@pytest.mark.slow
def test_the_demo_keeps_up_with_linear_models_and_is_quiet():
    runner = "tf.estimator" if HAS_ESTIMATOR else "eh"
    environment = child_environment()
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    command = [sys.executable, ROOT / "examples/demo.py", f"--runner={runner}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) < 10, done.stderr
    scores = re.findall(r"^  (\S+) +([\d.]+) +([\d.]+)$", done.stdout, re.MULTILINE)
    assert [key for key, *_ in scores] == ["accuracy", "auc", "accuracy", "f1/macro", "r2", "mae"]
    for key, ours, theirs in scores:
        ratio = float(theirs) / float(ours) if key == "mae" else float(ours) / float(theirs)
        assert ratio > 0.95, key
    assert "reloaded: malignant benign benign for malignant benign benign" in done.stdout
    assert "reloaded: 2 8 2 for 2 8 2" in done.stdout
