"""Decides which uses would fail, what to do about each, and how best to run the program."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from estimator_heads.command import launch
from estimator_heads.command.check import probe
from estimator_heads.command.check.sources import CodeBase, is_tensorflows
from estimator_heads.command.check.uses import Name, Use
from estimator_heads.launch_options import LaunchOptions

_GONE = "Today's TensorFlow lacks it. Use its public replacement, or TensorFlow 2.15."
_BARE_ERRORS = ("No module named", "has no attribute", "cannot import name")
_EXTRAS = {"tensorboard": "tensorboard", "tf_keras": "tf-keras", "tf_slim": "tf-slim"}


class Finding(NamedTuple):
    """A name that would fail, as the program spells it and in full."""

    file: str
    line: int
    name: str
    resolved: str
    advice: str


class Trial:
    """What becomes of a code base under some flags.

    Attributes:
        failures: The error of each use that would stop the program.
    """

    def __init__(self, code: CodeBase, options: LaunchOptions) -> None:
        uses = list(code.uses())
        names = {x for _, use in uses for x in (use.name, use.unless_missing, *use.instead_of) if x}
        self.options = options
        self.answers = probe.look_up(set(filter(is_tensorflows, names)), options)
        self.failures = {
            (file, use): error
            for file, use in uses
            if (error := self.answers[use.name].error) and _is_reached(use, self.answers)
        }

    @property
    def flags(self) -> list[str]:
        return ["--tf1"] * self.options.tf1 + ["--original"] * self.options.original

    def advises(self, words: str) -> bool:
        return any(words in error for error in self.failures.values())


class Outcome:
    """The findings under the given flags, and the flags that leave the fewest.

    Attributes:
        flags: For `estimator-heads run`.
        extras: Those that the program needs under these flags.
        remaining: How many uses still fail under them.
    """

    def __init__(self, code: CodeBase, options: LaunchOptions) -> None:
        given = best = Trial(code, options)
        if best.failures and not options.tf1:
            best = _better(best, Trial(code, dataclasses.replace(options, tf1=True)))
        wants_the_original = best.advises("--original") and not options.original
        if wants_the_original and launch.has_the_original():
            best = _better(best, Trial(code, dataclasses.replace(best.options, original=True)))
            wants_the_original = False
        self.flags = best.flags + ["--original"] * wants_the_original
        self.extras = _extras(best, self.flags)
        self.remaining = len(best.failures)
        self.names = set(best.answers)
        added = " ".join(flag for flag in best.flags if flag not in given.flags)
        advice = dict.fromkeys(given.failures, f"Run the program with {added}.")
        advice |= {place: _with_advice(error) for place, error in best.failures.items()}
        self.findings = sorted({_finding(*place, text) for place, text in advice.items()})


def _is_reached(use: Use, answers: Mapping[Name, probe.Answer]) -> bool:
    def is_missing(name: Name | None) -> bool:
        return name is not None and name in answers and answers[name].error is not None

    is_needed = not use.instead_of or any(map(is_missing, use.instead_of))
    return is_needed and not is_missing(use.unless_missing)


def _better(first: Trial, second: Trial) -> Trial:
    """In a tie, TensorFlow 1's names are still better for a program that asks for them."""
    return second if len(second.failures) < len(first.failures) + first.advises("--tf1") else first


def _extras(trial: Trial, flags: list[str]) -> list[str]:
    packages = {answer.package for answer in trial.answers.values()}
    extras = {extra for key, extra in _EXTRAS.items() if key in packages or trial.advises(extra)}
    if "--original" in flags:
        return sorted(extras - {"tf-keras"} | {"original"})
    return sorted(extras | {"tf-keras"} if flags or "tf-slim" in extras else extras)


def _with_advice(error: str) -> str:
    """The library's own errors end in advice. Python's do not."""
    is_bare = any(words in error for words in _BARE_ERRORS) and not error.endswith(".")
    return f"{error}. {_GONE}" if is_bare else error


def _finding(file: Path, use: Use, advice: str) -> Finding:
    return Finding(str(file), use.line, use.as_typed, str(use.name), advice)
