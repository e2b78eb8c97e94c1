"""`tf.contrib.rnn.LSTMBlockCell`. It has a module to itself, since it needs Keras 2 to import."""

import tensorflow as tf


class LSTMBlockCell(tf.compat.v1.nn.rnn_cell.LSTMCell):  # type: ignore[misc]
    """Its own op has lost its gradient, and `LSTMCell` has the same arithmetic and variables."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: tf.DType | None = None,
        reuse: bool | None = None,
        name: str = "lstm_cell",
    ) -> None:
        clip = None if cell_clip is None or cell_clip < 0 else cell_clip
        options = {"forget_bias": forget_bias, "reuse": reuse, "name": name, "dtype": dtype}
        super().__init__(num_units, use_peephole, clip, **options)
