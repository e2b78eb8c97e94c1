"""`eh.contrib`, the table of old names, and the small names of `tf.estimator`."""

import copy

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.legacy import old_modules, old_names
from estimator_heads.models import v1_heads
from estimator_heads.runner.extra_hooks import make_stop_at_checkpoint_step_hook
from tests import graphs
from tests.graphs import assert_close, v1
from tests.runner import programs
from tests.runner.programs import line_input, line_loss, line_model, line_weight
from tests.runner.test_run_config import join

contrib = eh.contrib
LOGITS, LABELS, WEIGHTS = [[1.0], [3.0]], [[0.0], [1.0]], {"w": [2.0, 0.5]}
# These need Keras 2, and the real Estimator. The tests of the launcher use them.
NEED_MORE = {"contrib.rnn", "contrib.factorization"}


def test_every_name_in_the_table_is_found():
    modules = map(old_modules.module_for, old_names.MODULES.keys() - NEED_MORE)
    missing = [
        (module, name) for module in modules for name in dir(module) if not hasattr(module, name)
    ]
    assert missing == []
    assert contrib.data.map_and_batch is v1.data.experimental.map_and_batch
    with pytest.raises(AttributeError, match=r"no kfac\. Only a part of tf\.contrib"):
        _ = contrib.kfac
    with pytest.raises(ImportError, match=r"no BoostedTreesRanker\. Use TensorFlow Decision"):
        from estimator_heads.contrib.estimator import BoostedTreesRanker  # noqa: F401


def test_no_reduction_gives_the_weighted_losses():
    head = contrib.estimator.regression_head("w", loss_reduction=v1.losses.Reduction.NONE)
    parts = head.create_loss(WEIGHTS, "train", LOGITS, LABELS)
    assert_close([each.numpy() for each in parts], [[[2], [2]], [[1], [4]], [[2], [0.5]], LABELS])


def cross_entropy(logits, labels):
    return np.logaddexp(0, logits) - logits * labels


@pytest.mark.parametrize(
    ("name", "options", "labels", "losses"),
    [
        ("binary_classification_head", {}, [[0], [1]], cross_entropy),
        ("logistic_regression_head", {}, [[0.25], [1]], cross_entropy),
        ("multi_label_head", {"n_classes": 2}, [[0, 1], [1, 1]], cross_entropy),
        ("regression_head", {}, [[0], [2]], lambda logits, labels: (logits - labels) ** 2),
        (
            "poisson_regression_head",
            {"compute_full_loss": False},
            [[0], [2]],
            lambda logits, labels: np.exp(logits) - logits * labels,
        ),
        (
            "multi_class_head",
            {"n_classes": 3},
            [[2], [0]],
            lambda logits, labels: (
                np.log(np.exp(logits).sum(1, keepdims=True)) - np.take_along_axis(logits, labels, 1)
            ),
        ),
    ],
)
def test_contribs_heads_default_to_the_mean_over_the_batch(name, options, labels, losses):
    head = getattr(contrib.estimator, name)(weight_column="w", **options)
    logits = np.float32(np.random.default_rng(0).normal(size=(2, head.logits_dimension)))
    expected = np.mean(WEIGHTS["w"] * losses(logits, np.array(labels)).mean(1))
    assert_close(head.create_loss(WEIGHTS, "train", logits, labels).training_loss.numpy(), expected)


class Doubled(v1_heads.RegressionHead):
    def create_loss(self, *given):
        spec = super().create_loss(*given)
        return spec._replace(
            training_loss=2 * spec.training_loss, unreduced_loss=2 * spec.unreduced_loss
        )


def evaluated(head, logits, labels):
    def model_fn(features, mode):
        return head.create_estimator_spec(features, mode, logits, labels)

    with pytest.warns(RuntimeWarning, match="UNTRAINED"):
        return eh.Estimator(model_fn).evaluate(lambda: WEIGHTS, 1)


def test_a_subclasss_loss_is_used_alone_and_in_a_multi_head():
    results = evaluated(Doubled(1, "w"), LOGITS, LABELS)
    assert (results["loss"], results["average_loss"]) == pytest.approx((8, 8 / 2.5))
    heads = [Doubled(1, name="a"), contrib.estimator.regression_head(name="b")]
    head, labels = contrib.estimator.multi_head(heads, [1, 2]), {"a": LABELS, "b": LABELS}
    logits = np.tile(np.float32(LOGITS), 2)
    assert evaluated(head, logits, labels)["loss"] == pytest.approx(2 * 5 + 2 * 2.5)
    assert_close(
        head.create_loss({}, "eval", logits, labels).unreduced_loss["b"].numpy(), [[1], [4]]
    )


@pytest.fixture(scope="module")
def trained():
    return eh.Estimator(line_model).train(line_input(1))


def test_features_are_forwarded_and_a_predictor_answers_many_calls(trained):
    def receiver_fn():
        features = {
            "x": v1.placeholder(tf.float32, [None, 1]),
            "id": v1.placeholder(tf.string, [None]),
        }
        return eh.export.ServingInputReceiver(features, features)

    forwarding = contrib.estimator.forward_features(trained, "id")
    assert next(forwarding.predict(lambda: {"x": tf.ones([1, 1]), "id": ["a"]}))["id"] == b"a"
    predictor = contrib.predictor.from_estimator(forwarding, receiver_fn)
    for x in (1.0, 2.0):
        answer = predictor({"x": [[x]], "id": ["b"]})
        assert (answer["y"].item(), answer["id"][0]) == (pytest.approx(x * line_weight(1)), b"b")
    with pytest.raises(ValueError, match=r"got \['z'\]"):
        predictor({"z": 1})


