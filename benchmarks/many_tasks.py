"""Evaluating many binary tasks in a graph: the wait for the first batch, and each step after."""

import time

import tensorflow as tf

import estimator_heads as eh
from benchmarks import data, floors
from benchmarks.race import FLOOR, HAS_ESTIMATOR, OURS, Contender, Race, per_call

v1 = tf.compat.v1
ROWS = 512


class Evaluation:
    """`build(weights, logits, labels)` gives an update op, and a function of a session."""

    def __init__(self, build, tasks):
        self._build, self._batch, self._session = build, data.binary(ROWS, tasks), None

    def start(self):
        """The seconds from an empty graph to the end of the first batch."""
        if self._session is not None:
            self._session.close()
        began = time.perf_counter()
        with tf.Graph().as_default():
            inputs = [v1.placeholder(tf.float32, [None, x.shape[1]]) for x in self._batch]
            self._update, self._read = self._build(*inputs)
            self._feed, self._session = dict(zip(inputs, self._batch, strict=True)), v1.Session()
            self._session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            self.step()
        return time.perf_counter() - began

    def step(self):
        self._session.run(self._update, self._feed)

    def answer(self):
        if self._session is None:
            self._first_start = self.start()
        return self._read(self._session)

    def time_a_start(self):
        """The peer's start takes minutes, so the one that gave the answer counts too."""
        return vars(self).pop("_first_start", None) or self.start()


def _from_spec(spec, wanted):
    values = {key: value for key, (value, _) in spec.eval_metric_ops.items() if wanted(key)}
    update = tf.group([update for _, update in spec.eval_metric_ops.values()])
    return update, lambda session: session.run(values)


def multi_head(library, names, wanted=lambda key: True):
    def build(weights, logits, labels):
        head = library.MultiHead([library.BinaryClassHead(name, name=name) for name in names])
        features, labels = (
            dict(zip(names, tf.split(x, len(names), 1), strict=True)) for x in (weights, labels)
        )
        return _from_spec(head.create_estimator_spec(features, "eval", logits, labels), wanted)

    return build


def multi_task_head(names):
    def build(weights, logits, labels):
        head = eh.MultiTaskBinaryHead(names, weight_column="w")
        return _from_spec(head.create_estimator_spec({"w": weights}, "eval", logits, labels), bool)

    return build


def _by_hand(names):
    def build(*batch):
        sums, suffixes = floors.BinarySums(len(names)), [f"/{name}" for name in names]
        sums.update(*batch)
        return sums.ops, lambda session: sums.results(session.run(sums.state), suffixes)

    return build


def _races(title, names, ours, theirs, goals):
    builds = {OURS: ours, **({"tf.estimator": theirs()} if HAS_ESTIMATOR else {})}
    builds[FLOOR] = _by_hand(names)
    runs = {who: Evaluation(build, len(names)) for who, build in builds.items()}
    starts = {who: Contender(run.answer, run.time_a_start) for who, run in runs.items()}
    yield Race(f"{title}, start", goals[0], starts, rounds=5)
    steps = {who: Contender(r.answer, lambda r=r: per_call(r.step)) for who, r in runs.items()}
    yield Race(f"{title}, step", goals[1], steps)


def task_names(count):
    return [f"task{index}" for index in range(count)]


def twelve_heads():
    names = task_names(12)
    ours, theirs = multi_head(eh, names), lambda: multi_head(tf.estimator, names)
    yield from _races("MultiHead of 12", names, ours, theirs, (10, 2.5))


def forty_eight_tasks():
    names, shared = task_names(48), ("auc", "accuracy/", "average_loss/")
    ours = multi_task_head(names)

    def theirs():
        return multi_head(tf.estimator, names, lambda key: key.startswith(shared))

    yield from _races("MultiTaskBinaryHead of 48", names, ours, theirs, (100, 5))
