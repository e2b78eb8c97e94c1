"""Unusual losses get one device's result or a warning, and ordinary networks get no warning."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.compat.graph_internals import control_flow_version
from tests import graphs
from tests.distribute.harness import model_of, random_batch, step, step_on_replicas
from tests.distribute.test_loss_merging import chosen, mean, total
from tests.graphs import assert_close, v1

layers, columns = tf.keras.layers, tf.feature_column


def rows(z):
    return z.shape[0] or tf.shape(z)[0]


def classes(y):
    return tf.cast(y[:, 0] > 0, tf.int32)


def by_bincount(z, y, *_):
    counts = tf.math.bincount(classes(y), minlength=2, maxlength=2, dtype=tf.float32)
    return mean(z[:, 0] ** 2 / tf.gather(counts, classes(y)))


MIXING = {
    "bincount": by_bincount,
    "joined_constant": lambda z, y, f, w: tf.reduce_logsumexp(tf.concat([z[:, 0], [0.0]], 0)),
    "padded": lambda z, y, f, w: mean(tf.pad(z, [[1, 0], [0, 0]]) ** 2),
    "cumsum": lambda z, y, f, w: mean(tf.cumsum(z) ** 2),
    "counted": lambda z, y, f, w: mean(z / tf.cumsum(tf.ones_like(z))),
    "counted_integers": lambda z, y, f, w: mean(
        z[:, 0] * tf.cast(tf.cumsum(classes(y)), "float32")
    ),
    "sorted": lambda z, y, f, w: mean(tf.sort(z[:, 0]) * y[:, 0]),
    "argsorted": lambda z, y, f, w: mean(tf.gather(z, tf.argsort(y[:, 0])) * y),
    "differences": lambda z, y, f, w: mean((z[1:] - z[:-1]) ** 2),
    "first": lambda z, y, f, w: mean((z - z[0]) ** 2),
    "every_other": lambda z, y, f, w: mean(z[::2] ** 2),
    "sliced": lambda z, y, f, w: mean(tf.slice(z, [1, 0], [-1, -1]) ** 2),
    "reversed": lambda z, y, f, w: mean(tf.reverse(z, [0]) * y),
    "rolled": lambda z, y, f, w: mean(tf.roll(z, 1, 0) * y),
    "next_row": lambda z, y, f, w: mean(tf.gather(z, (tf.range(rows(z)) + 1) % rows(z)) * y),
    "by_place": lambda z, y, f, w: mean(z[:, 0] * tf.cast(tf.range(rows(z)), tf.float32)),
    "early_rows": lambda z, y, f, w: mean(tf.where(tf.range(rows(z)) < 2, z[:, 0], 0.0)),
    "pairs": lambda z, y, f, w: mean(tf.nn.relu(z - tf.transpose(z) + 1)),
    "pairs_by_mistake": lambda z, y, f, w: mean((z - y[:, 0]) ** 2),
    "pairs_by_new_axes": lambda z, y, f, w: mean(tf.abs(z[:, None] - y[None])),
    "in_batch": lambda z, y, f, w: mean(tf.nn.softplus(tf.matmul(z, y, transpose_b=True))),
    "einsum": lambda z, y, f, w: total(tf.einsum("bi,bj->ij", z, f["x"]) ** 2),
    "softmax": lambda z, y, f, w: total(tf.nn.softmax(z[:, 0]) * y[:, 0]),
    "softmax_on_axis_0": lambda z, y, f, w: total(tf.nn.log_softmax(z, 0) * y),
    "listwise": lambda z, y, f, w: mean(
        tf.nn.softmax_cross_entropy_with_logits(tf.transpose(y**2), tf.transpose(z))
    ),
    "by_class": lambda z, y, f, w: total(tf.math.unsorted_segment_mean(z, classes(y), 2) ** 2),
    "best": lambda z, y, f, w: total(tf.gather(z, tf.argmax(y[:, 0]))),
    "distinct": lambda z, y, f, w: total(tf.gather(w, tf.unique(classes(y)).y) ** 2),
    "how_many_distinct": lambda z, y, f, w: (
        mean(z**2) * tf.cast(tf.size(tf.unique(tf.cast(y[:, 0] * 9, "int32")).y), "float32")
    ),
    "halves": lambda z, y, f, w: mean(tf.multiply(*tf.split(z, 2))),
    "dealt_out": lambda z, y, f, w: mean(tf.reduce_prod(tf.reshape(z, [2, -1]), 0)),
    "convolved": lambda z, y, f, w: mean(tf.nn.conv1d(z[None], tf.ones([3, 1, 1]), 1, "SAME") ** 2),
    "scanned": lambda z, y, f, w: mean(tf.scan(lambda a, b: 0.5 * a + b, z) ** 2),
    "centred_in_a_function": lambda z, y, f, w: mean(tf.function(lambda x: x - mean(x))(z) ** 2),
    "centred_in_a_branch": lambda z, y, f, w: mean(
        tf.cond(total(w) > 0, lambda: z - mean(z), lambda: z) ** 2
    ),
    "first_half": lambda z, y, f, w: mean(tf.slice(z, [0, 0], [rows(z) // 2, -1]) ** 2),
    "masked_half": lambda z, y, f, w: mean(tf.boolean_mask(z, tf.range(rows(z)) < rows(z) // 2)),
    "from_the_end": lambda z, y, f, w: mean(z * tf.gather(y, rows(z) - 1 - tf.range(rows(z)))),
    "all_but_one": lambda z, y, f, w: mean(tf.gather(z, tf.range(1, rows(z))) ** 2),
    "if_any": lambda z, y, f, w: mean(tf.where(tf.reduce_any(f["chosen"] > 0), z**2, z)),
    "top_class": lambda z, y, f, w: mean(
        tf.where(tf.equal(classes(y), tf.reduce_max(classes(y))), z[:, 0], 0.0)
    ),
    "by_group": lambda z, y, f, w: mean(
        y * tf.gather(tf.math.unsorted_segment_sum(z, idx := tf.unique(classes(y)).idx, 2), idx)
    ),
    "pairs_of_two_views": lambda z, y, f, w: mean(
        tf.nn.softplus(tf.matmul(both := tf.concat([z, y], 0), both, transpose_b=True))
    ),
    "in_numpy": lambda z, y, f, w: mean(
        z * tf.ensure_shape(tf.numpy_function(lambda a: a - a.mean(), [y], tf.float32), y.shape)
    ),
}


def with_a_gradient_penalty(z, y, f, w):
    scores = tf.tanh(tf.nn.leaky_relu(z))
    (slopes,) = tf.gradients(scores, f["x"])
    return mean(scores) + mean((tf.norm(slopes, axis=1) - 1) ** 2)


def with_an_input_gradient(z, y, f, w):
    loss = mean((z - y) ** 2)
    return loss + total(tf.gradients(loss, f["x"])[0] ** 2)


def ctc(z, y, f, w, reduce=mean):
    logits = (z * f["x"])[:, :, None] * [1.0, -1.0, 0.5]
    labels, ones = classes(y)[:, None] + 1, tf.ones_like(classes(y))
    return reduce(tf.nn.ctc_loss(labels, logits, ones, 3 * ones, logits_time_major=False))


APART = {
    "gradient_penalty": with_a_gradient_penalty,
    "input_gradient": with_an_input_gradient,
    "size_of_any_rank": lambda z, y, f, w: total(
        z**2 / tf.cast(tf.shape(tf.squeeze(z))[0], tf.float32)
    ),
    "two_views_by_index": lambda z, y, f, w: mean(
        (both := tf.tanh(tf.concat([z, y], 0)))[: rows(z)] * both[rows(z) :]
    ),
    "along_a_row": lambda z, y, f, w: mean(
        tf.sort(tf.cumsum(z * f["x"], 1))[:, ::-1][..., 1:] ** 2
    ),
    "picked": lambda z, y, f, w: mean(
        tf.gather_nd(z * f["x"], tf.stack([tf.range(rows(z)), classes(y)], 1))
    ),
    "picked_flat": lambda z, y, f, w: mean(
        tf.gather(tf.reshape(z * f["x"], [-1]), tf.range(rows(z)) * 3 + classes(y))
    ),
    "picked_by_batch": lambda z, y, f, w: mean(tf.gather(z * f["x"], classes(y), batch_dims=1)),
    "two_views": lambda z, y, f, w: mean(tf.multiply(*tf.split(tf.tanh(tf.concat([z, y], 0)), 2))),
    "mapped": lambda z, y, f, w: mean(tf.map_fn(lambda row: mean(row**2), z * f["x"])),
    "in_a_function": lambda z, y, f, w: mean(tf.function(lambda x: total(x**2, 1))(z * f["x"])),
    "partitioned": lambda z, y, f, w: total(tf.dynamic_partition(z, classes(y), 2)[1] ** 2),
    "time_major": lambda z, y, f, w: mean(tf.cumsum(tf.transpose(z * f["x"]))[-1] ** 2),
    "stacked": lambda z, y, f, w: mean(tf.reduce_max(tf.stack([z, y]), 0)),
    "outer_product": lambda z, y, f, w: mean(tf.einsum("bi,bj->bij", z, f["x"]) ** 2),
    "chosen": lambda z, y, f, w: mean(tf.nn.l2_normalize(chosen(z * f["x"] + y, f), 1) ** 3),
    "by_distinct_ids": lambda z, y, f, w: mean(
        z * tf.gather(tf.gather(w, (found := tf.unique(classes(y))).y), found.idx)
    ),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", MIXING)
@pytest.mark.sweep
def test_rows_that_meet_get_a_warning_with_the_line(name, static):
    with pytest.raises(RuntimeWarning, match=r"test_row_axes.py:\d+.*batch_mean.*whole_batch"):
        step(model_of(MIXING[name]), random_batch(8), static, towers=2)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", APART)
@pytest.mark.sweep
def test_rows_that_stay_apart_get_one_devices_result(name, static):
    model_fn, batch = model_of(APART[name]), random_batch(7)
    assert_close(step(model_fn, batch, static, towers=2), step(model_fn, batch, static))


def words(f):
    return layers.Embedding(9, 4, mask_zero=True)(f["ids"])


def transformer(f):
    x = words(f) + layers.Embedding(20, 4)(tf.range(tf.shape(f["ids"])[1]))
    x += layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True, training=True)
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(layers.Dense(4, "gelu")(x)))


def convolutional(f):
    x = layers.Conv2D(2, 3, padding="same", dilation_rate=2, activation="silu")(f["image"])
    x = layers.MaxPooling2D()(layers.BatchNormalization()(x, training=True))
    x = layers.SeparableConv2D(2, 1)(layers.UpSampling2D()(layers.ZeroPadding2D()(x)))
    x = layers.GroupNormalization(2)(layers.Conv2DTranspose(2, 2, 2)(x))
    return layers.Dropout(0.5)(layers.Flatten()(x), training=True)


def with_columns(f):
    ids = columns.categorical_column_with_identity("sparse", 9)
    text = columns.categorical_column_with_hash_bucket("text", 9)
    listed = [columns.embedding_column(each, 2) for each in (ids, text)]
    listed += [
        columns.indicator_column(ids),
        columns.embedding_column(columns.crossed_column([ids, "text"], 7), 2),
    ]
    return eh.DenseFeatures(listed)({"sparse": f["sparse"], "text": tf.strings.as_string(f["ids"])})


def sampled(f):
    table, biases = v1.get_variable("table", [9, 4]), v1.get_variable("biases", [9])
    labels = tf.cast(f["ids"][:, :1], tf.int64)
    return tf.nn.sampled_softmax_loss(table, biases, labels, words(f)[:, 0], 3, 9)[:, None]


def partitioned(f):
    table = v1.get_variable("table", [9, 2], partitioner=v1.fixed_size_partitioner(2))
    return tf.nn.safe_embedding_lookup_sparse(table, f["sparse"])


def written_out_loop(f):
    steps = tf.transpose(words(f), [1, 0, 2])
    return tf.scan(lambda state, x: tf.tanh(state + x), steps, tf.zeros_like(steps[0]))[-1]


NETWORKS = {
    "transformer": transformer,
    "convolutional": convolutional,
    "lstm": lambda f: layers.Bidirectional(layers.LSTM(2))(words(f)),
    "gru": lambda f: layers.GlobalMaxPooling1D()(
        layers.Conv1D(2, 2, padding="causal")(layers.GRU(2, return_sequences=True)(words(f)) * 1)
    ),
    "time_distributed": lambda f: total(
        layers.TimeDistributed(layers.Dense(2))(f["image"]), [1, 2]
    ),
    "columns": with_columns,
    "ragged": lambda f: mean(tf.gather(v1.get_variable("table", [9, 2]), f["ragged"]), 1),
    "ragged_padded": lambda f: total(words({"ids": f["ragged"].to_tensor()}), 1),
    "sampled": sampled,
    "partitioned": partitioned,
    "written_out_loop": written_out_loop,
}


def build_on_towers(network, static):
    def model_fn(features, labels, mode):
        logits = layers.Dense(3)(network(features))
        loss = mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return eh.EstimatorSpec(mode, loss=loss)

    def with_composites(ids, image, label):
        features = {"sparse": tf.sparse.from_dense(tf.cast(ids, tf.int64)), "image": image}
        features["ragged"] = tf.RaggedTensor.from_tensor(ids, padding=0)
        return features | {"ids": ids}, label

    with graphs.new_graph():
        data = np.ones((6, 5), np.int32), np.ones((6, 4, 4, 1), np.float32), np.ones(6, np.int32)
        dataset = tf.data.Dataset.from_tensor_slices(data)
        shapes = ([5 if static else None], [4, 4, 1], [])
        dataset = dataset.padded_batch(6, shapes, drop_remainder=static).map(with_composites)
        batch = v1.data.make_one_shot_iterator(dataset).get_next()
        replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))
        return replicated(*batch, eh.ModeKeys.EVAL)


@pytest.mark.tf_keras
@pytest.mark.filterwarnings("error:replicate_model_fn")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.sweep
def test_an_ordinary_network_gets_no_warning(name, static):
    assert build_on_towers(NETWORKS[name], static).loss.op.name.startswith("merge")


@pytest.mark.filterwarnings("error:replicate_model_fn")
@pytest.mark.parametrize("name", ["lstm", "written_out_loop"])
def test_nor_does_it_with_v1_control_flow(name):
    with control_flow_version(v2=False):
        assert build_on_towers(NETWORKS[name], False).loss.op.name.startswith("merge")


def test_ctc_with_dense_labels_is_outside_the_closed_set():
    with pytest.raises(RuntimeWarning, match="ctc_loss_dense"):
        step(model_of(ctc), random_batch(4), towers=2)
    declared = model_of(lambda *given: ctc(*given, reduce=eh.batch_mean))
    assert_close(step(declared, random_batch(4), towers=2), step(declared, random_batch(4)))


def if_any_is_chosen(z, y, f, w):
    return tf.cond(tf.reduce_any(f["chosen"] > 0), lambda: mean(chosen(z**2, f)), lambda: 0.0)


def squared_twice(z, y, f, w):
    return tf.while_loop(lambda i, m: i < 2, lambda i, m: (i + 1, m * m), (0, mean(z**2)))[1]


def with_a_gradient_from_elsewhere(z, y, f, w):
    scale = mean(z**2)
    return tf.custom_gradient(lambda m: (tf.identity(m), lambda g: g * scale))(mean(z * y))


@pytest.mark.parametrize(
    "loss_of", [if_any_is_chosen, squared_twice, with_a_gradient_from_elsewhere]
)
def test_a_tail_that_cannot_be_copied_gets_a_warning(loss_of, tmp_path):
    with control_flow_version(v2=False):
        with pytest.raises(RuntimeWarning, match=r"test_row_axes.py:\d+.*gradient"):
            step(model_of(loss_of), random_batch(8), towers=2)
        with pytest.warns(RuntimeWarning, match=r"test_row_axes.py:\d+.*gradient"):
            step_on_replicas(model_of(loss_of), random_batch(8), tmp_path, on_a_warning="always")


def test_a_v1_branch_that_all_towers_take_is_exact():
    model_fn = model_of(lambda z, y, f, w: tf.cond(total(w) > 0, lambda: mean(z**2), lambda: 0.0))
    with control_flow_version(v2=False):
        assert_close(step(model_fn, random_batch(7), towers=2), step(model_fn, random_batch(7)))
