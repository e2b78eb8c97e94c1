"""The weights that a `model_fn` loads or sets, which a model with no checkpoint starts from.

They are fed to the variables' initializers, so that they stay out of the graph. A warm start
replaces an initializer, and so overrules them.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import graph_internals
from estimator_heads.compat.patching import Function
from estimator_heads.keras_graph import record as records
from estimator_heads.keras_graph import spans, writes
from estimator_heads.keras_graph.record import Activity, Record
from estimator_heads.type_aliases import TensorLike

Scaffold = tf.compat.v1.train.Scaffold
Feed = Mapping[object, object]


def is_start_value(record: Record, variable: tf.Variable, value: TensorLike) -> bool:
    """Whether assigning a value now sets where the variable starts, and is no part of the step."""
    activity = records.activity.get()
    if not graphs.is_in_a_graph(variable) or variable.graph is not record.graph:
        return False
    if activity is Activity.RESET:
        return not writes.is_written_in_the_step(variable)
    if activity is not None:
        return activity is Activity.SETUP
    is_conditional = (
        tf.compat.v1.get_default_graph() is not record.graph
        or graph_internals.is_in_v1_control_flow()
    )
    # `TPUEstimator` calls the whole `model_fn` inside a loop.
    return _is_fixed(value) and (not is_conditional or compat.tpu_shard_count() is not None)


def set_start_value(record: Record, variable: tf.Variable, value: TensorLike) -> None:
    for part in graphs.parts(variable):
        record.start_writes.pop(part.op, None)
        record.start_values_set_at[part.op] = record.graph.version
    if not _is_fixed(value):
        _start_from_other_variables(record, variable, value)
        return
    array = np.array(_evaluate(record, value), variable.dtype.as_numpy_dtype)
    if not variable.shape.is_compatible_with(array.shape):
        raise ValueError(
            f"The value for {graphs.checkpoint_name(variable)!r} must have shape {variable.shape}, "
            f"got {array.shape}."
        )
    for part in graphs.parts(variable):
        record.start_values[_initial_value(part)] = array


def start_value(record: Record, variable: tf.Variable) -> npt.ArrayLike:
    """The value that a variable will start from. If that is random, it is drawn now, and kept."""
    first = graphs.parts(variable)[0]
    if first.op in record.start_writes:
        return _evaluate(record, record.start_writes[first.op].inputs[1])
    if _initial_value(first) not in record.start_values:
        set_start_value(record, variable, _evaluate(record, _initial_value(first)))
    return np.array(record.start_values[_initial_value(first)])


def keep_setup_writes(record: Record, step: writes.Step) -> None:
    """Has a model start with what a `build` assigned to TensorFlow's own variables, too."""
    for write in step.made_in_setup:
        variable = graphs.written_variables(write)[0]
        is_outdated = step.position[write] < record.start_values_set_at.get(variable, 0)
        if not is_outdated and not _needs_more_than_variables(write):
            record.start_writes[variable] = write
    in_order = sorted(record.start_writes.items(), key=lambda item: step.position[item[1]])
    record.start_writes = dict(in_order)


def feed_start_values(original: Function, scaffold: Scaffold) -> Feed | None:
    """Wraps `Scaffold.init_feed_dict`."""
    return _with_start_values(original(scaffold), tf.compat.v1.global_variables)


def feed_local_start_values(original: Function, scaffold: Scaffold) -> Feed | None:
    """Wraps `Scaffold.local_init_feed_dict`."""
    return _with_start_values(original(scaffold), tf.compat.v1.local_variables)


def run_start_writes(original: Function, scaffold: Scaffold) -> Function | None:
    """Wraps `Scaffold.init_fn`, which runs after the initializers if there is no checkpoint."""
    record, init_fn = records.current(), original(scaffold)
    if record is None or not record.start_writes:
        return init_fn  # type: ignore[no-any-return]

    def write_then_initialize(session: tf.compat.v1.Session) -> None:
        wave: dict[tf.Operation, tf.Operation] = {}
        for variable, assignment in record.start_writes.items():
            # Assignments share a run until one of them reads what another has set.
            if not graphs.ancestors(each.op for each in assignment.inputs[1:]).isdisjoint(wave):
                session.run(list(wave.values()))
                wave = {}
            wave[variable] = assignment
        session.run(list(wave.values()))
        if init_fn is not None:
            init_fn(session)

    return write_then_initialize


