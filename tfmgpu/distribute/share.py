"""Keras's batch-wide arithmetic, redone for code that sees only some rows of the batch.

The rule: a pass over a `fraction` of the batch's rows computes a loss such that the
batch's loss is the sum of `fraction * loss` over all passes. Plain means, regularizers
and most hand-written terms obey it as they are. The functions here make masked, weighted
and summed losses obey it too.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

_state = threading.local()


@dataclasses.dataclass
class Share:
    """One pass's part of a batch.

    Attributes:
        fraction: Its part of the batch's rows.
        total: Adds a float32 scalar up over all passes. Each calls it in the same order.
        stream: Tells its random draws from those of the other passes.
        summed: The positions, among the `scalar` terms, of those that grow with the batch.
        written: Collects the variables that it assigns, by id.
        scalars: Collects the `scalar` terms of the latest pass.
    """

    fraction: Any = 1.0
    total: Callable[[tf.Tensor], tf.Tensor] = lambda count: count
    stream: Any = 0
    summed: frozenset[int] = frozenset()
    written: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    scalars: list[tf.Tensor] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the share that the current thread works on."""
        before, _state.share = current_share(), self
        self.scalars.clear()
        try:
            yield
        finally:
            _state.share = before

    def scalar(self, value: tf.Tensor) -> tf.Tensor:
        """Make a term that the user's code has already reduced obey the rule."""
        self.scalars.append(self.from_sum(value) if len(self.scalars) in self.summed else value)
        return self.scalars[-1]

    def from_sum(self, value: tf.Tensor) -> tf.Tensor:
        """Turn a sum over this share's rows into a loss that obeys the rule."""
        return value / tf.cast(self.fraction, value.dtype)

    def from_mean(self, value: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Turn the numerator and denominator of a mean into a loss that obeys the rule."""
        divisor = self.total(tf.cast(count, tf.float32)) * self.fraction
        return tf.math.divide_no_nan(value, tf.cast(divisor, value.dtype))


def current_share() -> Share | None:
    """Return the share being worked on, or None outside our step."""
    return getattr(_state, "share", None)


def reduce_loss(
    share: Share, weighted: tf.Tensor, weights: tf.Tensor | None, mask: Any, reduction: str
) -> tf.Tensor:
    """Reduce losses, already multiplied by `weights` (which include `mask`), to a scalar."""
    value = tf.reduce_sum(weighted)
    if reduction == "sum":
        return share.from_sum(value)
    if reduction == "mean_with_sample_weight" and weights is not None:
        if weights.shape.rank == 0:
            return share.from_sum(tf.math.divide_no_nan(value, weights))
        return share.from_mean(value, tf.reduce_sum(weights))
    count = tf.cast(tf.size(weighted), tf.float32)
    if mask is not None:
        valid = tf.reduce_sum(tf.cast(mask, tf.float32))
        count = valid * tf.math.divide_no_nan(count, tf.cast(tf.size(mask), tf.float32))
    return share.from_mean(value, count)


def moments(inputs: tf.Tensor, mask: Any, axes: list[int], synchronized: bool) -> tuple[Any, Any]:
    """Return batch normalization's mean and variance; finite even without rows."""

    def add_up(*values: tf.Tensor) -> list[tf.Tensor]:
        sums = [tf.reduce_sum(value, axes, keepdims=True) for value in values]
        if synchronized:
            return tf.distribute.get_replica_context().all_reduce("SUM", sums)
        return sums

    valid = tf.ones_like(inputs, tf.bool)
    if mask is not None:
        valid &= tf.cast(mask, tf.bool)[..., None]
    total, count = add_up(tf.where(valid, inputs, 0), tf.cast(valid, inputs.dtype))
    count = tf.stop_gradient(count) + (0 if mask is None else keras.config.epsilon())
    mean = tf.math.divide_no_nan(total, count)
    (squares,) = add_up(tf.square(tf.where(valid, inputs - mean, 0)))
    return tf.squeeze(mean, axes), tf.squeeze(tf.math.divide_no_nan(squares, count), axes)


def fork_seed(seed: tf.Tensor, stream: Any) -> tf.Tensor:
    """Return the seed of one stream of draws. Stream 0 draws what one device would."""
    offset = tf.cast(stream, tf.int64) * 0x9E3779B1 % 2**31
    return tf.bitwise.bitwise_xor(seed, tf.cast(tf.stack([offset, 0]), seed.dtype))
