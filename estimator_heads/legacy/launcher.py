"""The `estimator-heads` command, which runs an old program with no edit at all.

estimator-heads run [--tf1] [--devices=...] [--engine=...] program.py [its arguments]
estimator-heads run [--tf1] [--devices=...] [--engine=...] -m package.module [its arguments]
"""

import argparse
import importlib.util
import os
import runpy
import sys

from estimator_heads import compat
from estimator_heads.compat import keras_compat
from estimator_heads.legacy import resolver, tf1
from estimator_heads.legacy.install import install
from estimator_heads.replicated.devices import device_names
from estimator_heads.tpu import TPUEstimator, jax_setup
from estimator_heads.tpu.estimator import ENGINES

_KERAS_2_SWITCH = "TF_USE_LEGACY_KERAS"


def main() -> None:
    options = (parser := _parser()).parse_args()
    if not (options.module or (options.program and os.path.exists(options.program[0]))):
        parser.error(f"run needs a program's file, or -m and a module, got {options.program[:1]}")
    _check_shard_options(parser, options)
    _choose_keras_2()
    if options.devices or options.engine:
        TPUEstimator.default_devices, TPUEstimator.default_engine = options.devices, options.engine
        resolver.stand_in()
    if options.coordinator:
        place = options.coordinator, options.num_processes, options.process_id
        jax_setup.join_processes(*place, options.devices)
    install()
    if options.tf1:
        tf1.pretend()
    if options.module:
        module, *arguments = options.module + options.program
        sys.argv[:], sys.path[0] = [module, *arguments], os.getcwd()
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = (
            options.program,
            os.path.dirname(os.path.realpath(options.program[0])),
        )
        runpy.run_path(options.program[0], run_name="__main__")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("estimator-heads", allow_abbrev=False)
    run = parser.add_subparsers(required=True, metavar="run").add_parser(
        "run", allow_abbrev=False, help="Run a tf.estimator program as python would."
    )
    run.add_argument(
        "--tf1", action="store_true", help="Give it TensorFlow 1's names and behaviour."
    )
    run.add_argument(
        "--devices",
        type=device_list,
        help="Run the shards of a TPUEstimator(use_tpu=True) on these, such as gpu:0,gpu:1.",
    )
    run.add_argument("--engine", choices=ENGINES, help="Run those shards with this engine.")
    together = run.add_argument_group(
        "several machines", "With --engine=jax, run the same command on each of them."
    )
    together.add_argument("--coordinator", metavar="HOST:PORT", help="The first one's address.")
    together.add_argument("--num-processes", type=int, metavar="N", help="How many there are.")
    together.add_argument("--process-id", type=int, metavar="I", help="This one's, from 0.")
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="A module, and its arguments."
    )
    run.add_argument("program", nargs=argparse.REMAINDER, help="A file, and its arguments.")
    return parser


def _check_shard_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if (options.devices or options.engine) and compat.HAS_ESTIMATOR:
        parser.error(
            f"{'--devices' if options.devices else '--engine'} needs TensorFlow 2.16 or later: on "
            "2.15 a program gets the real TPUEstimator"
        )
    place = (options.coordinator, options.num_processes, options.process_id)
    if place == (None, None, None):
        return
    if None in place or options.engine != "jax":
        parser.error(
            "several machines need all of --engine=jax, --coordinator, --num-processes and "
            "--process-id"
        )
    if not 0 <= options.process_id < options.num_processes:
        parser.error(
            f"--process-id must be from 0 to {options.num_processes - 1}, got {options.process_id}"
        )


def device_list(text: str) -> list[str]:
    return device_names("estimator-heads run", [name.strip() for name in text.split(",")])


def _choose_keras_2() -> None:
    """Starts over with tf-keras, if it is installed. TensorFlow chose as it was imported."""
    is_open = keras_compat.KERAS_3 and _KERAS_2_SWITCH not in os.environ
    if is_open and importlib.util.find_spec("tf_keras"):
        os.execve(sys.executable, sys.orig_argv, os.environ | {_KERAS_2_SWITCH: "1"})
