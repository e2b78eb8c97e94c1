"""A prepared session beside a plain one."""

import collections
import gc
import weakref

import pytest
import tensorflow as tf

from estimator_heads.runner.prepared_session import PreparedSession
from tests import graphs
from tests.graphs import v1

Pair = collections.namedtuple("Pair", "first second")


def test_any_fetches_give_what_a_plain_session_does():
    with graphs.new_graph():
        one, two = tf.constant(1), v1.placeholder_with_default(2, [], "two")
        plain, prepared = v1.Session(), PreparedSession.converted(v1.Session())
        changing = [one]
        kinds = [one, one.op, "two:0", [], [one, two], (one, two), Pair(one, two), [[one], two]]
        kinds += [{"a": one, "b": two}, {"b": one, "a": two}, tf.sparse.from_dense([one])]
        variable, ragged = tf.Variable("text"), tf.ragged.constant([[1], []])
        kinds += [[variable, variable, variable.value(), one, one], {"r": ragged, "e": {}}]
        for session in (plain, prepared):
            session.run(variable.initializer)
        for fetches in kinds * 2:
            assert repr(prepared.run(fetches)) == repr(plain.run(fetches))
        assert prepared.run(changing) == [1]
        changing[0] = two
        assert (prepared.run(changing), prepared.run(changing, {two: 5})) == ([2], [5])
        assert [prepared.run(one + step) for step in range(70)] == list(range(1, 71))


def test_errors_and_traces_are_kept():
    with graphs.new_graph():
        session, metadata = PreparedSession.converted(v1.Session()), v1.RunMetadata()
        with pytest.raises(tf.errors.InvalidArgumentError) as raised:
            session.run(unfed := v1.placeholder(tf.float32))
        assert raised.value.op is unfed.op
        session.run(tf.constant(1), options=v1.RunOptions(trace_level=1), run_metadata=metadata)
        assert metadata.step_stats.dev_stats


def test_a_closed_session_is_freed_without_a_collection():
    with graphs.new_graph():
        session = PreparedSession.converted(v1.Session())
        session.run([tf.constant(1)])
    gc.disable()
    try:
        session.close()
        reference = weakref.ref(session)
        del session
        assert reference() is None
    finally:
        gc.enable()
