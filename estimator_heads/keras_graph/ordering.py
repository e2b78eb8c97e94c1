"""Makes the reads and writes of a step happen in the order in which the program wrote them.

A v1 graph orders only ops that pass tensors to each other, so two updates of one batch norm would
both start from the old statistics. This adds the missing control edges. It adds them only among
ops that the step runs anyway: a saver or a hook that reads a variable must not set off a write.
"""

import collections
from collections.abc import Iterable

import tensorflow as tf

from estimator_heads import graphs, validation
from estimator_heads.compat import graph_internals
from estimator_heads.keras_graph.record import Activity, Record
from estimator_heads.keras_graph.writes import Step

_TAKES_A_BATCH = ("IteratorGetNext", "OptionalGetValue", "QueueDequeue")


def put_in_order(record: Record, step: Step) -> dict[tf.Operation, tf.Operation]:
    """Orders a step's writes and reads. Returns the op to run for each of the writes."""
    if not step.writes:
        return {}
    running = step.needed | graphs.ancestors(step.writes, stop=step.needed.__contains__)
    batches = [op for op in running if _takes_a_batch(op)]
    edges = _Edges(record, step)
    handles = {handle.ref() for op in step.writes for handle in graphs.written_handles(op)}
    for handle in sorted((each.deref() for each in handles), key=lambda h: step.position[h.op]):
        accesses = graphs.accesses(handle) & (running | step.left_to_the_lead)
        writes, reads = _in_turns(step, handle, accesses)
        # A write that needs no input would be made once more, in the run that finds the input over.
        edges.add(writes[0], [op for op in batches if step.position[op] < step.position[writes[0]]])
        for turn, write in enumerate(writes):
            edges.add(write, [op for op in reads[turn] if op in running] + writes[:turn][-1:])
            for read in reads[turn + 1]:
                edges.add(read, [write])
    done = {write: _runnable_from_here(record, write) for write in step.writes}
    return {write: op for write, op in done.items() if op is not None}


def _takes_a_batch(op: tf.Operation) -> bool:
    return bool(op.type.startswith(_TAKES_A_BATCH) and not op.type.endswith("AsOptional"))


def _in_turns(
    step: Step, handle: tf.Tensor, accesses: Iterable[tf.Operation]
) -> tuple[list[tf.Operation], dict[int, list[tf.Operation]]]:
    """A variable's writes in order, and its reads by how many of those writes they come after.

    Where another tower would have made its second write, its reads see the lead's second write.
    """
    writes, reads = [], collections.defaultdict(list)
    left_to_the_lead: collections.Counter[range | None] = collections.Counter()
    for op in sorted(accesses, key=step.position.__getitem__):
        is_a_write = any(written is handle for written in graphs.written_handles(op))
        if is_a_write and op in step.writes:
            writes.append(op)
            continue
        tower = step.tower_of(op)
        if not is_a_write or op.type in graphs.CALLS:
            reads[len(writes) + left_to_the_lead[tower]].append(op)
        if is_a_write and op in step.left_to_the_lead and tower is not None:
            left_to_the_lead[tower] += 1
    return writes, reads


class _Edges:
    """Adds control edges, except those that an optimizer's own ops make needless."""

    def __init__(self, record: Record, step: Step) -> None:
        self._record, self._step = record, step
        self._before_optimizers: dict[int, set[tf.Operation]] = {}

    def add(self, op: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
        for other in earlier:
            if not self._is_ordered_already(other, op):
                seen = graph_internals.seen_from(_finished(self._record, other), op)
                if seen is not None:
                    graph_internals.add_control_input(_started(self._record, op), seen)

    def _is_ordered_already(self, earlier: tf.Operation, later: tf.Operation) -> bool:
        span = self._step.writes.get(later) or self._step.writes.get(earlier)
        if span is None or span.activity is not Activity.OPTIMIZER_STEP:
            return False
        inside = range(span.start, span.stop or span.start)
        if self._step.position[later] not in inside:
            return False
        if id(span) not in self._before_optimizers:
            self._before_optimizers[id(span)] = graphs.ancestors(span.inputs)
        return (
            self._step.position[earlier] in inside or earlier in self._before_optimizers[id(span)]
        )


def _started(record: Record, op: tf.Operation) -> tf.Operation:
    """An op to delay in place of `op`.

    TensorFlow drops a call's control input if a data input implies it, and then inlines the call,
    whose writes may not use that data. It never drops an assertion.
    """
    if op.type not in graphs.CALLS:
        return op
    if op not in record.started:
        with graph_internals.beside(op):
            record.started[op] = tf.raw_ops.Assert(condition=True, data=[0])
        graph_internals.add_control_input(op, record.started[op])
    return record.started[op]


def _finished(record: Record, op: tf.Operation) -> tf.Operation:
    """An op to wait for in place of `op`, since a loop or branch runs only for its outputs."""
    if op.type not in graphs.CALLS or not op.outputs:
        return op
    if op not in record.finished:
        with graph_internals.beside(op):
            values = [tf.identity(value) for value in op.outputs if value.dtype != tf.resource]
            record.finished[op] = tf.group(values or op)
    return record.finished[op]


def _runnable_from_here(record: Record, write: tf.Operation) -> tf.Operation | None:
    done = graph_internals.seen_from(_finished(record, write), None)
    if done is None:
        validation.warn(
            f"Keras's write {write.name!r} is inside a v1 while loop, where it may never run. Call "
            "tf.compat.v1.enable_control_flow_v2(), or call the layer outside the loop."
        )
    return done
