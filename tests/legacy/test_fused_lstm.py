"""The fused LSTM cells, beside an LSTM in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import model_of, random_batch, step
from tests.graphs import assert_close, v1

pytestmark = pytest.mark.tf_keras
rnn = eh.contrib.rnn
RNG = np.random.default_rng(0)
STEPS, START = np.float32(RNG.normal(size=(4, 3, 2))), np.float32(RNG.normal(size=(2, 3, 5)))
LENGTHS = np.int64([4, 0, 2])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def in_numpy(weights, backwards=False, forget_bias=1.0, cell_clip=np.inf, use_peephole=False):
    outputs, (cells, states) = np.zeros((4, 3, 5)), START.copy()
    peep = {gate: weights[f"w_{gate}_diag"] if use_peephole else 0 for gate in "ifo"}
    for row, length in enumerate(LENGTHS):
        for time in list(range(length))[:: -1 if backwards else 1]:
            joined, c = np.concatenate([STEPS[time, row], states[row]]), cells[row]
            i, new, f, o = np.split(joined @ weights["kernel"] + weights["bias"], 4)
            kept = sigmoid(f + forget_bias + peep["f"] * c) * c
            c = np.clip(kept + sigmoid(i + peep["i"] * c) * np.tanh(new), -cell_clip, cell_clip)
            cells[row], states[row] = c, sigmoid(o + peep["o"] * c) * np.tanh(c)
            outputs[time, row] = states[row]
    return {"outputs": outputs, "c": cells, "h": states}


def run(outputs, state):
    with graphs.session() as session:
        weights = {name.split("/")[-1]: x for name, x in graphs.variables(session).items()}
        return weights, session.run({"outputs": outputs, "c": state.c, "h": state.h})


OPTIONS = [{}, {"forget_bias": 0.5, "cell_clip": 0.4, "use_peephole": True}]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_outputs_and_the_last_state(options, backwards):
    with graphs.new_graph():
        cell = rnn.LSTMBlockFusedCell(5, **options)
        cell = rnn.TimeReversedFusedRNN(cell) if backwards else cell
        weights, found = run(*cell(STEPS, tuple(map(tf.constant, START)), sequence_length=LENGTHS))
    assert_close(found, in_numpy(weights, backwards, **options))


@pytest.mark.keras_2
@pytest.mark.parametrize("options", OPTIONS)
def test_the_cell_for_one_step(options):
    with graphs.new_graph():
        cell, start = rnn.LSTMBlockCell(5, **options), rnn.LSTMStateTuple(*map(tf.constant, START))
        built = v1.nn.dynamic_rnn(cell, tf.constant(STEPS), LENGTHS, start, time_major=True)
        weights, found = run(*built)
        assert cell.weights[0].op.name == "rnn/lstm_cell/kernel"
    assert_close(found, in_numpy(weights, **options))


def test_each_cell_has_its_own_variables_unless_it_reuses():
    with graphs.new_graph():
        first, second = rnn.LSTMBlockFusedCell(5), rnn.LSTMBlockFusedCell(5)
        for cell in (first, second, first, rnn.LSTMBlockFusedCell(5, reuse=True)):
            outputs, _ = cell(tf.unstack(STEPS), dtype=tf.float32)
            assert [each.shape for each in outputs] == [(3, 5)] * 4
        assert [each.op.name for each in v1.trainable_variables()] == [
            f"lstm_fused_cell{suffix}/{name}"
            for suffix in ("", "_1")
            for name in ("kernel", "bias")
        ]


def test_on_towers_it_trains_as_on_one_device():
    def loss_of(z, y, f, w):
        steps = tf.transpose(z * f["x"])[:, :, None]
        with v1.variable_scope("rnn", initializer=v1.constant_initializer(0.3)):
            for _ in range(2):
                steps, state = rnn.LSTMBlockFusedCell(2)(steps, dtype=tf.float32)
        return tf.reduce_mean((state.h - y) ** 2)

    model_fn, batch = model_of(loss_of), random_batch(5)
    found = step(model_fn, batch, towers=2)
    assert_close(found, step(model_fn, batch))
    assert np.ptp(found["rnn/lstm_fused_cell_1/kernel"]) > 0
