"""A head as a user writes one directly on `eh.Head` or `tf.estimator.Head`."""

import pytest
import tensorflow as tf

import estimator_heads as eh

BASES = ["ours", pytest.param("theirs", marks=pytest.mark.estimator)]


def absolute_error_head(base, adds_penalty=False, weight_key=None, **attributes):
    """Mean absolute error, named `own`, whose rows are weighted by the feature `weight_key`."""

    def errors(features, logits, labels):
        weights = tf.reshape(features[weight_key], [-1, 1]) if weight_key else 1.0
        return weights * tf.abs(labels - logits)

    class AbsoluteError((eh if base == "ours" else tf.estimator).Head):
        name = property(lambda self: "own")
        logits_dimension = property(lambda self: 1)
        loss_reduction = property(lambda self: "sum_over_batch_size")

        def loss(self, labels, logits, features=None, mode=None, regularization_losses=None):
            loss = tf.reduce_mean(errors(features, logits, labels))
            has_penalty = adds_penalty and regularization_losses
            return loss + tf.add_n(regularization_losses) if has_penalty else loss

        def predictions(self, logits, keys=None):
            return {"value": logits, "negated": -logits}

        def metrics(self, regularization_losses=None):
            return {"error/own": tf.keras.metrics.Mean()}

        def update_metrics(
            self, eval_metrics, features, logits, labels, regularization_losses=None
        ):
            eval_metrics["error/own"].update_state(errors(features, logits, labels))
            return eval_metrics

    head = AbsoluteError()
    vars(head).update(attributes)
    return head
