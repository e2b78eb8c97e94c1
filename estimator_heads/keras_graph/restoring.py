"""Restores a checkpoint into the graph of a `model_fn`, whichever version or head wrote it."""

import os
from collections.abc import Mapping

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.checkpoints import matching
from estimator_heads.checkpoints.matching import Entry
from estimator_heads.compat import savers
from estimator_heads.compat.patching import Function
from estimator_heads.keras_graph import averages, former_names
from estimator_heads.keras_graph import record as records
from estimator_heads.keras_graph.record import Record

_REMEDY = "Use a new model_dir. WarmStartSettings can carry over the variables that still fit."


def restore(
    original: Function, saver: tf.compat.v1.train.Saver, sess: tf.compat.v1.Session, save_path: str
) -> None:
    """Wraps `Saver.restore`, which in an Estimator's graph does some things more.

    Variables are also found under their former names. State that a checkpoint may well lack starts
    afresh, such as the seeds of dropout. Anything else that does not fit gets one short error.
    Outside training, weights are replaced with their moving averages.
    """
    record = None if sess is None or save_path is None else records.of_graph(sess.graph)
    path = "" if record is None else os.fsdecode(save_path)
    if record is None or record.mode is None or not tf.io.gfile.exists(f"{path}.index"):
        original(saver, sess, save_path)
        return
    stored, saved = matching.entries_of(path), savers.saved_by_name(saver)
    wanted = {
        name: Entry(*form) for name, each in saved.items() if (form := savers.form(saver, each))
    }
    sources = {name: name for name in saved}
    if matching.OBJECT_GRAPH not in stored:  # TensorFlow matches that kind by its own means.
        sources |= _renamed(record, wanted, stored)
        fresh = _fresh_variables(record, {name for name in saved if sources[name] not in stored})
        fresh = {name: variable for name, variable in fresh.items() if name in saved}
        sources = {name: source for name, source in sources.items() if name not in fresh}
        found = {name: stored[source] for name, source in sources.items() if source in stored}
        matching.check_fit(path, {n: wanted[n] for n in wanted if n in sources}, found, _REMEDY)
        sess.run([part.initializer for each in fresh.values() for part in graphs.parts(each)])
    if list(sources.values()) == list(saved):
        original(saver, sess, path)
    else:
        while sources:  # A saver reads each name once, and counters may share the global step.
            names = {source: name for name, source in sources.items()}
            part = {source: saved[name] for source, name in names.items()}
            original(savers.saver_of(part, sess.graph), sess, path)
            sources = {name: source for name, source in sources.items() if names[source] != name}
    if record.mode != "train":
        averages.load_into_weights(sess, path)


def _renamed(
    record: Record, wanted: Mapping[str, Entry], stored: Mapping[str, Entry]
) -> dict[str, str]:
    """The stored name of each variable that the checkpoint has under a former name."""
    missing = wanted.keys() - stored.keys()
    if not missing:
        return {}
    unclaimed = stored.keys() - wanted.keys()
    weights = {name for name in unclaimed if not former_names.is_a_keras_2_slot(name, stored)}
    found = matching.find_renamed(missing, weights, former_names.of_weights(record))
    patterns = former_names.of_optimizer_state(record, found) | former_names.of_v1_slots(
        missing, found
    )
    found |= matching.find_renamed(missing - found.keys(), unclaimed - {*found.values()}, patterns)
    counters = missing.intersection(former_names.step_counters(record))
    found = dict.fromkeys(counters, "global_step") | found
    if found:
        tf.get_logger().info("Restoring these variables from their former names: %s", found)
    return found


def _fresh_variables(record: Record, missing: set[str]) -> dict[str, tf.Variable]:
    """Those that are initialized and not restored. Every session initializes a local one anyway."""
    local = record.graph.get_collection(tf.compat.v1.GraphKeys.LOCAL_VARIABLES)
    optional = [
        v for v in record.optional_variables + local if graphs.checkpoint_name(v) in missing
    ]
    return {graphs.checkpoint_name(v): v for v in record.unrestored_variables + optional}
