"""Every head in every execution mode. A new head joins by joining the catalog."""

import copy
import functools
import inspect

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.export import serving_rules
from tests.graphs import assert_close, v1
from tests.heads.catalog import CASES, WITH_WORDS, Sample
from tests.tpu import programs

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
every_case_of_independent_rows = pytest.mark.parametrize(
    "case", [case for case in CASES if not case.rows_see_each_other], ids=lambda case: case.id
)
REDUCTIONS = [eh.Reduction.SUM, eh.Reduction.SUM_OVER_BATCH_SIZE, eh.Reduction.SUM_OVER_WEIGHTS]
PENALTY = 0.25
CUT = "xla, cut at run time"


def results(metrics):
    return {key: metric.result().numpy() for key, metric in metrics.items()}


def called(wrap, head, sample):
    metrics = head.metrics([PENALTY])

    def step(features, logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = head.loss(
                labels=labels, logits=logits, features=features, regularization_losses=[PENALTY]
            )
        head.update_metrics(metrics, features, logits, labels, regularization_losses=[PENALTY])
        return loss, tape.gradient(loss, logits), head.predictions(logits)

    return *wrap(step)(*tf.nest.map_structure(tf.constant, sample)), results(metrics)


def in_a_graph(shape, towers, head, sample):
    def model_fn(features, labels, mode):
        return head.create_estimator_spec(
            features, mode, features["logits"], labels, regularization_losses=[PENALTY]
        )

    if towers:
        model_fn = eh.replicate_model_fn(model_fn, devices=graphs.cpus(towers))
    with graphs.new_graph():
        (features, logits, labels), feed = graphs.placeholders(sample, shape)
        spec = model_fn({**features, "logits": logits}, labels, eh.ModeKeys.EVAL)
        fetches = spec.loss, tf.gradients(spec.loss, logits)[0], spec.predictions
        with graphs.session() as session:
            metrics = graphs.evaluate(session, spec.eval_metric_ops, [feed(sample)])
            return *session.run(fetches, feed(sample)), metrics


def any_batch(shape):
    return [None, *shape[1:]]


MODES = {
    "eager": functools.partial(called, lambda step: step),
    "function": functools.partial(called, tf.function),
    "xla": functools.partial(called, tf.function(jit_compile=True)),
    CUT: functools.partial(called, graphs.cut_at_run_time),
    "graph": functools.partial(in_a_graph, any_batch, 0),
    "unknown sizes": functools.partial(in_a_graph, lambda shape: [None] * len(shape), 0),
    "unknown ranks": functools.partial(in_a_graph, lambda shape: None, 0),
    "towers": functools.partial(in_a_graph, any_batch, 3),
}


@functools.cache
def eager_metrics(case_id):
    case = next(case for case in CASES if case.id == case_id)
    return MODES["eager"](case.make(), case.sample(7))[-1]


def test_the_catalog_has_every_head():
    exported = {value for value in vars(eh).values() if inspect.isclass(value)}
    heads = {
        head for head in exported if issubclass(head, eh.Head) and not inspect.isabstract(head)
    }
    assert heads == {type(case.make()) for case in CASES}


@every_case
@pytest.mark.parametrize(
    "mode", [pytest.param(m, marks=[pytest.mark.run_time_sizes] * (m == CUT)) for m in MODES]
)
@pytest.mark.sweep
def test_numbers_match_numpy_whatever_a_masked_row_holds(case, mode):
    sample = case.sample(7)
    logits = sample.logits.copy()
    logits[1] = np.nan
    spoiled = Sample(sample.features, logits, case.spoil(sample.labels, 1, np.nan))
    if mode.startswith("unknown") and case.classes == 4:
        # With no width to go by, float labels are taken for one-hot rows.
        spoiled = spoiled._replace(labels=case.spoil(sample.labels, 1, -9).astype(int))
    loss, gradient, predictions, metrics = MODES[mode](case.make(), spoiled)
    assert_close(loss, case.loss(sample) + PENALTY)
    assert_close(gradient, case.gradient(sample))
    assert_close(np.delete(predictions[case.key], 1, 0), np.delete(case.predict(logits), 1, 0))
    assert_close(
        {key: metrics[key] for key in case.average_losses(sample)}, case.average_losses(sample)
    )
    assert_close(metrics, eager_metrics(case.id))


@every_case
@pytest.mark.run_time_sizes
@pytest.mark.slow
def test_without_weights_the_padding_of_xla_counts_for_nothing(case):
    sample = case.sample(5)
    loss, gradient, _, metrics = MODES[CUT](case.make(weighted=False), sample)
    assert_close(loss, case.loss(sample, weighted=False) + PENALTY)
    assert_close(gradient, case.gradient(sample, weighted=False))
    assert_close(metrics, MODES["eager"](case.make(weighted=False), sample)[-1])


@every_case
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.sweep
def test_reductions(case, reduction, weighted):
    features, logits, labels = sample = case.sample(5)
    head = case.make(weighted, loss_reduction=reduction)
    loss = head.loss(labels=labels, logits=logits, features=features)
    assert_close(loss, case.loss(sample, reduction, weighted))


@pytest.mark.parametrize("case", WITH_WORDS, ids=lambda case: case.id)
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.sweep
def test_words_give_what_ids_give(case, mode):
    sample, head = case.sample(7), case.make(words=True)
    words = case.as_words(sample.labels)
    loss, *_, metrics = MODES[mode](head, sample._replace(labels=words))
    assert_close(loss, case.loss(sample) + PENALTY)
    assert_close(metrics, eager_metrics(case.id))
    tf.nest.map_structure(assert_close, head.encode_labels(words), sample.labels)


@every_case
@pytest.mark.parametrize("fault", ["label", "weight"])
@pytest.mark.slow
def test_bad_values_are_errors_or_under_xla_nan(case, fault):
    features, logits, labels = case.sample(7)
    if fault == "label":
        labels = case.spoil(labels, 2, case.bad_label)
    else:
        features["w"][2] = -2
    message = rf"Head.*: {fault}s must be .*got\]? \[{case.bad_label if fault == 'label' else -2}"
    sample = Sample(features, logits, labels)
    with pytest.raises(ValueError, match=message):
        MODES["eager"](case.make(), sample)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        MODES["graph"](case.make(), sample)
    loss, *_, metrics = MODES["xla"](case.make(), sample)
    assert np.isnan(loss)
    assert np.isnan(metrics[next(iter(case.average_losses(case.sample(7))))])


@every_case
@pytest.mark.sweep
def test_a_nan_logit_spoils_the_loss_and_every_metric(case):
    (features, logits, labels), head = case.sample(7), case.make()
    logits[0] = np.nan
    assert np.isnan(head.loss(labels=labels, logits=logits, features=features))
    metrics = results(head.update_metrics(head.metrics(), features, logits, labels))
    assert np.isnan(list(metrics.values())).all()


@every_case
def test_wrong_shapes_are_errors(case):
    (features, logits, labels), head = case.sample(7), case.make()
    one_row = tf.nest.map_structure(lambda array: array[:1], labels)
    with pytest.raises(ValueError, match=r"Head.*: logits must have shape"):
        head.predictions(np.concatenate([logits, logits], -1))
    with pytest.raises(ValueError, match=r"Head.*: labels must have the leading axes"):
        head.loss(labels=one_row, logits=logits, features=features)
    with pytest.raises(ValueError, match=r"Head.*: weights must have the leading axes"):
        head.loss(labels=labels, logits=logits, features=features | {"w": features["w"][:1]})
    del features["w"]
    with pytest.raises(ValueError, match=r"Head.*: features must hold the weight_column 'w'"):
        head.loss(labels=labels, logits=logits, features=features)


@every_case_of_independent_rows
@pytest.mark.sweep
def test_metrics_do_not_depend_on_batching_and_reset(case):
    sample, head = case.sample(7), copy.deepcopy(case.make())
    metrics = head.update_metrics(head.metrics(), *case.sample(3, seed=1))
    for metric in metrics.values():
        metric.reset_state()
    for rows in (slice(0, 1), slice(1, 1), slice(1, 2), slice(2, 7)):
        head.update_metrics(metrics, *tf.nest.map_structure(lambda x, r=rows: x[r], sample))
    got = {key: value for key, value in results(metrics).items() if not key.startswith("loss/")}
    assert_close(got, {key: eager_metrics(case.id)[key] for key in got})


@every_case
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
@pytest.mark.sweep
def test_logits_of_any_float_type(case, dtype):
    sample = case.sample(5)
    logits = tf.cast(sample.logits, dtype)
    loss = case.make().loss(labels=sample.labels, logits=logits, features=sample.features)
    assert loss.dtype == tf.float32
    assert_close(loss, case.loss(sample._replace(logits=tf.cast(logits, tf.float32).numpy())))


@every_case
@pytest.mark.sweep
def test_replicas_share_the_loss_and_the_metrics(case):
    sample, head = case.sample(7), case.make(loss_reduction=eh.Reduction.SUM_OVER_WEIGHTS)
    strategy = graphs.mirrored()
    with strategy.scope():
        metrics = head.metrics([PENALTY])

    def step(features, logits, labels):
        head.update_metrics(metrics, features, logits, labels, regularization_losses=[PENALTY])
        return head.losses(labels, logits, features, regularization_losses=[PENALTY]).total

    dataset = tf.data.Dataset.from_tensor_slices(tuple(sample)).batch(7)
    (batch,) = strategy.experimental_distribute_dataset(dataset)
    loss = strategy.reduce("sum", tf.function(strategy.run)(step, batch), None)
    assert_close(loss, case.loss(sample, eh.Reduction.SUM_OVER_WEIGHTS) + PENALTY)
    got = {key: value for key, value in results(metrics).items() if not key.startswith("loss/")}
    assert_close(got, {key: eager_metrics(case.id)[key] for key in got})


def shifted_model(case, head, method="create_estimator_spec", penalised=True):
    """Logits are a feature plus a trainable bias."""

    def model_fn(features, labels, mode, params):
        bias = v1.get_variable("bias", [head.logits_dimension], initializer=v1.zeros_initializer)
        return getattr(head, method)(
            features,
            mode,
            tf.cast(features["logits"] + bias, params.get("dtype", tf.float32)),
            labels,
            v1.train.GradientDescentOptimizer(0.1),
            regularization_losses=[PENALTY + tf.reduce_sum(bias**2)] if penalised else None,
        )

    return model_fn


def receiver_for(sample):
    def receive():
        shapes = {"logits": sample.logits.shape[1:]}
        if "mask" in sample.features:
            shapes["mask"] = sample.features["mask"].shape[1:]
        spec = {key: tf.io.FixedLenFeature(shape, tf.float32) for key, shape in shapes.items()}
        return eh.export.build_parsing_serving_input_receiver_fn(spec)()

    return receive


def requests(sample):
    columns = {"logits": sample.logits, **sample.features}
    return {"examples": serving_rules.examples(**{k: 1.0 * v for k, v in columns.items()})}


@every_case
@pytest.mark.sweep
def test_an_estimator_trains_evaluates_predicts_and_exports(case, tmp_path):
    sample, head = case.sample(7), case.make(words=bool(case.classes))
    labels = case.as_words(sample.labels) if case.classes else sample.labels
    data = graphs.batches({**sample.features, "logits": sample.logits}, labels, repeat=False)
    model = graphs.estimator(shifted_model(case, head), tmp_path, {"dtype": tf.float32})
    model.train(data)
    gradient = case.gradient(sample)
    bias = -0.1 * gradient.reshape(-1, gradient.shape[-1]).sum(0)
    assert_close(model.get_variable_value("bias"), bias)
    trained = sample._replace(logits=sample.logits + bias)
    assert_close(model.evaluate(data)["loss"], case.loss(trained) + PENALTY + np.sum(bias**2))
    predictions = next(model.predict(data, yield_single_examples=False))
    assert_close(predictions[case.key], case.predict(trained.logits))
    with serving_rules.served(
        model.export_saved_model(str(tmp_path), receiver_for(sample))
    ) as served:
        outputs = served.check(requests(sample))["predict"]
    assert_close(outputs[eh.export.outputs.flat_key(case.key)], predictions[case.key])


@every_case_of_independent_rows
@pytest.mark.sweep
def test_the_host_function_joins_shards_and_ignores_padding(case):
    sample, head = case.sample(7), case.make()
    padded = tf.nest.map_structure(lambda array: np.concatenate([array, array[:1]]), sample)
    padded.features["w"][7] = 0
    with graphs.new_graph():
        shards = [
            head.create_tpu_estimator_spec(
                features, eh.ModeKeys.EVAL, logits, labels, regularization_losses=[PENALTY]
            ).eval_metrics
            for rows in (slice(0, 4), slice(4, 8))
            for features, logits, labels in [tf.nest.map_structure(lambda x, r=rows: x[r], padded)]
        ]
        with graphs.session() as session:
            sent = session.run([tensors for _, tensors in shards])
    with graphs.new_graph():  # Another graph: the function can close over no tensor.
        joined = {key: tf.constant(np.concatenate([s[key] for s in sent])) for key in sent[0]}
        pairs = shards[0][0](**joined)
        with graphs.session() as session:
            got = graphs.evaluate(session, pairs, [{}])
    assert set(got) == set(eager_metrics(case.id))
    got = {key: value for key, value in got.items() if not key.startswith("loss/")}
    assert_close(got, {key: eager_metrics(case.id)[key] for key in got})


def tpu_input(head, sample, labels):
    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices(
            ({**sample.features, "logits": sample.logits}, labels)
        )
        batched = rows.repeat().batch(params["batch_size"], drop_remainder=True)
        return batched.map(lambda features, labels: (features, head.encode_labels(labels)))

    return input_fn


@every_case
@pytest.mark.parametrize(
    "control_flow_v2", [pytest.param(False, marks=pytest.mark.estimator), True]
)
@pytest.mark.parametrize("options", ["plain", "weights, words, penalty, bfloat16"])
@pytest.mark.slow
def test_tpu_graphs_have_no_finding(case, control_flow_v2, options):
    full, sample = options != "plain", case.sample(8)
    head = case.make(weighted=full, words=full and bool(case.classes))
    labels = case.as_words(sample.labels) if full and case.classes else sample.labels
    report = eh.check_tpu(
        shifted_model(case, head, "create_tpu_estimator_spec", penalised=full),
        tpu_input(head, sample, labels),
        params={"dtype": tf.bfloat16 if full else tf.float32},
        control_flow_v2=control_flow_v2,
    )
    assert report.ok, str(report)


@every_case
@pytest.mark.jax
@pytest.mark.parametrize("dtype", [tf.float32, pytest.param(tf.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_eight_shards_train_evaluate_and_predict_through_jax(case, dtype, tmp_path):
    sample, head = case.sample(16), case.make(words=bool(case.classes))
    data = tpu_input(head, sample, case.as_words(sample.labels) if case.classes else sample.labels)
    model_fn = shifted_model(case, head, "create_tpu_estimator_spec")
    sharded, plain = (
        programs.estimator(model_fn, tmp_path, n, size=16, engine="jax", params={"dtype": dtype})
        for n in (8, None)
    )
    with programs.compiled_programs() as compiled:
        results = sharded.train(data, steps=1).evaluate(data, steps=1)
        predictions = next(sharded.predict(data, yield_single_examples=False))
    gradient, tolerance = case.gradient(sample), 1e-5 if dtype == tf.float32 else 3e-2
    bias = -0.1 * gradient.reshape(-1, gradient.shape[-1]).sum(0)
    assert_close(sharded.get_variable_value("bias"), bias, tolerance)
    trained = sample._replace(logits=sample.logits + bias)
    assert_close(results["loss"], case.loss(trained) + PENALTY + np.sum(bias**2), tolerance)
    assert_close(results, plain.evaluate(data, steps=1), tolerance)
    key = eh.export.outputs.flat_key(case.key)
    assert_close(predictions[key], case.predict(trained.logits), tolerance)
    assert len(compiled) == 3
    for program in compiled:
        programs.assert_is_portable(program)