def test_gradients_are_clipped_together():
    with graphs.new_graph():
        a, b = v1.get_variable("a", initializer=0.0), v1.get_variable("b", initializer=0.0)
        optimizer = contrib.estimator.clip_gradients_by_norm(
            v1.train.GradientDescentOptimizer(1), 1
        )
        step = optimizer.minimize(3 * a + 4 * b)
        with graphs.session() as session:
            session.run(step)
            assert session.run([a, b]) == pytest.approx([-0.6, -0.8])


def test_hparams_keep_their_types():
    given = contrib.training.HParams(rate=0.1, widths=[4], name="a", norm=False, depth=1)
    params = copy.deepcopy(given).parse("rate=1, widths=[3,2],widths[1]=5,name=007,norm=True")
    expected = {"rate": 1.0, "widths": [3, 5], "name": "007", "norm": True, "depth": 1}
    assert repr(params.values()) == repr(expected)
    assert given.parse_json(params.to_json()).values() == expected
    for text in ("depth=1.5", "size=1", "rate=[1]", "norm=maybe", "rate"):
        with pytest.raises(ValueError, match="HParams"):
            params.parse(text)


def test_weights_are_evaluated_in_memory(tmp_path):
    estimator = eh.Estimator(line_model, tmp_path, eh.RunConfig(save_checkpoints_secs=None))
    estimator.train(
        line_input(5), [eh.InMemoryEvaluatorHook(estimator, line_input(1), every_n_iter=2)]
    )
    assert programs.scalars(tmp_path / "eval", "loss") == pytest.approx(
        {step: line_loss(step) for step in (0, 2, 4, 5)}
    )
    assert estimator.latest_checkpoint() is None


def test_a_worker_stops_once_the_last_step_is_saved(trained, monkeypatch):
    join(monkeypatch, "worker", 0)
    worker = eh.Estimator(line_model, trained.model_dir)
    for last_step, stops in ((1, True), (2, False)):
        context = v1.train.SessionRunContext(None, None)
        hook = make_stop_at_checkpoint_step_hook(worker, last_step, 0)
        hook.after_run(context, v1.train.SessionRunValues(5, None, None))
        assert context.stop_requested is stops


def test_a_data_frame_is_an_input():
    frame = pd.DataFrame({"x": [1.5, 2.5], "word": ["é", "b"], "kind": pd.Categorical(["p", "q"])})
    ((features, labels),) = eh.pandas_input_fn(
        frame, frame["x"], shuffle=False
    )().as_numpy_iterator()
    assert [features[name].tolist() for name in frame] == [
        [1.5, 2.5],
        ["é".encode(), b"b"],
        [b"p", b"q"],
    ]
    assert labels.tolist() == [1.5, 2.5]
    with pytest.raises(ValueError, match="share an index"):
        eh.pandas_input_fn(frame, frame["x"][::-1], shuffle=False)
    with pytest.raises(ValueError, match=r"x\['word'\] must be text throughout"):
        eh.pandas_input_fn(frame.assign(word=["a", None]), shuffle=False)


def test_a_star_takes_moved_names_and_a_table_its_old_keyword():
    names = {}
    exec("from estimator_heads.contrib.data import *", names)
    assert {"map_and_batch", "batch_and_drop_remainder"} <= names.keys()
    assert contrib.lookup.index_table_from_tensor(mapping=["a", "b"])[tf.constant("b")] == 1


def test_batches_drop_their_remainder():
    rows, data = tf.data.Dataset.range(5), contrib.data
    assert len(list(rows.apply(data.batch_and_drop_remainder(2)))) == 2
    padded = rows.map(tf.range).apply(data.padded_batch_and_drop_remainder(3, [None]))
    assert [each.numpy().tolist() for each in padded] == [[[0, 0], [0, 0], [0, 1]]]


@pytest.mark.parametrize("count", [0, 2])
def test_a_mirrored_strategy_takes_a_number_of_gpus(count, tmp_path):
    with tf.Graph().as_default():
        strategy = contrib.distribute.MirroredStrategy(num_gpus=count)
    assert isinstance(strategy, contrib.distribute.MirroredStrategy)
    assert strategy.num_replicas_in_sync == (count or 1)
    estimator = eh.Estimator(line_model, tmp_path, eh.RunConfig(train_distribute=strategy))
    found = estimator.train(line_input(2), steps=1).evaluate(line_input(1))
    assert found["loss"] == pytest.approx(line_loss(1))
    with pytest.raises(ValueError, match="one of devices, num_gpus"):
        contrib.distribute.MirroredStrategy(["/cpu:0"], num_gpus=count)


def test_a_scaffold_may_initialize_its_tables_alone(tmp_path):
    def model_fn(features, labels, mode):
        scaffold = v1.train.Scaffold(local_init_op=v1.tables_initializer())
        metrics = {"label": v1.metrics.mean(labels)}
        spec = line_model(features, labels, mode)
        return spec._replace(scaffold=scaffold, eval_metric_ops=metrics)

    found = eh.Estimator(model_fn, tmp_path).train(line_input(1)).evaluate(line_input(1))
    assert found["loss"] == pytest.approx(line_loss(1))
