"""A stack that would fail later is refused at import, with what to install."""

import subprocess
import sys

import pytest

from estimator_heads.compat import versions
from tests.stacks import child_environment


@pytest.mark.parametrize(
    ("stack", "advice"),
    [
        (("2.14.1", None, "tensorflow"), 'got 2.14.1. Run pip install "tensorflow>=2.15"'),
        (("2.16.2", "3.0.5", "tensorflow"), 'got 3.0.5. Run pip install "keras>=3.6"'),
        (("2.22.0", "3.10.0", "jax"), "got 'jax'. Set KERAS_BACKEND=tensorflow"),
    ],
)
def test_what_is_refused(stack, advice):
    with pytest.raises(ImportError, match=advice):
        versions.check(*stack)


@pytest.mark.keras_3
@pytest.mark.slow
def test_another_backend_fails_the_import():
    command = [sys.executable, "-c", "import estimator_heads"]
    ended = subprocess.run(command, env=child_environment(KERAS_BACKEND="jax"), capture_output=True)
    assert b"Set KERAS_BACKEND=tensorflow" in ended.stderr.splitlines()[-1]
