"""Reads the records of a CSV or TFRecord file one by one, each with its place in the file."""

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_heads.export.loaded import Input, Row

# A spreadsheet writes a long id as 1.23457E+11, which has lost its last digits.
_INTEGER = re.compile(r"([+-]?\d+)(\.0*)?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_TRUTHS = {"true": 1, "false": 0}


class InputError(Exception):
    """The file cannot be scored. The message begins with the place."""


def examples(path: Path) -> Iterator[tuple[str, bytes]]:
    number, compression = 0, "GZIP" if path.suffix == ".gz" else ""
    try:
        for batch in tf.data.TFRecordDataset([str(path)], compression).batch(256):
            for record in batch.numpy():
                number += 1
                yield f"{path}: record {number}", record
    except tf.errors.DataLossError:
        raise InputError(
            f"{path}: after record {number}, it is no whole TFRecord file. A CSV file's name must "
            "end in .csv, and that of a compressed TFRecord file in .gz."
        ) from None


def rows(path: Path, inputs: Mapping[str, Input], delimiter: str) -> Iterator[tuple[str, Row]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        try:
            header = [name.strip() for name in next(reader, [])]
            places = _places(f"{path}:1", header, inputs)
            for cells in reader:
                place = f"{path}:{reader.line_num}"
                if len(header) > 1 and not any(map(str.strip, cells)):
                    continue  # Spreadsheets save rows that were only formatted.
                cells = cells or [""]
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise InputError(f"{place}: expected {len(header)} cells, got {len(cells)}.")
                values = {
                    name: _values(f"{place}: column {name!r}", cells[index], inputs[name])
                    for name, index in places.items()
                }
                yield place, {name: each for name, each in values.items() if each}
        except csv.Error as error:
            raise InputError(f"{path}:{reader.line_num}: {error}.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: it must be UTF-8 text. Save it as CSV UTF-8.") from None


def _places(place: str, header: list[str], inputs: Mapping[str, Input]) -> dict[str, int]:
    """A column may have empty cells if its feature is optional, but it may not be misspelt."""
    if missing := [name for name in inputs if name not in header]:
        raise InputError(
            f"{place}: the first line must name the columns {missing}, got {header!r:.300}. If "
            "commas do not part the cells, pass --delimiter."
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
        try:
            texts = [str(each) for each in np.ravel(np.array(json.loads(cell), object))]
        except ValueError:
            raise InputError(f"{place} must be a list such as [1, 2], got {cell!r}.") from None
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
