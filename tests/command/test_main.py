"""What the command answers without TensorFlow."""

import subprocess
import sys

import pytest

import estimator_heads as eh
from tests.stacks import ROOT, child_environment


@pytest.mark.parametrize("start", [["-m", "estimator_heads"], ["estimator-heads"]])
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--version", 0, f"estimator-heads {eh.__version__}\n"),
        ("--help", 0, "what an old program lacks"),
        ("run --help", 0, "--original"),
        ("run train.py", 2, "'train.py' does not exist"),
        ("run", 2, "needs a program"),
        ("run --engine=jax --num-processes=2 -m this", 2, "need all of --engine=jax, --coord"),
        ("check train.py", 2, "'train.py' does not exist"),
        ("check empty", 2, "no .py file in empty"),
    ],
)
def test_an_answer_imports_no_tensorflow(tmp_path, start, arguments, status, words):
    (tmp_path / "estimator-heads").write_text("from estimator_heads.command.main import *; main()")
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('imported')")
    (tmp_path / "empty").mkdir()
    ended = subprocess.run(
        [sys.executable, *start, *arguments.split()],
        cwd=tmp_path,
        env=child_environment(PYTHONPATH=f"{tmp_path}:{ROOT}"),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == status
    assert words in ended.stdout + ended.stderr
