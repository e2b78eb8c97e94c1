"""Streams a file through an export, a batch at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

import tensorflow as tf
from google.protobuf.message import DecodeError

from estimator_heads import compat
from estimator_heads.export.loaded import Array, LoadedExport
from estimator_heads.runner.progress import Progress
from estimator_heads.scoring import reading
from estimator_heads.scoring.writing import Table

_Record = TypeVar("_Record")
_FAULTS = (DecodeError, ValueError, tf.errors.OpError)
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def score(
    export: LoadedExport, path: Path, output: TextIO, batch_size: int, delimiter: str
) -> None:
    """Raises `InputError` at the first record that cannot be scored."""
    table, fixed_size = Table(output, export.outputs), export.batch_size or 0
    delimiter = delimiter or _DELIMITERS.get(path.suffix.lower(), "")
    stream = functools.partial(_stream, table, fixed_size or batch_size, fixed_size)
    with compat.eager_mode():
        if delimiter:
            stream(reading.rows(path, export.inputs, delimiter), export.on_rows)
        else:
            stream(reading.examples(path, export.inputs), export.on_examples)
    table.write_header()


def _stream(
    table: Table,
    batch_size: int,
    least_size: int,
    records: Iterator[tuple[str, _Record]],
    predict: Callable[[Sequence[_Record]], Mapping[str, Array]],
) -> None:
    def padded(batch: Sequence[tuple[str, _Record]]) -> list[_Record]:
        return [record for _, record in batch] + [batch[0][1]] * (least_size - len(batch))

    progress, done = Progress("Scoring", unit="rows"), 0
    while batch := list(itertools.islice(records, batch_size)):
        try:
            table.write(predict(given := padded(batch)), len(batch), len(given))
        except _FAULTS as error:
            for place, record in batch:  # Alone, the record at fault shows itself.
                with _blaming(place):
                    predict(padded([(place, record)]))
            with _blaming(f"{batch[0][0]} and after"):
                raise error from None
        done += len(batch)
        if progress.is_due():
            progress.show(done)
    progress.end(done)


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        # TensorFlow wraps the cause in the stack of the op.
        lines = str(getattr(error.__context__, "message", error)).strip().splitlines()
        raise reading.InputError(f"{place}: {lines[0]}") from None
