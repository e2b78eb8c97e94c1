"""The command's parser, and its subcommands."""

import argparse

import estimator_heads
from estimator_heads.command import launch, score
from estimator_heads.command.check import report

_SUBCOMMANDS = {
    "check": (report, "Say what an old program lacks, without running it."),
    "run": (launch, "Run a tf.estimator program as python would."),
    "score": (score, "Write an export's predictions for a CSV or TFRecord file."),
}


def main() -> None:
    parser = argparse.ArgumentParser("estimator-heads", allow_abbrev=False)
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {estimator_heads.__version__}"
    )
    choices = parser.add_subparsers(required=True, dest="command")
    for name, (module, summary) in _SUBCOMMANDS.items():
        module.add_arguments(
            choices.add_parser(name, allow_abbrev=False, help=summary, description=summary)
        )
    given = parser.parse_args()
    _SUBCOMMANDS[given.command][0].run(choices.choices[given.command], given)
