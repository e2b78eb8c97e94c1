"""Inputs and options that the heads with one output share."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1

B_LOGITS, B_LABELS = [[3, 2, 1], [3, 2, 1], [1, 3, 2], [1, 2, 3]], [0, 1, 1, 0]
BY_WEIGHT = eh.Reduction.SUM_OVER_WEIGHTS
losses = tf.keras.losses


def measure(head, labels, logits, **features):
    metrics = head.update_metrics(head.metrics(), features, logits, labels)
    return {key: metric.result().numpy() for key, metric in metrics.items()}


@pytest.mark.parametrize(
    ("head", "labels", "logits", "weights", "expected"),
    [
        (eh.RegressionHead(1, "w"), [1, 3, np.nan], [[0]] * 3, [1, 1, 0], 5),
        (eh.MultiClassHead(3, "w"), [0, -1], [[2, 0, 0], [0, 0, 0]], [1, 0], 0.239545),
        (eh.MultiClassHead(3, "w", list("abc")), ["a", ""], [[2, 0, 0]] * 2, [1, 0], 0.239545),
        (eh.MultiClassHead(3, "w"), [[1, 0, 0], [0, 0, 0]], [[2, 0, 0]] * 2, [1, 0], 0.239545),
        (eh.MultiLabelHead(2, "w"), [[0], [1, 9]], [[0, 0]] * 2, [1, 0], np.log(2)),
        (eh.RegressionHead(2, "w"), [[1, np.nan]], [[0, 0]], [[1, 0]], 1),
        (eh.RegressionHead(1, "w"), [1, 3], [[0]] * 2, [0, 0], 0),
    ],
)
def test_weight_zero_masks_a_row(head, labels, logits, weights, expected):
    assert_close(measure(head, labels, logits, w=weights)["average_loss"], expected)


@pytest.mark.parametrize(
    ("head", "labels", "logits", "expected"),
    [
        (eh.MultiClassHead(3), [[1, 0, 0]], [[2, 0, 0]], 0.239545),
        (eh.MultiClassHead(3), [[0.5, 0.5, 0]], [[2, 0, 0]], 1.239545),
        (eh.MultiClassHead(3), [[1, 0, 0]], [[0, 0, -np.inf]], np.log(2)),
        (eh.MultiClassHead(3, label_smoothing=0.1), [0], [[2, 0, 0]], 0.372878),
        (eh.MultiClassHead(3, class_weights=[1, 3, 1]), B_LABELS, B_LOGITS, 2.065212),
        (eh.MultiClassHead(3, class_weights=[1, 3, 1]), np.eye(3)[B_LABELS], B_LOGITS, 2.065212),
        (
            eh.MultiClassHead(3, None, None, BY_WEIGHT, class_weights=[1, 3, 1]),
            B_LABELS,
            B_LOGITS,
            1.032606,
        ),
        (eh.MultiClassHead(2), [1], [[0, 0]], np.log(2)),
        (eh.BinaryClassHead(label_smoothing=0.2), [1], [[2]], np.logaddexp(0, 2) - 1.8),
        (eh.BinaryClassHead(class_weights=[1, 3]), [0, 1], [[0], [0]], 2 * np.log(2)),
        (eh.MultiLabelHead(2, class_weights=[1, 3]), [[0, 1]], [[0, 0]], 2 * np.log(2)),
        (eh.MultiLabelHead(2, label_smoothing=0.2), [[1, 0]], [[2, -2]], np.logaddexp(0, 2) - 1.8),
        (eh.RegressionHead(2, loss_fn=losses.Huber()), [[0.5, 3]], [[0, 0]], (0.125 + 2.5) / 2),
        (eh.BinaryClassHead(loss_fn=losses.BinaryCrossentropy(True)), [1], [[0]], np.log(2)),
        (
            eh.MultiClassHead(3, loss_fn=losses.CategoricalCrossentropy(True)),
            [0],
            [[2, 0, 0]],
            0.239545,
        ),
        (
            eh.MultiClassHead(3, loss_fn=losses.SparseCategoricalCrossentropy(True)),
            [0],
            [[2, 0, 0]],
            0.239545,
        ),
    ],
)
def test_loss_options(head, labels, logits, expected):
    assert_close(head.loss(labels, logits), expected)
    assert_close(head.loss(labels, logits, regularization_losses=[]), expected)


def test_class_weights_leave_accuracy_alone():
    got = measure(eh.MultiClassHead(3, class_weights=[1, 3, 1]), [0, 1], [[1, 0, 0]] * 2)
    assert got["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        (BY_WEIGHT, 10),
        ("weighted_mean", 10),
        ("weighted_sum", 10),
        ("auto", 2.5),
        ("weighted_sum_by_nonzero_weights", 5),
    ],
)
def test_reduction_names(reduction, expected):
    head = eh.RegressionHead(1, "w", reduction)
    assert_close(head.loss([2, 4, 0, 0], [[0]] * 4, {"w": [0.5, 0.5, 0, 0]}), expected)


def test_padding_does_not_change_a_loss_over_weights():
    assert (
        eh.RegressionHead(1, "w", BY_WEIGHT).loss([1, 3, 0, 0], [[0]] * 4, {"w": [1, 1, 0, 0]}) == 5
    )


@pytest.mark.parametrize("head", [eh.BinaryClassHead(), eh.MultiClassHead(2), eh.RegressionHead()])
@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int16, np.uint64, np.float16, np.float64, object]
)
def test_labels_of_any_sensible_dtype(head, dtype):
    logits = np.full((2, head.logits_dimension), 0.25)
    assert head.loss(np.array([1, 0], dtype), logits) == head.loss([1, 0], logits)


@pytest.mark.parametrize("convert", [list, np.array, lambda words: [w.encode() for w in words]])
def test_vocabularies_of_any_kind(convert):
    head = eh.MultiClassHead(3, label_vocabulary=convert(["é", "猫", ""]))
    assert_close(head.encode_labels(convert(["猫", "", "é"])), [1, 2, 0])
    assert head.predictions([[0, 1, 0]])["classes"] == [["猫".encode()]]


def test_encode_labels_in_a_dataset_skips_masked_rows():
    head = eh.BinaryClassHead(label_vocabulary=["no", "yes"])
    rows = tf.data.Dataset.from_tensor_slices((["yes", "pad"], [1.0, 0.0])).map(head.encode_labels)
    assert list(rows.as_numpy_iterator()) == [1, 0]


@pytest.mark.parametrize(
    "labels",
    [
        [[0, 2], []],
        [["a", "c", "a"], []],
        [["c", "a"], ["", ""]],
        tf.ragged.constant([[0, 2], []]),
        tf.ragged.constant([["a", "c"], []]).to_sparse(),
    ],
)
def test_sets_of_labels(labels):
    head = eh.MultiLabelHead(3, label_vocabulary=list("abc"))
    assert_close(head.encode_labels(labels), [[1, 0, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: eh.BinaryClassHead(None, None, ["a", "b"], name="h").loss(["猫"], [[0]]),
            "BinaryClassHead 'h': .*label_vocabulary, got .*猫",
        ),
        (
            lambda: eh.RegressionHead(1, "w").loss([1, 3], [[0]] * 2, {"w": [2, -1]}),
            r"weights must .*-1",
        ),
        (lambda: eh.RegressionHead(1, "w").loss([1], [[0]], {"w": [np.nan]}), "weights must .*nan"),
        (lambda: eh.RegressionHead().loss([np.nan], [[0]]), "labels must be finite, got .*nan"),
        (
            lambda: eh.MultiClassHead(3).loss([1.5], [[0, 0, 0]]),
            r"whole numbers from 0 to 2, got \[1.5",
        ),
        (lambda: eh.MultiClassHead(3).loss([[1, 1, 0]], [[0, 0, 0]]), r"must sum to 1, got \[2"),
        (lambda: eh.MultiClassHead(3).loss(["a"], [[0, 0, 0]]), "without a label_vocabulary"),
        (lambda: eh.MultiLabelHead(3).loss([[0, 7], []], [[0, 0, 0]] * 2), r"from 0 to 2, got \[7"),
        (lambda: eh.BinaryClassHead().loss(None, [[0]]), "labels must be a dense tensor.*None"),
        (lambda: eh.BinaryClassHead().loss([1], [0]), r"logits must have shape .* got \[1\]"),
        (lambda: eh.BinaryClassHead().predictions([[0]], ["odds"]), "keys must be among.*odds"),
        (lambda: eh.BinaryClassHead().update_metrics({}, {}, [[0]], [1]), "this head's metrics"),
        (lambda: eh.BinaryClassHead().create_estimator_spec({}, "test", [[0]]), "mode must.*test"),
        (
            lambda: eh.RegressionHead(loss_fn=lambda labels, logits: 0.0).loss([1], [[0]]),
            "result of loss_fn",
        ),
        (lambda: eh.BinaryClassHead(label_vocabulary=list("abc")), "must have 2 entries, got 3"),
        (lambda: eh.MultiClassHead(3, label_vocabulary=["a", "b", b"a"]), "distinct, got 'a'"),
        (lambda: eh.MultiClassHead(2, label_vocabulary="ab"), "must be a list"),
        (lambda: eh.MultiClassHead(1), "n_classes must be an integer of at least 2, got 1"),
        (lambda: eh.MultiClassHead(3, top_k=4), "top_k must be an integer from 1 to 3"),
        (lambda: eh.BinaryClassHead(thresholds=[1.0]), "thresholds must be strictly between"),
        (lambda: eh.BinaryClassHead(loss_reduction="none"), "loss_reduction must be one of"),
        (lambda: eh.BinaryClassHead(loss_fn=lambda y, z: y), r"must take \(labels, logits\)"),
        (lambda: eh.BinaryClassHead(loss_fn=losses.BinaryCrossentropy()), "from_logits=False"),
        (lambda: eh.BinaryClassHead(class_weights=[1, -1]), "class_weights must be finite"),
        (lambda: eh.TweedieRegressionHead(0.5), "power must be at least 1"),
        (lambda: eh.TweedieRegressionHead(2).loss([0], [[0]]), "finite and positive"),
        (lambda: eh.QuantileRegressionHead([0.5, 0.5]), "quantiles must be distinct"),
        (lambda: eh.MultiTaskBinaryHead([]), "number of task_names"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message) as raised:
        call()
    assert "Head" in str(raised.value).split(":")[0]


def test_unknown_shapes_are_checked_when_they_run():
    with graphs.new_graph():
        labels, logits = v1.placeholder(tf.float32), v1.placeholder(tf.float32)
        loss = eh.RegressionHead(2).loss(labels, logits)
        with graphs.session() as session:
            for y, z, culprit in [((2, 3), (2, 3), "logits"), ((2, 3, 2), (3, 2, 2), "labels")]:
                with pytest.raises(tf.errors.InvalidArgumentError, match=f"Head: {culprit} must"):
                    session.run(loss, {labels: np.ones(y), logits: np.ones(z)})


def test_words_under_xla_name_the_remedy():
    head = eh.BinaryClassHead(label_vocabulary=["a", "b"])
    with pytest.raises(ValueError, match="encode_labels"):
        tf.function(lambda logits: head.loss(["a"], logits), jit_compile=True)([[0.0]])


def test_a_loss_fn_sees_todays_python_state():
    scale = [1.0]
    head = eh.RegressionHead(loss_fn=lambda labels, logits: scale[0] * tf.abs(labels - logits))
    assert head.loss([2], [[0]]) == 2
    scale[0] = 3.0
    assert head.loss([2], [[0]]) == 6


def test_new_batch_sizes_are_not_traced_again():
    traced = []

    class Counting(eh.RegressionHead):
        def unreduced_loss(self, labels, logits):
            traced.append(labels.shape)
            return super().unreduced_loss(labels, logits)

    head = Counting()
    assert [head.loss([2] * rows, [[0]] * rows) for rows in (1, 2, 3)] == [4, 4, 4]
    assert len(traced) == 1


@pytest.mark.parametrize("make", [eh.MultiClassHead, eh.MultiLabelHead])
def test_top_k_builds_nothing_as_wide_as_the_logits(make):
    logits = np.random.default_rng(0).normal(size=(32, 50_000)).astype(np.float32)
    head = make(50_000, label_vocabulary=[f"w{i}" for i in range(50_000)], top_k=5)
    with graphs.new_graph() as graph:
        spec = head.create_estimator_spec({}, eh.ModeKeys.PREDICT, tf.constant(logits))
        default = spec.export_outputs["serving_default"]
        with graphs.session() as session:
            predictions, classes, scores = session.run(
                (spec.predictions, default.classes, default.scores)
            )
    tensors = [tensor for op in graph.get_operations() for tensor in op.outputs]
    assert all(t.shape.num_elements() <= 50_000 for t in tensors if t.dtype == tf.string)
    assert max(value.shape[1] for value in predictions.values()) == 5
    ids, odds = np.argsort(-logits)[:, :5], np.exp(logits)
    totals = odds.sum(1, keepdims=True) if make is eh.MultiClassHead else 1 + odds
    assert_close(scores, np.take_along_axis(odds / totals, ids, 1))
    assert classes.tolist() == [[f"w{i}".encode() for i in row] for row in ids]


def test_the_predicted_set():
    head = eh.MultiLabelHead(3, label_vocabulary=list("abc"), prediction_threshold=0.6)
    predictions = head.predictions([[1, 0.1, 2]])
    assert predictions["predicted"].numpy().tolist() == [[1, 0, 1]]
    assert predictions["predicted_classes"].numpy().tolist() == [[b"a", b"", b"c"]]


def test_forwarded_features_reach_predictions_and_the_default_signature():
    head = eh.BinaryClassHead(forward_features=["id"])
    spec = head.create_estimator_spec({"id": ["r1"]}, eh.ModeKeys.PREDICT, [[0]])
    assert spec.predictions["id"] == spec.export_outputs["serving_default"].outputs["id"] == [b"r1"]
    with pytest.raises(ValueError, match="must hold the forward_features 'id'"):
        head.create_estimator_spec({}, eh.ModeKeys.PREDICT, [[0]])


def test_multi_task_arithmetic_does_not_grow_with_the_tasks():
    def op_count(tasks):
        head = eh.MultiTaskBinaryHead([f"t{i}" for i in range(tasks)], weight_column="w")
        with graphs.new_graph() as graph:
            rows = v1.placeholder(tf.float32, [None, tasks])
            head.create_estimator_spec({"w": rows}, eh.ModeKeys.EVAL, rows, rows)
        return sum(op.type != "Identity" for op in graph.get_operations())

    assert op_count(3) == op_count(60)


def test_l1_l2_penalty_excludes_by_name():
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(2, name="top")])
    model.set_weights([np.array([[1, -2]]), np.array([10, 10])])
    variables = model.trainable_variables
    assert eh.l1_l2_penalty(variables, l1=1, l2=10, exclude=["bias"]) == 3 + 50
    assert eh.l1_l2_penalty(variables, l1=1, exclude=["top/kernel"]) == 20
    with pytest.raises(ValueError, match="found no variables"):
        eh.l1_l2_penalty(l2=1)
