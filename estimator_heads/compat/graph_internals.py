"""Each private name of TensorFlow's graphs that the library needs."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import cast

import tensorflow as tf
from tensorflow.python.framework import ops, tensor_shape
from tensorflow.python.ops import (
    cond_v2,
    control_flow_ops,
    control_flow_util,
    resource_variable_ops,
    summary_ops_v2,
    while_v2,
)

from estimator_heads.compat.patching import replaced


def orders_its_ops(graph: tf.Graph) -> bool:
    """Whether a graph runs every write, in program order, as a `tf.function` does."""
    return getattr(graph, "experimental_acd_manager", None) is not None


def order_ops_of_new_bodies(graph: tf.Graph, on: bool) -> None:
    """Has the loops and branches that a graph gets from now on do so, as in a `tf.function`."""
    graph._add_control_dependencies = on or orders_its_ops(graph)


@contextlib.contextmanager
def control_flow_version(v2: bool) -> Iterator[None]:
    """Sets the process's version of control flow for the length of a block."""
    with replaced(control_flow_util, "ENABLE_CONTROL_FLOW_V2", v2):
        yield


def v2_shapes() -> contextlib.AbstractContextManager[None]:
    """Makes a shape's sizes integers or `None` for a block, even after `disable_v2_behavior`."""
    return replaced(tensor_shape, "_TENSORSHAPE_V2_OVERRIDE", True)


@contextlib.contextmanager
def with_v2_shapes_and_loops() -> Iterator[None]:
    """Undoes those two parts of `disable_v2_behavior` for a block, except in a v1 loop."""
    loops = contextlib.nullcontext() if is_in_v1_control_flow() else control_flow_version(v2=True)
    with v2_shapes(), loops:
        yield


@contextlib.contextmanager
def building_for_xla() -> Iterator[None]:
    """Gives the current graph's new loops, branches and gradients the forms that XLA takes.

    TensorFlow and Keras look for an XLA context in a graph and in those around it. It goes into an
    empty outer graph, because in this one it would forbid most ways of making a variable.
    """
    outer = tf.compat.v1.get_default_graph().outer_graph = tf.Graph()
    outer._set_control_flow_context(control_flow_ops.XLAControlFlowContext())
    try:
        with control_flow_version(v2=True):
            yield
    finally:
        outer._set_control_flow_context(None)


def called_graphs(op: tf.Operation) -> Iterator[tf.Graph]:
    """The bodies of the functions that an op calls. Only their names are public."""
    for value in op.node_def.attr.values():
        for name in filter(None, (function.name for function in (value.func, *value.list.func))):
            # A v1 `Defun`, of which `tf.nn.ctc_loss` makes some, keeps no graph.
            if (body := _body_named(name, op.graph)) is not None:
                yield body


def loop_body(loop: tf.Operation) -> tf.Graph:
    return _body_named(loop.get_attr("body").name, loop.graph)


def _body_named(name: str, graph: tf.Graph) -> tf.Graph | None:
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return getattr(graph._get_function(name), "graph", None)


def own_gradient(op: tf.Operation) -> Callable[..., object] | None:
    """The function that differentiates this op, unless it is that of all ops of its type."""
    has_its_own = op._gradient_function or "_gradient_op_type" in op.node_def.attr
    return ops.get_gradient_function(op) if has_its_own else None


def read_only_inputs(op: tf.Operation) -> Collection[int]:
    """The positions of the variables that a loop, branch or function only reads."""
    return set(op.node_def.attr["_read_only_resource_inputs"].list.i)


def rewire(op: tf.Operation, index: int, source: tf.Tensor) -> None:
    """Changes an input of an op that no session has run yet."""
    op._update_input(index, source)


def add_control_input(op: tf.Operation, earlier: tf.Operation) -> None:
    """Makes an op that no session has run yet wait for another."""
    if earlier not in op.control_inputs:
        op._add_control_input(earlier)


def when_traced(body: tf.Graph, finish: Callable[[], None]) -> None:
    """Calls `finish` when the loop body or branch that is being traced has its outputs."""
    body._add_scope_exit_callback(finish)


def is_in_v1_control_flow() -> bool:
    """Whether ops are now built in a v1 loop or branch, which has no graph of its own."""
    return tf.compat.v1.get_default_graph()._get_control_flow_context() is not None


def is_in_a_v1_loop(op: tf.Operation | None = None) -> bool:
    """Whether an op, or else the next one to be built, is in a loop of v1 control flow."""
    context = (op or tf.compat.v1.get_default_graph())._get_control_flow_context()
    return control_flow_util.GetContainingWhileContext(context) is not None


def v1_conditions(op: tf.Operation) -> Iterator[tf.Tensor]:
    """The conditions of the v1 branches that an op is in."""
    context = op._get_control_flow_context()
    while context is not None:
        if context.IsCondContext():
            yield context.pred
        context = context.outer_context


