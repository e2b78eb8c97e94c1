"""Packaging. Three top-level folders install as subpackages of `estimator_heads`."""

from pathlib import Path

from setuptools import setup

# A top-level `export` would collide with users' own modules, so only the root is installed.
MAPPED = {f"estimator_heads.{name}": name for name in ("heads", "replicated", "export")}
NESTED = ["compat", "metrics", "runner", "specs", "tpu_check", "training"]

setup(
    name="estimator-heads",
    version="0.1.0",
    description="Estimator heads and multi-tower replication for TensorFlow 2.15 and later",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=["estimator_heads", *(f"estimator_heads.{name}" for name in NESTED), *MAPPED],
    package_dir=MAPPED,
    package_data={"estimator_heads": ["py.typed"]},
    install_requires=["tensorflow>=2.15", "absl-py", "six"],
    extras_require={
        "estimator": ["tensorflow==2.15.*", "tensorflow-estimator==2.15.*"],
        "tf-keras": ["tf-keras"],
        "tensorboard": ["tensorboard"],
        "examples": ["scikit-learn"],
        "test": ["pytest", "scikit-learn", "tensorboard", "setuptools", "wheel"],
        "bench": ["scikit-learn", "matplotlib"],
        "lint": ["mypy", "ruff", "types-six"],
    },
    # `build/` and the Bazel file `BUILD` are one path on a case-insensitive disk.
    options={"build": {"build_base": ".build"}},
)
