"""`estimator-heads score`."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="An export, or a folder of its versions.")
    parser.add_argument(
        "input", metavar="INPUT", type=Path, help="A .csv or .tsv file, or else a TFRecord file."
    )
    parser.add_argument("-o", "--output", type=Path, help="The CSV file to write, or else stdout.")
    parser.add_argument("--signature", help="Defaults to predict, or else to serving_default.")
    parser.add_argument("--batch-size", type=int, default=512, metavar="N", help="Rows at a time.")
    parser.add_argument("--delimiter", default="", help="What parts a CSV file's cells, such as ;.")


def run(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    if not given.input.is_file():
        parser.error(f"the input {str(given.input)!r} does not exist, or is no file")
    if given.output and given.output.exists() and given.output.samefile(given.input):
        parser.error("--output must not be the input")
    given.delimiter = given.delimiter.replace("\\t", "\t")
    if given.batch_size < 1 or len(given.delimiter) > 1:
        parser.error("--batch-size must be at least 1, and --delimiter one character")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from estimator_heads.export.loaded import LoadedExport
    from estimator_heads.scoring import reading, streaming

    try:
        export = LoadedExport("estimator-heads score", given.export, given.signature)
        with contextlib.closing(export), _writing(given.output) as output:
            streaming.score(export, given.input, output, given.batch_size, given.delimiter)
    except (OSError, ValueError, reading.InputError) as error:
        sys.exit(str(error))


@contextlib.contextmanager
def _writing(path: Path | None) -> Iterator[TextIO]:
    """A file appears only once it is whole."""
    if path is None:
        assert isinstance(sys.stdout, io.TextIOWrapper)
        sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield sys.stdout
        return
    if path.exists() and not path.is_file():  # It is a pipe or a device.
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    path = path.resolve()
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
