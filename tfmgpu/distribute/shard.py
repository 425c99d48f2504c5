"""What a pass knows of the batch, and Keras's batch-wide arithmetic redone with that.

The rule: a pass over a `fraction` of the batch's rows computes a loss such that the
batch's loss is the sum of `fraction * loss` over all passes. Plain means, regularizers
and most hand-written terms obey it as they are. The methods here make masked, weighted
and summed losses obey it too.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ClassVar, TypeVar

import tensorflow as tf

from tfmgpu.distribute.compat import tf_internals
from tfmgpu.log import log

Result = TypeVar("Result")
Total = Callable[[tf.Tensor], tf.Tensor]

_state = threading.local()


class _InsideFunction(BaseException):
    """Unwinds the trace of a `tf.function`. Keras and AutoGraph would rewrap an `Exception`."""


@dataclasses.dataclass
class Notes:
    """What a pass is seen to do while it is traced, or runs eagerly.

    Attributes:
        written: The mirrored variables that it assigns, by id.
        scalars: The terms of the loss that the user's code has reduced.
        counts: This shard's part of each denominator that differs from shard to shard.
        plain_means: How many means have had neither a mask nor weights to divide by.
        is_replica_specific: Whether its trace cannot serve another replica, as when it asks for
            its replica's number, or has seeded `tf.random` ops, which would draw alike.
    """

    written: dict[int, tf.Variable] = dataclasses.field(default_factory=dict)
    scalars: list[tf.Tensor] = dataclasses.field(default_factory=list)
    counts: list[tf.Tensor] = dataclasses.field(default_factory=list)
    plain_means: int = 0
    is_replica_specific: bool = False


@dataclasses.dataclass
class Shard:
    """One pass's part of a batch.

    Attributes:
        fraction: Its part of the batch's rows.
        denominators: The sums of `notes.counts` over the whole batch, if they were counted first.
        total: Otherwise, this adds each count up over all passes as they come to it. Without
            either, the rest of the batch is taken to be like this shard.
        stream: Tells its random draws from those of the other `num_streams` passes.
        summed: The positions, among `notes.scalars`, of the terms that grow with the batch.
        proportional: The positions of the plain means that have as many terms for each row of
            the batch. Traces with known shapes add to it. None if the shards' shapes are unlike.
    """

    fraction: float | tf.Tensor = 1.0
    denominators: tf.Tensor | None = None
    total: Total | None = None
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
        before, _state.shard = active_shard(), self
        self._graph = tf.compat.v1.get_default_graph()
        self._function, self._is_captured = tf_internals.enclosing_function(), False
        self._open_calls = 0
        self.notes.scalars, self.notes.counts, self.notes.plain_means = [], [], 0
        try:
            yield
        finally:
            _state.shard = before
            Shard._captures += self._is_captured

    @property
    def is_nested(self) -> bool:
        """Whether a branch, a loop or a function is being traced, where replicas cannot meet."""
        return tf.compat.v1.get_default_graph() is not self._graph

    def call_function(self, call: Callable[[], Result], inline: Callable[[], Result]) -> Result:
        """Call a `tf.function`, or inline it if it reduces a loss, whose terms must be at hand."""
        self._open_calls += 1
        try:
            with contextlib.suppress(_InsideFunction):
                return call()
        finally:
            self._open_calls -= 1
        return inline()

    def scalar(self, value: tf.Tensor) -> tf.Tensor:
        """Make a term that the user's code has already reduced obey the rule."""
        self._leave_functions()
        scalars = self.notes.scalars
        scalars.append(self._from_sum(value) if len(scalars) in self.summed else value)
        return scalars[-1]

    def reduce_loss(
        self, weighted: tf.Tensor, weights: tf.Tensor | None, mask: tf.Tensor | None, reduction: str
    ) -> tf.Tensor:
        """Reduce losses, already multiplied by `weights` (which include `mask`), to a scalar."""
        self._leave_functions()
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

    def _leave_functions(self) -> None:
        if self._open_calls and tf_internals.enclosing_function() is not self._function:
            raise _InsideFunction

    def _from_sum(self, value: tf.Tensor) -> tf.Tensor:
        return value / tf.cast(self.fraction, value.dtype)

    def _divisor(self, count: tf.Tensor) -> tf.Tensor:
        """Return what a mean divides by, of whose denominator this shard has `count`."""
        if self.is_nested:
            if self.denominators is not None or self.total:
                _warn_of_control_flow()
            return count
        self.notes.counts.append(count)
        if self.denominators is not None:
            return self.denominators[len(self.notes.counts) - 1] * self.fraction
        return self.total(count) * self.fraction if self.total else count

    def _is_proportional(self, terms: tf.Tensor) -> bool:
        """Say whether a plain mean needs no count, for which the model might have to run."""
        if self.proportional is None or self.is_nested:
            return False
        self.notes.plain_means += 1
        if terms.shape.is_fully_defined():  # So it follows from the batch's shape, not its values.
            self.proportional.add(self.notes.plain_means)
        return self.notes.plain_means in self.proportional


@functools.cache
def _warn_of_control_flow() -> None:
    log.warning(
        "A Keras loss is reduced inside a branch or a loop, where each device or micro-batch "
        "divides by its own count. With masks or sample weights, the result differs from one "
        "device's. Call the loss outside the branch or the loop."
    )


def current_shard() -> Shard | None:
    """Return the shard being worked on, or None outside our step."""
    shard = active_shard()
    if shard and tf_internals.enclosing_function() is not shard._function:
        shard._is_captured = True
    return shard


def note_replica_specific() -> None:
    """Keep what is being traced from serving another replica."""
    if shard := current_shard():
        shard.notes.is_replica_specific = True


def active_shard() -> Shard | None:
    """Like `current_shard`, for a caller that puts nothing of it into a graph."""
    return getattr(_state, "shard", None)


def trace_key() -> int | None:
    """Return what must be unchanged for a pass to reuse the trace of a `tf.function`."""
    return Shard._captures if active_shard() else None
