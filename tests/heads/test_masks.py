"""Keras masks and ignored labels give what the same head gives for the other rows alone."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.graphs import assert_close, cpus, v1

pytestmark = pytest.mark.tf_keras
layers = tf.keras.layers
rng = np.random.default_rng(0)
KEPT = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]], bool)
IDS, HOT = rng.integers(3, size=(4, 4)), rng.integers(2, size=(4, 4, 3))
TABLE = np.float32(rng.normal(size=(3, 2)))
HEADS = {
    "binary": (eh.BinaryClassHead, IDS % 2),
    "multi_class": (lambda **options: eh.MultiClassHead(3, **options), IDS),
    "one_hot": (lambda **options: eh.MultiClassHead(3, **options), np.eye(3)[IDS]),
    "ordinal": (lambda **options: eh.OrdinalHead(3, **options), IDS),
    "multi_label": (lambda **options: eh.MultiLabelHead(3, **options), HOT),
    "multi_task": (lambda **options: eh.MultiTaskBinaryHead(list("abc"), **options), HOT),
    "sampled": (lambda **options: eh.SampledSoftmaxHead(tf.constant(TABLE), **options), IDS),
}


def results(head, logits, labels, jit_compile=False, mask=None):
    metrics = head.metrics()

    def run(logits, labels):
        logits = logits if mask is None else masked(logits, mask)
        head.update_metrics(metrics, {}, logits, labels)
        return head.losses(labels, logits).total

    loss = (tf.function(run, jit_compile=True) if jit_compile else run)(logits, labels)
    return {"loss": loss.numpy()} | {key: each.result().numpy() for key, each in metrics.items()}


def masked(logits, mask):
    (logits := tf.identity(logits))._keras_mask = tf.constant(mask)
    return logits


def logits_for(head):
    return np.float32(np.random.default_rng(1).normal(size=(4, 4, head.logits_dimension)))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.sweep
def test_masked_steps_and_ignored_labels_count_for_nothing(name, jit_compile):
    make, labels = HEADS[name]
    logits, ignored = logits_for(make()), labels.copy()
    ignored[~KEPT] = -100
    expected = results(make(), logits[KEPT], labels[KEPT])
    assert_close(results(make(ignore_label=-100), logits, ignored, jit_compile), expected)
    assert_close(results(make(), logits, ignored, jit_compile, KEPT), expected)


def test_each_task_ignores_its_own_labels():
    head, logits = eh.MultiTaskBinaryHead(["a", "b"], ignore_label=-1), np.float32([[1, 2], [3, 4]])
    softplus = np.logaddexp(0, -logits)
    assert_close(head.loss([[1, -1], [1, 1]], logits), softplus[:, 0].mean() + softplus[1, 1])


@pytest.mark.parametrize(("ignored", "word"), [("", ""), ("pad", "pad"), (0, "pad")])
def test_a_word_may_be_ignored_before_and_after_it_is_encoded(ignored, word):
    head = eh.MultiClassHead(3, label_vocabulary=["pad", "a", "b"], ignore_label=ignored)
    words, logits = np.array(["a", word, "b"]), np.float32([[0, 1, 0], [9, -9, 0], [0, 0, 1]])
    for labels in (words, head.encode_labels(words)):
        assert_close(head.loss(labels, logits), np.log(2 + np.e) - 1)


def test_an_ignored_member_pads_a_set_and_masks_one_that_has_no_other():
    head, logits = eh.MultiLabelHead(2, ignore_label=-100), np.float32([[1, 2], [3, 4], [5, 6]])
    expected = eh.MultiLabelHead(2).loss([[0, 1], [0, 0]], logits[::2])
    assert_close(head.loss(tf.ragged.constant([[1, -100], [-100], []]), logits), expected)


def test_a_narrow_label_is_not_mistaken_for_the_ignored_one():
    head = eh.MultiClassHead(200, ignore_label=-100)
    assert_close(head.loss(np.uint8([156]), np.zeros([1, 200])), np.log(200))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eh.MultiClassHead(3, ignore_label="pad"), "a number without a label_vocabulary"),
        (lambda: eh.BinaryClassHead(ignore_label=0.5), "must be an integer"),
        (lambda: eh.MultiLabelHead(3, ignore_label=0), "none of the classes"),
    ],
)
def test_an_ignore_label_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_ignore_class_of_a_keras_loss_is_ignored():
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    head = eh.MultiClassHead(3, loss_fn=loss)
    assert_close(head.loss([1, 2] + [0] * 6, np.zeros([8, 3])), np.log(3))


def test_a_mask_reaches_each_of_several_heads_and_a_ranking_head():
    head = eh.MultiHead([eh.BinaryClassHead(name="a"), eh.RegressionHead(2, name="b")])
    logits, labels = logits_for(head), {"a": IDS % 2, "b": HOT[..., :2]}
    expected = results(head, logits[KEPT], {key: each[KEPT] for key, each in labels.items()})
    assert_close(results(head, logits, labels, mask=KEPT), expected)
    ranking, scores = eh.RankingHead(), logits[..., :1]
    expected = results(ranking, scores, np.where(KEPT, IDS, -1))
    assert_close(results(ranking, scores, IDS, mask=KEPT), expected)


def test_a_mask_that_does_not_fit_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="Keras mask of the logits is ignored"):
        loss = eh.MultiClassHead(3).loss(IDS[:, 0], masked(tf.zeros([4, 3]), KEPT))
    assert_close(loss, np.log(3))


WORDS = np.where(KEPT, 1 + rng.integers(4, size=(4, 4)), 0)


def tagger():
    start = tf.keras.initializers.Constant(np.random.default_rng(2).normal(size=(5, 3)).tolist())
    return tf.keras.Sequential(
        [layers.Embedding(5, 3, start, mask_zero=True), layers.Activation("tanh")]
    )


def by_keras():
    model, loss = tagger(), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.SGD(1.0), loss, weighted_metrics=["accuracy"])
    model.train_on_batch(WORDS, IDS)
    return model.evaluate(WORDS, IDS, verbose=0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_head_model_masks_as_keras_does(jit_compile):
    model = eh.training.HeadModel(tagger(), eh.MultiClassHead(3))
    model.compile(tf.keras.optimizers.SGD(1.0), jit_compile=jit_compile)
    model.train_on_batch(WORDS, IDS)
    found = model.evaluate(WORDS, IDS, verbose=0, return_dict=True)
    assert_close([found["loss"], found["accuracy"]], by_keras())


@pytest.mark.parametrize("route", ["one device", "towers", "replicas", "shards"])
def test_a_model_fn_masks_as_keras_does(tmp_path, route):
    def model_fn(features, labels, mode):
        head, sgd = eh.MultiClassHead(3), v1.train.GradientDescentOptimizer(1.0)
        make = head.create_tpu_estimator_spec if route == "shards" else head.create_estimator_spec
        return make({}, mode, tagger()(features), labels, sgd)

    def input_fn():
        return tf.data.Dataset.from_tensors((WORDS, IDS))

    if route == "shards":
        sizes = {"train_batch_size": 4, "eval_batch_size": 4}
        job = eh.TPUEstimator(model_fn, tmp_path, devices=cpus(2), **sizes)
    elif route == "replicas":  # Each reads the whole batch, which leaves the mean as it is.
        config = eh.RunConfig(train_distribute=tf.distribute.MirroredStrategy(cpus(2)))
        job = eh.Estimator(model_fn, tmp_path, config).train(lambda: input_fn().repeat(2))
    else:
        job = eh.Estimator(
            eh.replicate_model_fn(model_fn, devices=cpus(1 + (route == "towers"))), tmp_path
        )
    found = job.train(input_fn, max_steps=1).evaluate(input_fn)
    assert_close([found["loss"], found["accuracy"]], by_keras())


@pytest.mark.parametrize("form", [tf.ragged.constant, lambda x: tf.ragged.constant(x).to_sparse()])
def test_ragged_labels_go_to_the_real_steps(form):
    head, features = eh.SequentialHeadWrapper(eh.MultiClassHead(3), "m"), {"m": [[0, 1, 1, 0]] * 2}
    logits = np.float32([9 * np.eye(3)[[0, 1, 2, 0]]] * 2)
    loss = head.loss(logits, form([[1, 2], [0, 1, 2]]), features)
    assert_close(loss, np.log1p(2 * np.exp(-9)))
    with pytest.raises(
        ValueError, match=r"each row of labels must cover its real steps, got \[1\]"
    ):
        head.loss(logits, form([[1, 2], [1]]), features)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("head", "activation"),
    [(eh.BinaryClassHead(), "sigmoid"), (eh.MultiClassHead(2), "softmax")],
)
def test_a_body_that_ends_in_an_activation_gets_a_warning(head, activation, traced):
    (body := layers.Dense(head.logits_dimension, activation)).build((None, 1))

    def loss():
        return head.loss([1], body(tf.ones([1, 1])))

    with pytest.warns(RuntimeWarning, match="come from a sigmoid or a softmax"):
        (tf.function(loss) if traced else loss)()
