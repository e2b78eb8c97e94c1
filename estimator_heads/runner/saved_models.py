"""Writes a model's prediction graph and a checkpoint's weights as a SavedModel."""

import tensorflow as tf

from estimator_heads.export.receivers import ReceiverFn
from estimator_heads.export.signatures import DEFAULT_KEY, build_all_signature_defs
from estimator_heads.runner.models import Model
from estimator_heads.runner.sessions import session_config

_v1 = tf.compat.v1
# The key is a tuple because a graph exports only those collections that have string keys.
_IS_AN_EXPORT = ("estimator_heads", "is an export")


def is_being_written() -> bool:
    """Whether the current graph is that of an export."""
    return bool(_v1.get_collection(_IS_AN_EXPORT))


def write(
    model: Model,
    directory: str,
    receiver_fn: ReceiverFn,
    as_text: bool,
    strip_default_attrs: bool,
) -> None:
    """Writes the SavedModel into `directory`. See `Estimator.export_savedmodel`."""
    with model.new_graph(), _v1.Session(config=session_config(model.config)) as session:
        _v1.add_to_collection(_IS_AN_EXPORT, True)
        receiver = receiver_fn()
        if not hasattr(receiver, "receiver_tensors"):
            raise ValueError(
                f"serving_input_receiver_fn must return a ServingInputReceiver, got {receiver!r}."
            )
        spec, _ = model.build(lambda: (receiver.features, None))
        signatures = build_all_signature_defs(
            receiver.receiver_tensors, spec.export_outputs, receiver.receiver_tensors_alternatives
        )
        if DEFAULT_KEY not in signatures:
            tf.get_logger().warning("The export has no %s, only %s.", DEFAULT_KEY, list(signatures))
        saver = spec.scaffold.saver or _v1.train.Saver(sharded=True)
        # A server runs this op after loading, which fills the lookup tables.
        main_op = spec.scaffold.local_init_op
        if main_op is None:
            main_op = _v1.train.Scaffold.default_local_init_op()
        saver.restore(session, model.checkpoint)
        builder = _v1.saved_model.Builder(directory)
        builder.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            signatures,
            assets_collection=_v1.get_collection(_v1.GraphKeys.ASSET_FILEPATHS),
            clear_devices=True,
            main_op=main_op,
            strip_default_attrs=strip_default_attrs,
            saver=saver,
        )
        builder.save(as_text)
