"""Turns batches of predictions into the rows of a CSV file."""

import csv
import json
import re
from collections.abc import Mapping
from typing import TextIO

import numpy as np
import tensorflow as tf

from estimator_heads.export.loaded import Array

_SAME_IN_EVERY_ROW = ("all_class_ids", "all_classes")
_MOST_COLUMNS = 1000
_A_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_A_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class Table:
    """An output of known size has a column for each entry. Any other has a list in one cell."""

    def __init__(self, file: TextIO, outputs: Mapping[str, tf.Tensor]) -> None:
        kept = {k: v for k, v in outputs.items() if k.rpartition("/")[2] not in _SAME_IN_EVERY_ROW}
        self._writer = csv.writer(file)
        self._outputs, self._sizes = kept, dict[str, int | None]()

    def write(self, predictions: Mapping[str, Array], rows: int, batch_size: int) -> None:
        """Writes the first `rows` of a batch, after the header if none is there yet."""
        for key in self._outputs:
            if np.shape(predictions[key])[:1] != (batch_size,):
                raise ValueError(f"the output {key!r} must have an entry for each row")
        self.write_header()
        for row in range(rows):
            self._writer.writerow(
                cell for key in self._sizes for cell in self._cells(key, predictions[key][row, ...])
            )

    def write_header(self) -> None:
        """Decides the columns and writes their names, the first time that it is called."""
        if self._sizes:
            return
        names = []
        for key, tensor in self._outputs.items():
            size = tensor.shape[1:].num_elements()
            self._sizes[key] = size = size if size and size <= _MOST_COLUMNS else None
            names += [key] if size in (1, None) else [f"{key}/{i}" for i in range(size or 0)]
        self._writer.writerow(map(_as_text, names))

    def _cells(self, key: str, values: Array) -> list[str]:
        if self._sizes[key] is None and values.size != 1:
            return [json.dumps(values.tolist(), default=_decoded, ensure_ascii=False)]
        return [_as_text(_decoded(x)) if isinstance(x, bytes) else str(x) for x in values.flat]


def _decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


def _as_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell."""
    return f"'{text}" if _A_FORMULA.match(text) and not _A_PLAIN_NUMBER.fullmatch(text) else text
