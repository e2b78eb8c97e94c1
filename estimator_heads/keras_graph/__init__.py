"""Makes Keras do in a v1 graph what it does eagerly.

Eager Keras assigns to a variable and moves on. In a v1 graph such a write is an op that nobody
runs. So this package wraps a few methods of Keras, to keep a `Record` of what it did in each graph.
That record later answers three questions:

- Which writes belong to a step, and in what order? See `writes` and `ordering`.
- Which were made once, before the first step? See `start_values`.
- Which variables may be trained? See `trainable`.

An Estimator builds its model inside `building_a_model`, and passes the spec to `completed`:

    with keras_graph.building_a_model(mode):
        spec = keras_graph.completed(model_fn(features, labels, mode))

The wrappers keep their state in the record, and change results only in a model of ours. See
`patches`.
"""

from estimator_heads.keras_graph import patches
from estimator_heads.keras_graph.completion import building_a_model, completed, with_updates
from estimator_heads.keras_graph.embeddings import reading_only_rows
from estimator_heads.keras_graph.former_names import in_checkpoint
from estimator_heads.keras_graph.layers import (
    batch_norm_ops,
    layer_state,
    layer_weights,
    noting_batch_norm_ops,
    record_loss,
    warn_of_dropped_penalties,
)
from estimator_heads.keras_graph.metrics import evaluation_pairs
from estimator_heads.keras_graph.optimizer_steps import (
    optimizer_step,
    shared_adapter,
    taking_a_step,
)
from estimator_heads.keras_graph.patches import building_our_part
from estimator_heads.keras_graph.real_estimator import serve_the_real_estimator
from estimator_heads.keras_graph.record import following_the_lead
from estimator_heads.keras_graph.restoring import is_optional, note_former_name, note_known_weights
from estimator_heads.keras_graph.trainable import trainable_variables, unlisted_variables

__all__ = [
    "batch_norm_ops",
    "building_a_model",
    "building_our_part",
    "completed",
    "evaluation_pairs",
    "following_the_lead",
    "in_checkpoint",
    "is_optional",
    "layer_state",
    "layer_weights",
    "note_former_name",
    "note_known_weights",
    "noting_batch_norm_ops",
    "optimizer_step",
    "reading_only_rows",
    "record_loss",
    "shared_adapter",
    "taking_a_step",
    "trainable_variables",
    "unlisted_variables",
    "warn_of_dropped_penalties",
    "with_updates",
]

patches.observe()
serve_the_real_estimator()
