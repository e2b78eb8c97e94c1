"""Steps under XLA: timed on the CPU, measured by a compiler, or stored for `on_device.py`.

python -m benchmarks.xla <directory>
"""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from benchmarks import data, floors
from benchmarks.race import FLOOR, OURS, Race, repeating
from estimator_heads.tpu import compiler

ROWS, CLASSES, TASKS, KERAS = 1024, 32_000, 48, "Keras"
_SAMPLE = 10_000  # Of a large result, this many evenly spaced entries are stored.


@dataclasses.dataclass
class Work:
    """`contenders` are functions of the arrays that `data.<source>(*sizes)` gives."""

    name: str
    source: str
    sizes: tuple[int, int]
    contenders: dict[str, Callable]

    def batch(self):
        return [tf.constant(array) for array in getattr(data, self.source)(*self.sizes)]


def _with_gradient(loss_fn):
    def step(weights, logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = loss_fn(weights, logits, labels)
        return [loss, tape.gradient(loss, logits) * ROWS]

    return step


def _loss_of(head):
    return _with_gradient(lambda w, logits, labels: head.loss(labels, logits, {"w": w}))


def _update_of(head):
    metrics = head.metrics()

    def step(weights, logits, labels):
        head.update_metrics(metrics, {"w": weights}, logits, labels)
        return [step.state.read_value()[:1]]  # The sum of the losses.

    step.state = metrics["average_loss"].accumulator.variable
    return step


def _multi_class_loss(smoothing):
    def keras(weights, logits, labels):
        if not smoothing:
            return tf.keras.losses.SparseCategoricalCrossentropy(True)(
                labels, logits, weights[:, 0]
            )
        loss = tf.keras.losses.CategoricalCrossentropy(True, smoothing)
        return loss(tf.one_hot(labels[:, 0], CLASSES), logits, weights[:, 0])

    return {
        OURS: _loss_of(eh.MultiClassHead(CLASSES, "w", label_smoothing=smoothing)),
        FLOOR: lambda *batch: floors.softmax_loss_and_gradient(*batch, smoothing),
        KERAS: _with_gradient(keras),
    }


def _multi_class_update():
    floor, kinds = floors.MultiClassSums(), tf.keras.metrics
    keras = [
        kinds.SparseCategoricalCrossentropy(from_logits=True),
        kinds.SparseCategoricalAccuracy(),
    ]

    def update_keras(weights, logits, labels):
        for metric in keras:
            metric.update_state(labels, logits, weights[:, 0])

    return {
        OURS: _update_of(eh.MultiClassHead(CLASSES, "w")),
        FLOOR: lambda weights, logits, labels: floor.update(logits, labels),
        KERAS: update_keras,
    }


def _top_five():
    head = eh.MultiClassHead(CLASSES, top_k=5)

    def floor(weights, logits, labels):
        return list(floors.top_k(logits, 5, width=128).values())

    keys = ["top_k_class_ids", "top_k_probabilities"]
    return {
        OURS: lambda weights, logits, labels: list(head.predictions(logits, keys).values()),
        FLOOR: floor,
    }


def works():
    tasks = eh.MultiTaskBinaryHead([f"task{i}" for i in range(TASKS)], weight_column="w")
    classes, binary = ("weighted_multi_class", (ROWS, CLASSES)), ("binary", (ROWS, TASKS))
    yield Work("Loss and gradient, 1,024 x 32,000", *classes, _multi_class_loss(0))
    yield Work("The same, smoothed", *classes, _multi_class_loss(0.1))
    yield Work("Its metric update", *classes, _multi_class_update())
    yield Work("Its top 5", *classes, _top_five())
    by_hand = _with_gradient(lambda *batch: floors.binary_loss(*batch) * TASKS)
    yield Work("Loss and gradient, 48 tasks", *binary, {OURS: _loss_of(tasks), FLOOR: by_hand})
    sums = floors.BinarySums(TASKS)
    updates = {OURS: _update_of(tasks), FLOOR: lambda *batch: sums.update(*batch, scatter=True)}
    yield Work("Their metric update", *binary, updates)


def compiled_loss():
    """Beside TensorFlow's fused op, which XLA compiles too."""

    def fused(weights, logits, labels):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels[:, 0], logits)
        return tf.reduce_mean(weights[:, 0] * losses)

    work = next(works())
    steps, batch = {**work.contenders, "the fused op": _with_gradient(fused)}, work.batch()
    del steps[KERAS]

    def contender(step):
        compiled = tf.function(step, jit_compile=True, autograph=False)
        return repeating(lambda: dict(enumerate(compiled(*batch))))

    yield Race(f"{work.name}, XLA", 1 / 1.3, {who: contender(step) for who, step in steps.items()})


def report():
    """The lines of a table of what the compiler for the CPU, or for `TPU_CHIPS`, says."""
    os.environ.setdefault("ESTIMATOR_HEADS_TPU_PYTHON", sys.executable)
    chip = os.environ.get("TPU_CHIPS", "cpu").split()[0]
    yield f"| Compiled for the {chip}: MB moved, MB of scratch, scatters | Ours | Floor | Keras |"
    yield "|---|---|---|---|"
    for work in works():
        batch = work.batch()
        lowered = {who: compiler.lowered(step, *batch) for who, step in work.contenders.items()}
        cells = {
            who: each.error or f"{each.moved / 1e6:.1f}, {each.scratch / 1e6:.1f}, {each.scatters}"
            for who, each in compiler.compile_for(chip, lowered).items()
        }
        yield f"| {work.name} | {' | '.join(cells.get(who, '') for who in (OURS, FLOOR, KERAS))} |"


def store(directory):
    """Writes each step's HLO, and the answers that TensorFlow gives for ours without XLA."""
    directory.mkdir(parents=True, exist_ok=True)
    index = []
    for number, work in enumerate(works()):
        batch = work.batch()
        for who in (OURS, FLOOR):
            hlo = compiler.lowered(work.contenders[who], *batch)
            (directory / f"{number}-{who}.hlo").write_bytes(hlo)
        answers = [np.ravel(each) for each in work.contenders[OURS](*batch)]
        strides = [max(1, answer.size // _SAMPLE) for answer in answers]
        samples = [(n, answer[::n].tolist()) for n, answer in zip(strides, answers, strict=True)]
        index.append({"name": work.name, "data": [work.source, work.sizes], "answers": samples})
    (directory / "index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
