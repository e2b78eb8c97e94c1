"""`SequentialHeadWrapper` around heads that know nothing of padding."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.heads.own_heads import BASES, absolute_error_head

MASK = np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1]], bool)
LOGITS, LABELS, WEIGHTS = np.random.default_rng(0).random((3, 3, 3), np.float32)
ERROR = (WEIGHTS * abs(LABELS - LOGITS))[MASK].mean()
FEATURES = {"mask": MASK, "w": WEIGHTS}


def observe(head, labels, logits, **options):
    features, labels, logits = tf.nest.map_structure(tf.constant, (FEATURES, labels, logits))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = head.loss(logits, labels, features, **options)
    metrics = head.update_metrics(head.metrics(**options), features, logits, labels, **options)
    seen = {"loss": loss, "gradient": tf.convert_to_tensor(tape.gradient(loss, logits))}
    return seen | {key: metric.result() for key, metric in metrics.items()}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("logits", [LOGITS, LOGITS[..., None]], ids=["flat", "full"])
def test_an_own_head_sees_only_the_real_steps(base, logits):
    head = eh.SequentialHeadWrapper(absolute_error_head(base, weight_key="w"), "mask", "w")
    slopes = MASK * WEIGHTS * np.sign(LOGITS - LABELS) / MASK.sum()
    expected = {"loss": ERROR, "error/own": ERROR, "gradient": slopes.reshape(logits.shape)}
    assert_close(observe(head, np.where(MASK, LABELS, np.float32("nan")), logits), expected)
    assert_close(head.predictions(logits, ["value"])["value"], logits)


def test_required_features_and_ragged_labels_need_no_mention():
    own = absolute_error_head("ours", weight_key="w", required_features=["w"])
    labels = tf.ragged.boolean_mask(LABELS, MASK)
    assert_close(eh.SequentialHeadWrapper(own, "mask").loss(LOGITS, labels, FEATURES), ERROR)


def test_steps_that_do_not_match_the_mask_are_refused():
    head = eh.SequentialHeadWrapper(absolute_error_head("ours"), "mask")
    with pytest.raises(ValueError, match=r"AbsoluteError 'own': labels must start with the mask"):
        head.loss(LOGITS, np.zeros((3, 4), np.float32), FEATURES)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("method", ["create_estimator_spec", "create_tpu_estimator_spec"])
def test_a_multi_head_of_own_and_ours_in_an_estimator(base, method, tmp_path):
    def model_fn(features, labels, mode):
        heads = [absolute_error_head(base, weight_key="w"), eh.RegressionHead(name="ours")]
        head = eh.SequentialHeadWrapper(eh.MultiHead(heads), "mask", "w")
        logits = features["x"] + v1.get_variable("b", [], initializer=v1.zeros_initializer)
        sgd = v1.train.GradientDescentOptimizer(0.0)
        spec = getattr(head, method)(features, mode, {"own": logits, "ours": logits}, labels, sgd)
        return spec.as_estimator_spec() if "tpu" in method else spec

    data = graphs.batches(FEATURES | {"x": LOGITS}, {"own": LABELS, "ours": LABELS})
    model = graphs.estimator(model_fn, tmp_path).train(data, steps=1)
    results, squared = model.evaluate(data, steps=2), ((LABELS - LOGITS) ** 2)[MASK].mean()
    expected = {"error/own": ERROR, "loss/own": ERROR, "loss": ERROR + squared}
    assert_close({key: results[key] for key in expected}, expected)
    assert_close(next(model.predict(data))["ours", "predictions"], LOGITS[0, :, None])


def test_towers_average_an_own_heads_real_steps_exactly():
    head = eh.SequentialHeadWrapper(absolute_error_head("ours", weight_key="w"), "mask", "w")

    def model_fn(features, labels, mode):
        return head.create_estimator_spec(features, mode, features["x"], labels)

    with graphs.new_graph():
        batch = tf.nest.map_structure(tf.constant, (FEATURES | {"x": LOGITS}, LABELS))
        spec = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))(*batch, "eval")
        with graphs.session() as session:
            assert_close(session.run(spec.loss), ERROR)


def test_replicas_that_average_their_own_real_steps_are_warned_of():
    head = eh.SequentialHeadWrapper(absolute_error_head("ours"), "mask")
    with pytest.warns(RuntimeWarning, match="averages its own real steps"):
        graphs.mirrored().run(lambda: head.loss(LOGITS, LABELS, FEATURES))


def test_logits_may_leave_out_a_last_axis_of_one():
    head, labels = eh.SequentialHeadWrapper(eh.BinaryClassHead(), "mask"), np.eye(3)
    expected = (np.logaddexp(0, LOGITS) - labels * LOGITS)[MASK].mean()
    unknown = tf.function(
        lambda logits: head.loss(logits, labels, FEATURES),
        input_signature=[tf.TensorSpec([None, None])],
    )
    assert_close([head.loss(LOGITS, labels, FEATURES), unknown(LOGITS)], [expected] * 2)
    assert_close(head.predictions(LOGITS), head.predictions(LOGITS[..., None]))


@pytest.mark.estimator
@pytest.mark.parametrize("kind", ["own", "their head", "flat binary"])
def test_agrees_with_tf_estimator(kind):
    from tensorflow_estimator.python.estimator.head import sequential_head

    def run(module, wrapper):
        labels, logits = np.eye(3, dtype=np.float32), LOGITS[..., None]
        head = absolute_error_head("theirs", adds_penalty=True, weight_key="w")
        if kind == "their head":
            head = tf.estimator.RegressionHead(weight_column="w", name="r")
        if kind == "flat binary":
            auc = {"auc_thresholds": 200} if module is eh else {}
            head, logits = module.BinaryClassHead("w", **auc), LOGITS
        head = wrapper(head, "mask", "w")
        return observe(head, labels, logits, regularization_losses=[tf.constant(0.25)])

    ours = run(eh, eh.SequentialHeadWrapper)
    theirs = run(tf.estimator, sequential_head.SequentialHeadWrapper)
    assert_close(ours, theirs)
