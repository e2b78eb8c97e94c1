"""Writes a Keras model as a SavedModel with an Estimator's signatures.

`tf.saved_model.save` knows how to save eager variables and lookup tables, but labels every
signature predict and takes sparse inputs apart. So it saves one function for each signature, and
then its descriptions are replaced with ours.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from estimator_heads import compat
from estimator_heads.compat import keras_compat
from estimator_heads.export import atomic
from estimator_heads.export.outputs import SignatureDef
from estimator_heads.export.signatures import build_all_signature_defs, with_default
from estimator_heads.training import workers

_Field = tuple[Any, str]
"""A protocol buffer, and the name of one of its fields."""


def export(
    model: Any,
    base: atomic.Path,
    receiver_fn: Callable[[], Any],
    assets_extra: Mapping[str, str] | None,
) -> str | None:
    """See `HeadModel.export_saved_model`."""
    if not model.body.built:
        raise ValueError("HeadModel: train, load or call the model before exporting it.")
    root = tf.train.Checkpoint()  # Holds no layers, so loading needs neither Keras nor us.
    with compat.tracing_for_export(model.body) as tables:
        traced, signatures = _trace(model, receiver_fn)
    root.variables, root.tables = [keras_compat.tf_variable(v) for v in model.variables], tables
    functions = {name: _function(traced, signature) for name, signature in signatures.items()}
    if not workers.is_chief(model.distribute_strategy):
        with workers.scratch_path() as path:
            tf.saved_model.save(root, path, functions)
        return None
    directory = atomic.next_version(base)
    with atomic.publishing(directory, assets_extra) as staging:
        tf.saved_model.save(root, staging, functions)
        _describe(staging, signatures)
    return directory


def _trace(model: Any, receiver_fn: Callable[[], Any]) -> tuple[Any, dict[str, SignatureDef]]:
    """A graph from the receiver's placeholders to the predictions, and its signatures."""
    signatures: dict[str, SignatureDef] = {}

    def serve() -> None:
        receiver: Any = receiver_fn() if callable(receiver_fn) else None
        if not hasattr(receiver, "receiver_tensors_alternatives"):
            raise TypeError(
                "HeadModel: serving_input_receiver_fn must be a function that returns a "
                f"ServingInputReceiver, got {receiver_fn if receiver is None else receiver!r}."
            )
        features, fed, alternatives = receiver
        logits = tf.function(lambda: model(features, training=False), autograph=False)()
        outputs = model.head.export_outputs(model.head.served_predictions(features, logits))
        signatures.update(build_all_signature_defs(fed, with_default(outputs), alternatives))

    return tf.compat.v1.wrap_function(serve, []), signatures


def _function(traced: Any, signature: SignatureDef) -> Any:
    """The part of the graph that a signature runs, as a function of dense tensors by key."""
    feeds, fetches = (
        {key: traced.graph.get_tensor_by_name(getattr(*field)) for key, field in fields.items()}
        for fields in (_input_fields(signature), dict(_fields(signature.outputs)))
    )
    pruned = traced.prune(list(feeds.values()), fetches)
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype, key) for key, tensor in feeds.items()]
    return tf.function(lambda *fed: pruned(*fed), autograph=False).get_concrete_function(*specs)


def _fields(infos: Mapping[str, Any]) -> Iterator[tuple[str, _Field]]:
    """Each dense tensor's key, and where the signature holds its name in the graph."""
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                yield f"{key}_{part}", (info.coo_sparse, f"{part}_tensor_name")
        elif info.HasField("composite_tensor"):
            for i, component in enumerate(info.composite_tensor.components):
                yield f"{key}_{i}", (component, "name")
        else:
            yield key, (info, "name")


def _input_fields(signature: SignatureDef) -> dict[str, _Field]:
    """`_fields` of the inputs, under distinct keys that can name a function's arguments."""
    fields: dict[str, _Field] = {}
    for key, field in _fields(signature.inputs):
        argument = re.sub(r"[^\w./-]", "_", key, flags=re.ASCII)
        while argument.lower() in map(str.lower, fields):
            argument += "_"
        fields[argument] = field
    return fields


def _describe(directory: str, signatures: Mapping[str, SignatureDef]) -> None:
    """Puts our signatures in the file, pointed at the tensors of the functions that were saved."""
    path = os.path.join(directory, "saved_model.pb")
    with tf.io.gfile.GFile(path, "rb") as file:
        saved = saved_model_pb2.SavedModel.FromString(file.read())
    for name, ours in signatures.items():
        theirs = saved.meta_graphs[0].signature_def[name]
        for key, field in _input_fields(ours).items():
            setattr(*field, theirs.inputs[key].name)
        for key, field in _fields(ours.outputs):
            setattr(*field, theirs.outputs[key].name)
        theirs.CopyFrom(ours)
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(saved.SerializeToString(deterministic=True))
    # The optional fingerprint is of the file as it was.
    if tf.io.gfile.exists(fingerprint := os.path.join(directory, "fingerprint.pb")):
        tf.io.gfile.remove(fingerprint)
