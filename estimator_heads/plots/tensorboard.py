"""Turns an evaluation's curves, confusion matrices and slices into what TensorBoard shows."""

import importlib.util
import io
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from estimator_heads.metrics import curves
from estimator_heads.plots import figures, panels
from estimator_heads.plots.panels import ClassNames, Results

_Value: TypeAlias = tf.compat.v1.Summary.Value
# The content is the plugin's own message, whose field 2 is the number of thresholds.
_PR_PLUGIN = {"plugin_name": "pr_curves", "content": bytes([2 << 3, curves.EVEN_THRESHOLDS])}
# The key is a tuple because a graph exports only those collections that have string keys.
_CLASS_NAMES = ("estimator_heads", "class names by head")
_MOST_IMAGES = 32


def values(results: Results, class_names: ClassNames) -> list[_Value]:
    """Precision-recall curves for their plugin, and images if Matplotlib is installed."""
    found = [
        _Value(
            tag=key,
            tensor=tf.make_tensor_proto(table, tf.float32),
            metadata={"plugin_data": _PR_PLUGIN},
        )
        for key, table in results.items()
        if str(key).startswith(curves.BY_THRESHOLD)
        and np.shape(table) == (6, curves.EVEN_THRESHOLDS)
    ]
    drawable = panels.find(results, class_names, None)[:_MOST_IMAGES]
    if drawable and importlib.util.find_spec("matplotlib"):
        found += map(_image, drawable)
    return found


def _image(panel: panels.Panel) -> _Value:
    figure, png = figures.figure_of([panel]), io.BytesIO()
    figure.savefig(png, format="png", dpi="figure")
    width, height = map(int, figure.bbox.size)
    image = {"encoded_image_string": png.getvalue(), "width": width, "height": height}
    return _Value(tag=f"pictures/{panel.key.removeprefix('curves/')}", image=image)


def note_class_names(head: str | None, names: Sequence[str] | None) -> None:
    """Leaves a head's class names in the graph, for the Estimator that evaluates it."""
    if names and not tf.compat.v1.executing_eagerly_outside_functions():
        tf.compat.v1.add_to_collection(_CLASS_NAMES, (head, names))


def noted_class_names() -> ClassNames:
    return dict(tf.compat.v1.get_collection(_CLASS_NAMES))
