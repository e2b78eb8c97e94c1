"""What `bazel test` runs: pytest, on the paths that a target names."""

import sys

import pytest

if __name__ == "__main__":
    del sys.path[0]  # This folder, whose `export` and `heads` are tests.
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