def loop_with_a_body(
    condition: Callable[..., tf.Tensor],
    body: Callable[..., list[tf.Tensor]],
    start: list[tf.Tensor],
) -> list[tf.Tensor]:
    """A loop as TensorFlow 2 builds it, even in a program that has turned that off."""
    return list(while_v2.while_loop(condition, body, start, parallel_iterations=1, back_prop=False))


def branch_with_bodies(
    condition: tf.Tensor, if_true: Callable[[], tf.Tensor], if_false: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """The same for a branch."""
    return cond_v2.cond_v2(condition, if_true, if_false)


def import_nodes(
    definition: tf.compat.v1.GraphDef, inputs: Mapping[str, tf.Tensor], source: tf.Graph
) -> dict[str, tf.Operation]:
    """Adds nodes to the current graph, with the functions of `source` that they may call.

    Returns:
        The new op for each node's name.
    """
    graph = tf.compat.v1.get_default_graph()
    for function in list(source._functions.values()):
        graph._add_function_recursive(function)
    names = [node.name for node in definition.node]
    imported = tf.graph_util.import_graph_def(definition, dict(inputs), names, "copy")
    return dict(zip(names, imported, strict=True))


def set_attribute(op: tf.Operation, name: str, value: tf.compat.v1.AttrValue) -> None:
    op._set_attr(name, value)


def seen_from(op: tf.Operation, viewer: tf.Operation | None) -> tf.Operation | None:
    """An op that the `viewer`, or the next op to be built, can wait for in place of `op`.

    That is `op` itself, unless it is in a v1 branch: waiting for a branch that is not taken would
    silence the viewer too. Gives `None` across the border of a v1 loop, where there is no such op.
    """
    graph = op.graph
    here = graph._get_control_flow_context()
    target = here if viewer is None else viewer._get_control_flow_context()
    loop_of = control_flow_util.GetContainingWhileContext
    if loop_of(op._get_control_flow_context()) is not loop_of(target):
        return None
    while not control_flow_util.IsContainingContext(target, op._get_control_flow_context()):
        branch = op._get_control_flow_context()
        if not branch.IsCondContext():
            break
        graph._set_control_flow_context(branch)
        with tf.control_dependencies([op]):
            taken = tf.identity(branch.pivot)
        graph._set_control_flow_context(branch.outer_context)
        not_taken = branch.pivot.op.inputs[0].op.outputs[1 - branch.branch]
        op = control_flow_ops.merge([taken, not_taken])[0].op
        graph._set_control_flow_context(here)
    return op


def restore_the_name_of_tensor() -> None:
    """tf-slim looks for `Tensor` in a private module that it has left."""
    vars(ops).setdefault("Tensor", tf.Tensor)


def symbolic_tensor_class() -> type:
    return cast(type, ops.SymbolicTensor)


def compares_by_value_eagerly() -> bool:
    """False after `disable_v2_behavior`, when `==` asks whether two tensors are one object."""
    return bool(tf.Tensor._USE_EQUALITY)


def was_loaded(variable: tf.Variable) -> bool:
    """Whether `tf.saved_model.load` made a variable. It lists none as trainable in a graph."""
    return isinstance(variable, resource_variable_ops.UninitializedVariable)


def set_constraint(variable: tf.Variable, constraint: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Gives a variable the constraint that optimizers apply. Only its constructor takes one."""
    variable._constraint = constraint


def has_summary_writer() -> bool:
    """Whether the program has made a `tf.summary` writer the default."""
    return summary_ops_v2._summary_state.writer is not None


def summary_condition() -> bool | tf.Tensor:
    """What the innermost `tf.summary.record_if` says, or true outside any."""
    condition = summary_ops_v2._summary_state.is_recording
    return True if condition is None else condition() if callable(condition) else condition


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """Builds ops in the v1 loop or branch of `op`, free of the current control dependencies."""
    with tf.control_dependencies(None):
        op.graph._set_control_flow_context(op._get_control_flow_context())
        yield


def create_op(
    kind: str,
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    attributes: Mapping[str, tf.compat.v1.AttrValue],
) -> tf.Operation:
    """Builds an op from its raw attributes, and tells any tape of it, as `tf.raw_ops` would."""
    graph = tf.compat.v1.get_default_graph()
    op = graph._create_op_internal(kind, list(inputs), list(dtypes), attrs=dict(attributes))
    recorded = [part for each in op.op_def.attr for part in (each.name, op.get_attr(each.name))]
    tf.__internal__.record_gradient(kind, list(inputs), tuple(recorded), op.outputs)
    return op


def set_device(op: tf.Operation, device: str) -> None:
    """Puts an op on a device, and frees it from the ops that it was to be colocated with."""
    op._clear_attr("_class")
    op._set_device(device)


def without_colocation_in_functions() -> contextlib.AbstractContextManager[None]:
    """For a block that builds one function on several devices.

    When TensorFlow inlines functions, it ties together their ops that have the same name.
    """
    return replaced(
        tf.__internal__.FuncGraph, "colocate_with", lambda *_, **__: contextlib.nullcontext()
    )
