"""What a pass knows of the batch, and Keras's batch-wide arithmetic redone with that.

The rule: a pass over a `fraction` of the batch's rows computes a loss such that the
batch's loss is the sum of `fraction * loss` over all passes. Plain means, regularizers
and most hand-written terms obey it as they are. The methods here make masked, weighted
and summed losses obey it too.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import ClassVar

import keras
import tensorflow as tf

from tfmgpu.distribute.compat import tf_internals

_state = threading.local()


@dataclasses.dataclass
class Notes:
    """What a pass is seen to do while it is traced, or runs eagerly.

    Attributes:
        written: The variables that it assigns, by id.
        scalars: The terms of the loss that the user's code has reduced.
        counts: This shard's part of each denominator that differs from shard to shard.
        plain_means: How many means have had neither a mask nor weights to divide by.
    """

    written: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    scalars: list[tf.Tensor] = dataclasses.field(default_factory=list)
    counts: list[tf.Tensor] = dataclasses.field(default_factory=list)
    plain_means: int = 0


@dataclasses.dataclass
class Shard:
    """One pass's part of a batch.

    Attributes:
        fraction: Its part of the batch's rows.
        denominators: The sums of `notes.counts` over the whole batch. Without them, the rest of
            the batch is taken to be like this shard.
        stream: Tells its random draws from those of the other `num_streams` passes.
        summed: The positions, among `notes.scalars`, of the terms that grow with the batch.
        proportional: The positions of the plain means that have as many terms for each row of
            the batch. Traces with known shapes add to it. None if the shards' shapes are unlike.
    """

    fraction: float | tf.Tensor = 1.0
    denominators: tf.Tensor | None = None
    stream: int | tf.Tensor = 0
    num_streams: int | tf.Tensor = 1
    summed: frozenset[int] = frozenset()
    proportional: set[int] | None = None
    notes: Notes = dataclasses.field(default_factory=Notes)
    # A `tf.function` that has looked at one shard holds its tensors, and cannot serve the next.
    _captures: ClassVar[int] = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the shard that the current thread works on."""
        before, _state.shard = getattr(_state, "shard", None), self
        self._graph = tf.compat.v1.get_default_graph()
        self._function, self._is_captured = tf_internals.enclosing_function(), False
        self.notes.scalars, self.notes.counts, self.notes.plain_means = [], [], 0
        try:
            yield
        finally:
            _state.shard = before
            Shard._captures += self._is_captured

    def scalar(self, value: tf.Tensor) -> tf.Tensor:
        """Make a term that the user's code has already reduced obey the rule."""
        scalars = self.notes.scalars
        scalars.append(self._from_sum(value) if len(scalars) in self.summed else value)
        return scalars[-1]

    def reduce_loss(
        self, weighted: tf.Tensor, weights: tf.Tensor | None, mask: tf.Tensor | None, reduction: str
    ) -> tf.Tensor:
        """Reduce losses, already multiplied by `weights` (which include `mask`), to a scalar."""
        total, size = tf.reduce_sum(weighted), tf.cast(tf.size(weighted), tf.float32)
        if reduction == "sum":
            return self._from_sum(total)
        if reduction == "mean_with_sample_weight" and weights is not None:
            if weights.shape.rank == 0:
                return self._from_sum(tf.math.divide_no_nan(total, weights))
            divisor = self._divisor(tf.cast(tf.reduce_sum(weights), tf.float32))
        elif mask is not None:
            terms_each = tf.math.divide_no_nan(size, tf.cast(tf.size(mask), tf.float32))
            divisor = self._divisor(tf.reduce_sum(tf.cast(mask, tf.float32))) * terms_each
        else:
            divisor = size if self._is_proportional(weighted) else self._divisor(size)
        return tf.math.divide_no_nan(total, tf.cast(divisor, total.dtype))

    def _from_sum(self, value: tf.Tensor) -> tf.Tensor:
        return value / tf.cast(self.fraction, value.dtype)

    def _divisor(self, count: tf.Tensor) -> tf.Tensor:
        """Return what a mean divides by, of whose denominator this shard has `count`."""
        if tf.compat.v1.get_default_graph() is not self._graph:
            return count  # No count can leave a branch, a loop or a function.
        self.notes.counts.append(count)
        if self.denominators is None:
            return count
        return self.denominators[len(self.notes.counts) - 1] * self.fraction

    def _is_proportional(self, terms: tf.Tensor) -> bool:
        """Say whether a plain mean needs no count, for which the model might have to run."""
        if self.proportional is None or tf.compat.v1.get_default_graph() is not self._graph:
            return False
        self.notes.plain_means += 1
        if terms.shape.is_fully_defined():  # So it follows from the batch's shape, not its values.
            self.proportional.add(self.notes.plain_means)
        return self.notes.plain_means in self.proportional


def current_shard() -> Shard | None:
    """Return the shard being worked on, or None outside our step."""
    shard = getattr(_state, "shard", None)
    if shard and tf_internals.enclosing_function() is not shard._function:
        shard._is_captured = True
    return shard


def trace_key() -> int | None:
    """Return what must be unchanged for a pass to reuse the trace of a `tf.function`."""
    return Shard._captures if getattr(_state, "shard", None) else None