def _with_start_values(
    feed: Feed | None, variables: Callable[[], Iterable[tf.Variable]]
) -> Feed | None:
    record = records.current()
    if record is None or not record.start_values:
        return feed
    resources = [part for each in variables() for part in graphs.parts(each)]
    fed = [tensor for part in resources for tensor in part.initializer.inputs[1:]]
    # An initializer of one variable may also compute from the initial value of another.
    sources = graphs.ancestors(tensor.op for tensor in fed)
    ours = {tensor: array for tensor, array in record.start_values.items() if tensor.op in sources}
    return {**(feed or {}), **ours}


def _initial_value(variable: tf.Variable) -> tf.Tensor:
    return variable.initializer.inputs[1]


def _start_from_other_variables(record: Record, variable: tf.Variable, value: tf.Tensor) -> None:
    """The others' values are known only after the initializers, since a warm start may set them."""
    with spans.recording(record, Activity.SETUP):
        for part in graphs.parts(variable):
            cast = tf.cast(value, part.dtype)
            assignment = tf.raw_ops.AssignVariableOp(resource=part.handle, value=cast)
            record.start_writes[part.op] = assignment
    if _needs_more_than_variables(assignment):
        raise ValueError(
            f"The start value of {graphs.checkpoint_name(variable)!r} must be known before the "
            f"first step, got {value.name!r}, which depends on the input."
        )


def _needs_more_than_variables(write: tf.Operation) -> bool:
    """Whether a write needs the input, or the name of a file to restore from."""
    sources = graphs.ancestors(tensor.op for tensor in write.inputs)
    others = (op for op in sources if op.type not in ("VarHandleOp", "ReadVariableOp"))
    return any(_varies(op) or op.type == "RestoreV2" for op in others)


def _is_fixed(value: object) -> bool:
    """Whether a value is computed from neither the input nor any variable."""
    if isinstance(value, list | tuple):
        return all(map(_is_fixed, value))
    if not tf.is_symbolic_tensor(value):
        return not tf.is_tensor(value) or isinstance(value, tf.Tensor)
    return not any(map(_varies, graphs.ancestors([value.op], stop=_varies)))


def _varies(op: tf.Operation) -> bool:
    is_random = "Random" in op.type or op.type == "TruncatedNormal"
    is_stateful = op.op_def.is_stateful and not is_random and op.type not in ("RestoreV2", "Assert")
    return bool(is_stateful or op.type.startswith("Placeholder"))


def _evaluate(record: Record, value: TensorLike) -> npt.ArrayLike:
    """A value at the start, computed in a graph of its own since this one is not finished."""
    if isinstance(value, list | tuple):
        return [_evaluate(record, entry) for entry in value]
    if not tf.is_symbolic_tensor(value):
        return value.numpy() if isinstance(value, tf.Tensor) else value
    sources = graphs.ancestors([value.op])
    variables = {p.op: v for v in tf.compat.v1.global_variables() for p in graphs.parts(v)}
    feed, definition = {}, tf.compat.v1.GraphDef()
    for op in sources:
        if op.type == "ReadVariableOp" and (owner := graphs.variable_op(op.inputs[0])) in variables:
            feed[op.outputs[0].name] = start_value(record, variables[owner])
        elif _varies(op) and op.type != "VarHandleOp":
            raise ValueError(
                f"In a model_fn, Keras can read only weights that are known before the first step, "
                f"got {value.name!r}, which depends on {op.name!r}."
            )
        node = definition.node.add()
        node.CopyFrom(op.node_def)
        node.ClearField("device")
        with contextlib.suppress(KeyError):
            del node.attr["_class"]  # It names ops that are not copied.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.import_graph_def(definition, name="")
        return np.asarray(session.run(value.name, feed))
