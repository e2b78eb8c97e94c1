"""The wheel, built without the links and used outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.stacks import ROOT, child_environment

FOLDERS = ["heads", "replicated", "export"]
BUILD_WHEEL = "from setuptools import build_meta; build_meta.build_wheel('dist')"
PROGRAM = """
import estimator_heads as eh
print(eh.__file__, float(eh.RegressionHead().loss([[1.0], [3.0]], [[0.0], [0.0]])))
"""


@pytest.mark.slow
def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    links = shutil.ignore_patterns(*FOLDERS)
    shutil.copytree(ROOT / "estimator_heads", source / "estimator_heads", ignore=links)
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder)
    for file in ["setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-c", BUILD_WHEEL], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}

    package = ROOT / "estimator_heads"
    files = [package / "py.typed", *package.glob("*.py")]
    files += [file for folder in package.iterdir() for file in folder.glob("**/*.py")]
    assert packed == {file.relative_to(ROOT).as_posix() for file in files}

    (tmp_path / "export.py").write_text("raise ImportError('A module of the user.')")
    environment = child_environment(PYTHONPATH=str(site))
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment)
    assert output.decode().split() == [str(site / "estimator_heads/__init__.py"), "5.0"]
