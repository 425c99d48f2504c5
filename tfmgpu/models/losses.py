"""The loss and the accuracy of models that predict tokens."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.models.kernels import fused


@fused
def _highest(logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(logits, -1)


@fused
def _count_as_high(logits: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Count the logits that reach the target's. 16 bits suffice to tell one from several."""
    own = tf.gather(logits, ids, batch_dims=1)
    return tf.reduce_sum(tf.cast(logits >= own[:, None], logits.dtype), -1)


@fused
def _log_normaliser(logits: tf.Tensor, highest: tf.Tensor) -> tf.Tensor:
    top = tf.cast(highest, tf.float32)
    return top + tf.math.log(tf.reduce_sum(tf.exp(tf.cast(logits, tf.float32) - top[:, None]), -1))


@fused
def _expected_logit(logits: tf.Tensor, ids: tf.Tensor, *, right: float, wrong: float) -> tf.Tensor:
    own = tf.cast(tf.gather(logits, ids, batch_dims=1), tf.float32)
    return (right - wrong) * own + wrong * tf.reduce_sum(tf.cast(logits, tf.float32), -1)


@fused
def _logit_gradient(
    logits: tf.Tensor,
    ids: tf.Tensor,
    normaliser: tf.Tensor,
    upstream: tf.Tensor,
    *,
    right: float,
    wrong: float,
) -> tf.Tensor:
    predicted = tf.exp(tf.cast(logits, tf.float32) - normaliser[:, None])
    wanted = tf.where(tf.range(logits.shape[-1]) == ids[:, None], right, wrong)
    return tf.cast((predicted - wanted) * upstream[:, None], logits.dtype)


def smoothed_cross_entropy(ids: tf.Tensor, logits: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Return each position's loss in float32, without building one-hot targets.

    As in tensor2tensor, the wrong ids share `smoothing` evenly and the target's own entropy is
    subtracted, so that a perfect model scores 0.
    """
    classes = logits.shape[-1]
    right, wrong = 1 - smoothing, smoothing / (classes - 1)
    entropy = -right * math.log(right) - smoothing * math.log(wrong) if smoothing else 0.0
    flat_ids = tf.reshape(tf.cast(ids, tf.int32), [-1])

    @tf.custom_gradient
    def loss(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        logits = tf.stop_gradient(logits)
        normaliser = _log_normaliser(logits, _highest(logits))
        expected = _expected_logit(logits, flat_ids, right=right, wrong=wrong)
        return normaliser - expected - entropy, lambda upstream: _logit_gradient(
            logits, flat_ids, normaliser, upstream, right=right, wrong=wrong
        )

    return tf.reshape(loss(tf.reshape(logits, [-1, classes])), tf.shape(ids))


@keras.saving.register_keras_serializable("tfmgpu")
class TokenLoss(keras.losses.Loss):
    """Label-smoothed cross-entropy from logits: the mean over the weighted tokens."""

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**{"reduction": "mean_with_sample_weight", **kwargs})
        self.label_smoothing = label_smoothing

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        # Keras would copy the logits, a step's largest tensor, to float32. It only gets to reduce.
        losses = smoothed_cross_entropy(y_true, tf.convert_to_tensor(y_pred), self.label_smoothing)
        return super().__call__(y_true, losses, sample_weight)

    def call(self, y_true: tf.Tensor, losses: tf.Tensor) -> tf.Tensor:
        return losses

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


@keras.saving.register_keras_serializable("tfmgpu")
class TokenAccuracy(keras.metrics.Mean):
    """The share of tokens that outscore every other id. A tie is a miss."""

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        logits = tf.reshape(y_pred, [-1, y_pred.shape[-1]])
        ids = tf.reshape(tf.cast(y_true, tf.int32), [-1])
        hits = tf.cast(_count_as_high(logits, ids) == 1, self.dtype)
        super().update_state(tf.reshape(hits, tf.shape(y_true)), sample_weight)
