"""Reads the records of a CSV or TFRecord file one by one, each with its place in the file."""

import contextlib
import csv
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_heads.export.loaded import Input, Row

# A spreadsheet writes a long id as 1.23457E+11, which has lost its last digits.
_INTEGER = re.compile(r"([+-]?\d+)(\.0*)?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FRAME_BYTES = 16  # Each record has its length and two checksums around it.
_TRUTHS = {"true": 1, "false": 0}


class InputError(Exception):
    """The file cannot be scored. The message begins with the place."""


def examples(path: Path, inputs: Collection[str]) -> Iterator[tuple[str, bytes]]:
    is_compressed, unseen = path.suffix == ".gz", set(inputs)
    number, bytes_left = 0, path.stat().st_size
    records = tf.data.TFRecordDataset([str(path)], "GZIP" if is_compressed else "")
    try:
        for number, record in enumerate(records.as_numpy_iterator(), 1):
            bytes_left -= len(record) + _FRAME_BYTES
            yield f"{path}: record {number}", record
            unseen = {name for name in unseen if name.encode() not in record}
        is_whole = is_compressed or not bytes_left
    except tf.errors.DataLossError:
        is_whole = False
    if not is_whole:
        raise InputError(
            f"{path}: after record {number}, it is no whole TFRecord file. A CSV file's name must "
            "end in .csv, and that of a compressed TFRecord file in .gz."
        )
    if unseen and number:
        tf.get_logger().warning("%s: no record had the features %s.", path, sorted(unseen))


def rows(path: Path, inputs: Mapping[str, Input], delimiter: str) -> Iterator[tuple[str, Row]]:
    lines = _lines(path, delimiter)
    header = [name.strip() for name in next(lines, ("", []))[1]]
    places = _places(f"{path}:1", header, inputs)
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    blank: list[tuple[str, list[str]]] = []
    for line in lines:
        # Spreadsheets save rows that were only formatted. In one column, a gap is a missing value.
        if not any(map(str.strip, line[1])):
            blank += [(line[0], [""])] if width == 1 else []
            continue
        for place, cells in (*blank, line):
            if len(cells) < width or any(cells[width:]):
                raise InputError(f"{place}: expected {width} cells, got {len(cells)}.")
            values = {
                name: _values(f"{place}: column {name!r}", cells[index], inputs[name])
                for name, index in places.items()
            }
            yield place, {name: each for name, each in values.items() if each}
        blank = []


def _lines(path: Path, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, with the line on which it starts."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader, start = csv.reader(file, delimiter=delimiter, strict=True), 1
        try:
            for cells in reader:
                yield f"{path}:{start}", cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}:{start}: {error}.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: it must be UTF-8 text. Save it as CSV UTF-8.") from None


def _places(place: str, header: list[str], inputs: Mapping[str, Input]) -> dict[str, int]:
    """A column may have empty cells if its feature is optional, but it may not be misspelt."""
    if missing := [name for name in inputs if name not in header]:
        advice = " If commas do not part the cells, pass --delimiter." if len(header) == 1 else ""
        raise InputError(
            f"{place}: the export reads the columns {missing}, which the first line must name, got "
            f"{header!r:.300}.{advice}"
        )
    if repeated := [name for name in inputs if header.count(name) > 1]:
        raise InputError(f"{place}: each column must come once, got {repeated} again.")
    return {name: header.index(name) for name in inputs}


def _values(place: str, cell: str, wanted: Input) -> list[bytes] | list[int] | list[float]:
    is_text = wanted.dtype == tf.string
    if not (cell if is_text else cell.strip()):
        if wanted.is_required and not is_text:
            raise InputError(f"{place} must have a value, got an empty cell.")
        return [b""] if wanted.is_required else []
    texts = [cell]
    if wanted.size != 1 and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError):  # Other text, such as [unknown], is one value.
            texts = [str(each) for each in np.ravel(np.array(json.loads(cell), object))]
    if wanted.size not in (None, len(texts)):
        raise InputError(f"{place} must be a list of {wanted.size}, such as [1, 2], got {cell!r}.")
    if is_text:
        return [text.encode() for text in texts]
    return [_number(place, text.strip(), wanted.dtype) for text in texts]


def _number(place: str, text: str, dtype: tf.DType) -> float:
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    value = math.nan
    if dtype.is_floating and _NUMBER.fullmatch(text):
        value = float(text)
    elif match := _INTEGER.fullmatch(text):
        value = int(match[1])
    least, most = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
    if not float(least) <= value <= (float(most) if dtype.is_floating else int(most)):
        example = "a number such as 1234.5" if dtype.is_floating else "an integer such as 1234"
        raise InputError(f"{place} must be {example}, within {dtype.name}, got {text!r}.")
    return value
