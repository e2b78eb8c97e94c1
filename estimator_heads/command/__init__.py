"""The `estimator-heads` command. It starts without TensorFlow, which takes seconds to import."""

import os
import sys


def is_starting() -> bool:
    """Whether this process is the command, and not a program that uses the library."""
    if sys.argv[:1] == ["-m"]:  # Python has not found the module yet.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "estimator_heads"
    return os.path.basename("".join(sys.argv[:1])) in ("estimator-heads", "estimator-heads.exe")
