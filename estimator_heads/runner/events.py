"""Writes and reads the event files in which TensorBoard finds a run."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

Results = dict[str, Any]
"""What an evaluation found: its metrics by name, `loss` and `global_step`."""


def writer_for(directory: str) -> tf.compat.v1.summary.FileWriter:
    """The writer that TensorFlow's own hooks use, so that a directory has one file a process."""
    writer = tf.compat.v1.summary.FileWriterCache.get(directory)
    if not files_in(directory):  # The directory was deleted since the writer was made.
        tf.io.gfile.makedirs(directory)
        with contextlib.suppress(tf.errors.OpError):
            writer.close()
        writer.reopen()
    return writer


def files_in(directory: str) -> list[str]:
    """The event files of a directory, which need not exist."""
    names = tf.io.gfile.listdir(directory) if tf.io.gfile.isdir(directory) else []
    return [os.path.join(directory, name) for name in names if ".tfevents." in name]


def write_results(directory: str, results: Mapping[str, Any], checkpoint: str | None) -> None:
    """Records an evaluation: numbers, arrays, and metrics whose value is a serialized summary."""
    summary = tf.compat.v1.Summary()
    for key, value in results.items():
        if isinstance(value, bytes):
            _add_serialized(summary, key, value)
        elif isinstance(value, np.ndarray):
            summary.value.add(tag=key, tensor=tf.make_tensor_proto(value))
        elif isinstance(value, np.number) and key != "global_step":
            summary.value.add(tag=key, simple_value=float(value))
    if checkpoint:
        text = {"plugin_data": {"plugin_name": "text"}}
        path = tf.make_tensor_proto(checkpoint)
        summary.value.add(tag="checkpoint_path", tensor=path, metadata=text)
    writer = writer_for(directory)
    writer.add_summary(summary, results["global_step"])
    writer.flush()


def _add_serialized(summary: tf.compat.v1.Summary, key: str, serialized: bytes) -> None:
    """Adds the values of a metric that is itself a summary. Any other string is left out."""
    with contextlib.suppress(DecodeError):
        for index, part in enumerate(tf.compat.v1.Summary.FromString(serialized).value):
            part.tag = f"{key}/{index}"
            summary.value.append(part)


def read_results(files: Iterable[str]) -> dict[int, Results]:
    """The scalar results of each evaluation in these event files, by global step, oldest first."""
    results: dict[int, Results] = {}
    for file in sorted(files):
        with contextlib.suppress(tf.errors.DataLossError):  # A killed process left half an event.
            for event in tf.compat.v1.train.summary_iterator(file):
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        result = results.setdefault(event.step, {"global_step": event.step})
                        result[value.tag] = value.simple_value
    return dict(sorted(results.items()))
