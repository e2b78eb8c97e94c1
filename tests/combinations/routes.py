"""Trains a combination on each route, as a user would write it there."""

import contextlib
import functools
import warnings

import tensorflow as tf

import estimator_heads as eh
from tests.combinations import oracle, parts
from tests.combinations.factors import SHARDS
from tests.graphs import cpus, mirrored, v1

_REDUCTIONS = {"mean": "sum_over_batch_size", "weighted_mean": "sum_over_weights"}


def new_head(reduction):
    weights = "weight" if reduction.startswith("weighted") else None
    return eh.RegressionHead(
        weight_column=weights, loss_reduction=_REDUCTIONS.get(reduction, "sum")
    )


def declared(reduction, errors, weights):
    if reduction.endswith("mean"):
        return eh.batch_mean(errors, weights if reduction == "weighted_mean" else None)
    return eh.batch_sum(errors * weights if reduction == "weighted_sum" else errors)


def step_by_hand(route, loss, optimizer, variables):
    """The program takes the gradients itself. Shards average theirs, and towers need a wrapper."""
    step = v1.train.get_global_step()
    if isinstance(optimizer, v1.train.Optimizer) and route in SHARDS:
        return v1.tpu.CrossShardOptimizer(optimizer).minimize(loss, step, variables)
    if hasattr(optimizer, "inner_optimizer"):
        wrapped = eh.TowerOptimizer(optimizer)
        optimizer, gradients = wrapped, [g for g, _ in wrapped.compute_gradients(loss, variables)]
    else:
        gradients = tf.gradients(loss, variables)
    gradients = list(map(tf.convert_to_tensor, gradients))
    if route in SHARDS:
        count = v1.tpu.cross_replica_sum(1.0)
        gradients = [v1.tpu.cross_replica_sum(each) / count for each in gradients]
    is_keras = not isinstance(optimizer, dict | v1.train.Optimizer)
    if isinstance(optimizer, dict) or (
        route == "towers" and not isinstance(optimizer, eh.TowerOptimizer)
    ):
        optimizer, is_keras = eh.TowerOptimizer(optimizer), False
    if not is_keras:
        return optimizer.apply_gradients(zip(gradients, variables, strict=True), step)
    return optimizer.apply_gradients(zip(gradients, variables, strict=True))


def model_of(combination, route):
    def model_fn(features, labels, mode, params):
        body = parts.Body(combination.body, combination.penalty)
        logits = body(features, training=mode == eh.ModeKeys.TRAIN)
        if combination.penalty == "collected":
            logits += v1.get_variable(
                "shift", initializer=[0.25], regularizer=lambda value: tf.reduce_sum(value**2)
            )
        elif combination.body == "plain_variable":
            logits += tf.Variable([0.25], name="shift")
        penalties = [*body.losses, *v1.losses.get_regularization_losses()]
        optimizer = parts.new_optimizer(combination.optimizer)
        if combination.optimizer == "v1":
            optimizer = v1.train.MomentumOptimizer(parts.RATE, 0.5)
        if combination.loss == "head":
            head = new_head(combination.reduction)
            create = (
                head.create_tpu_estimator_spec if route in SHARDS else head.create_estimator_spec
            )
            return create(
                features, mode, logits, labels, optimizer, regularization_losses=penalties
            )
        reduce = oracle.reduced if combination.loss == "by_hand" else declared
        loss = reduce(combination.reduction, (logits - labels) ** 2, features["weight"])
        loss, train_op = tf.add_n([loss, *penalties]), None
        if mode == eh.ModeKeys.TRAIN:
            # With TensorFlow 1's behaviour, Keras 2 lists a frozen layer's variables too.
            is_frozen = combination.body == "half_frozen"
            trained = v1.trainable_variables("(?!.*first/)" if is_frozen else None)
            train_op = step_by_hand(route, loss, optimizer, trained)
        spec = eh.TPUEstimatorSpec if route in SHARDS else eh.EstimatorSpec
        return spec(mode, loss=loss, train_op=train_op)

    return model_fn


def estimator_for(combination, route, devices, directory, strategy):
    model_fn, settings = model_of(combination, route), {"checkpoint_save_graph_def": False}
    if route in SHARDS:
        config = eh.tpu.RunConfig(eh.tpu.TPUConfig(2), **settings)
        sizes = {"train_batch_size": parts.ROWS, "eval_batch_size": parts.ROWS}
        where = {"devices": cpus(devices), "engine": route}
        return eh.TPUEstimator(model_fn, directory, config, **sizes, **where)
    if route == "towers":
        model_fn = eh.replicate_model_fn(model_fn, devices=cpus(devices))
    if route == "mirrored":
        strategy = tf.distribute.MirroredStrategy(cpus(devices))
    return eh.Estimator(model_fn, directory, eh.RunConfig(train_distribute=strategy, **settings))


def input_of(steps, replicas=1, static=True):
    def input_fn(params, input_context=None):
        rows = tf.data.Dataset.from_tensor_slices(parts.rows_of(steps))
        batches = rows.batch(parts.ROWS // replicas, drop_remainder=static)
        if input_context is None:
            return batches
        return batches.shard(input_context.num_input_pipelines, input_context.input_pipeline_id)

    return input_fn


def train(combination, place, directory, strategy=None):
    """Takes the steps of one of the combination's runs, and gives the outcome so far."""
    route, devices = combination.routes[place]
    count = parts.STEPS // len(combination.routes)
    steps = range(place * count, (place + 1) * count)
    # The sizes are static for some bodies and not for others, which mixes them with all else.
    static = route in SHARDS or combination.body in ("dense", "recurrent", "half_frozen")
    if route.startswith("keras"):
        return _fit(combination, devices, steps, static, directory)
    estimator = estimator_for(combination, route, devices, directory, strategy)
    replicas = devices if route in ("mirrored", "workers") else 1
    if route != "workers" or strategy is not None:  # Else the workers have trained already.
        estimator.train(input_of(steps, replicas, static), steps=count)
    return None if strategy else _outcome_of(estimator, static, steps.stop)


def _outcome_of(estimator, static, step):
    results = estimator.evaluate(input_of(range(1), static=static), steps=1)
    assert results["global_step"] == step
    stored = [estimator.get_variable_value(name) for name in estimator.get_variable_names()]
    return oracle.Outcome(stored, float(results["loss"]))


@functools.cache
def _eager_strategy(devices):
    """TensorFlow's default collectives serve only one strategy of an eager process."""
    if devices == 2:
        return tf.distribute.MirroredStrategy(cpus(2))
    return mirrored(devices) if devices > 2 else tf.distribute.get_strategy()


def _fit(combination, devices, steps, static, directory):
    with _eager_strategy(devices).scope():
        body = parts.Body(combination.body, combination.penalty)
        model = eh.training.HeadModel(body, new_head(combination.reduction))
        model(parts.rows_of(range(1))[0])
        model.compile(parts.new_optimizer(combination.optimizer))
    batches = input_of(steps, static=static)({})
    checkpoints = eh.training.Checkpoints(model, directory)
    eh.training.train_epoch(model, batches, checkpoints=checkpoints, verbose=False)
    loss = model.evaluate(input_of(range(1), static=static)({}), verbose=0, return_dict=True)[
        "loss"
    ]
    reader = tf.train.load_checkpoint(str(directory))
    stored = [reader.get_tensor(name) for name in reader.get_variable_to_shape_map()]
    return oracle.Outcome(stored, loss)


@contextlib.contextmanager
def our_warnings():
    """A list that, after the block, has the library's warnings."""
    found = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in seen if each.category is RuntimeWarning]
