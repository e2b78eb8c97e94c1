"""One head, called eagerly or in a `tf.function`."""

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from benchmarks import data, floors
from benchmarks.race import FLOOR, HAS_ESTIMATOR, OURS, Race, repeating


def _libraries():
    return {OURS: eh, "tf.estimator": tf.estimator} if HAS_ESTIMATOR else {OURS: eh}


def _as_it_is(function):
    return function


def _updating(head, wrap, *batch):
    metrics = head.metrics()

    @wrap
    def update(features, logits, labels):
        head.update_metrics(metrics, features, logits, labels)

    # `tf.estimator`'s accuracy_baseline cannot be read after a traced update.
    read = metrics.keys() - {"accuracy_baseline"}
    return repeating(lambda: update(*batch), lambda: {key: metrics[key].result() for key in read})


def _keras_metrics(wrap, *batch):
    """The Keras metrics that a user would put together in place of a binary head."""
    kinds = tf.keras.metrics
    means = {key: kinds.Mean() for key in ("average_loss", "prediction/mean", "label/mean")}
    scored = {"auc": kinds.AUC(), "auc_precision_recall": kinds.AUC(curve="PR")}
    for threshold in [None, *data.THRESHOLDS]:
        suffix = f"/positive_threshold_{threshold}" if threshold else ""
        scored[f"accuracy{suffix}"] = kinds.BinaryAccuracy(threshold=threshold or 0.5)
        scored[f"precision{suffix}"] = kinds.Precision(threshold)
        scored[f"recall{suffix}"] = kinds.Recall(threshold)

    @wrap
    def update(weights, logits, labels):
        chances = tf.sigmoid(logits)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
        for metric, values in zip(means.values(), (losses, chances, labels), strict=True):
            metric.update_state(values, weights)
        for metric in scored.values():
            metric.update_state(labels, chances, weights)

    every = means | scored
    return repeating(lambda: update(*batch), lambda: {k: m.result() for k, m in every.items()})


def _binary_update(name, goal, rows, wrap):
    weights, logits, labels = batch = [*map(tf.constant, data.binary(rows))]
    contenders = {
        who: _updating(
            library.BinaryClassHead("w", data.THRESHOLDS), wrap, {"w": weights}, logits, labels
        )
        for who, library in _libraries().items()
    }
    if not HAS_ESTIMATOR:
        contenders["Keras 3"] = _keras_metrics(wrap, *batch)
    sums = floors.BinarySums(1, data.THRESHOLDS)
    # TensorFlow would format the arguments of a traced method in every call, so this is a lambda.
    fused = tf.function(lambda w, x, y: sums.update(w, x, y)).get_concrete_function(*batch)
    contenders[FLOOR] = repeating(lambda: fused(*batch), lambda: sums.results(sums.state))
    return Race(name, goal, contenders)


def eager_update():
    yield _binary_update("Binary update, eager, 256 rows", 30, 256, _as_it_is)


def eager_gradient():
    weights, logits, labels = map(tf.constant, data.binary(256))

    def differentiating(loss_fn):
        def step():
            with tf.GradientTape() as tape:
                tape.watch(logits)
                loss = loss_fn()
            return {"loss": loss, "gradient": tape.gradient(loss, logits) * 256}

        return repeating(step)

    heads = {who: lib.BinaryClassHead("w", data.THRESHOLDS) for who, lib in _libraries().items()}
    contenders = {
        who: differentiating(lambda head=head: head.loss(labels, logits, {"w": weights}))
        for who, head in heads.items()
    }
    fused = tf.function(floors.binary_loss).get_concrete_function(weights, logits, labels)
    contenders[FLOOR] = differentiating(lambda: fused(weights, logits, labels))
    yield Race("Binary loss and gradient, eager, 256 rows", 2, contenders)


def traced_update():
    yield _binary_update("Binary update, tf.function, 65,536 rows", 2, 65_536, tf.function)


def multi_class_update():
    batch = [*map(tf.constant, data.multi_class(1024, 1000))]
    contenders = {
        who: _updating(library.MultiClassHead(1000), tf.function, {}, *batch)
        for who, library in _libraries().items()
    }
    sums = floors.MultiClassSums()
    fused = tf.function(sums.update)
    contenders[FLOOR] = repeating(lambda: fused(*batch), sums.results)
    yield Race("Multi-class update, tf.function, 1,024 x 1,000", 2, contenders)


def top_k():
    logits = tf.constant(data.multi_class(256, 20_000)[0])
    ours = tf.function(eh.MultiClassHead(20_000, top_k=5).predictions)
    fused = tf.function(floors.top_k)
    contenders = {OURS: repeating(lambda: ours(logits))}
    if HAS_ESTIMATOR:
        theirs = tf.function(tf.estimator.MultiClassHead(20_000).predictions)

        def their_best():
            ascending = np.sort(theirs(logits)["probabilities"])
            return {"top_k_probabilities": ascending[:, :-6:-1]}

        contenders["tf.estimator"] = repeating(lambda: theirs(logits), their_best)
    contenders[FLOOR] = repeating(lambda: fused(logits, 5))
    yield Race("Predict 256 x 20,000, top_k=5", 10, contenders)
