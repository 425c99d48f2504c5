"""One replica's forward and backward pass over its shard: whole, compiled, or in pieces."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.distribute import batches, keras_internals, tf_internals
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.share import Share


class Outcome(NamedTuple):
    """What a pass adds to the batch's gradients, and what `compute_metrics` returned."""

    gradients: list[Any]
    logs: dict[str, Any]


@dataclasses.dataclass
class Pass:
    """Runs a model over one share of a batch, and updates the replica's metrics."""

    model: keras.Model
    strategy: Any
    training: bool
    jit_compile: bool
    rows_per_pass: int | None

    def __call__(self, shard: Batch, share: Share, has_company: bool) -> Outcome:
        """Run in replica context. `has_company` says whether other replicas share the batch."""
        if self.rows_per_pass:
            pieces = (batches.count_rows(shard) - 1) // self.rows_per_pass + 1
            return self._in_pieces(shard, share, pieces)
        if self.jit_compile:
            totals = share.total(self._denominators(shard)) if has_company else None
            return self._apart(shard, share, totals)
        with keras_internals.own_added_losses(self.model):
            return self._run(shard, share, self.training)

    def find_summed_terms(self, shard: Batch, replica: int) -> tuple[frozenset[int], bool]:
        """Return which scalar terms of the loss are sums over the batch, and not means.

        Only their values can tell: a sum grows when the same few rows come several times.
        Also returns whether a term was zero, and so told nothing.
        """
        rows, model = batches.head(shard, 4), self.model

        def scalars(batch: Batch, share: Share) -> np.ndarray:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            # In this scope Keras regularizes only the values that it is handed.
            state = [(v, v) for v in model.trainable_weights if v.regularizer is not None]
            with keras.StatelessScope(state, collect_losses=True), share.active():
                keras_internals.forward(model, x, y, weights, self.training)
            return np.abs([float(term) for term in share.scalars])

        def sizes(summed: frozenset[int]) -> tuple[np.ndarray, np.ndarray]:
            quarter = Share(0.25, lambda count: 4 * count, summed=summed)
            return scalars(rows, quarter), scalars(batches.join([rows] * 4), Share(summed=summed))

        with self.strategy.scope(), self.strategy.extended.alone(replica):
            part, whole = sizes(frozenset())
            summed = frozenset(np.flatnonzero(whole > 2 * part).tolist())
            if summed:  # A term that only contains a sum would be made up for twice.
                part, whole = sizes(summed)
                summed -= frozenset(np.flatnonzero(part > 2 * whole).tolist())
        return summed, not whole.all()

    def _compiled(self, function: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
        """Return `function`, under XLA if this pass uses it."""
        if not self.jit_compile:
            return function
        return tf.function(function, jit_compile=True, autograph=False)

    def _run(self, batch: Batch, share: Share, differentiate: bool) -> Outcome:
        model = self.model
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        with share.active():
            with tf.GradientTape(watch_accessed_variables=differentiate) as tape:
                y_pred, loss = keras_internals.forward(model, x, y, weights, self.training)
                objective = self._objective(loss, share) if differentiate else loss
            keras_internals.track_loss(model, loss, batches.count_rows(batch))
            variables = model.trainable_weights if differentiate else []
            gradients = tape.gradient(objective, variables) if variables else []
            return Outcome(gradients, model.compute_metrics(x, y, y_pred, sample_weight=weights))

    def _objective(self, loss: tf.Tensor, share: Share) -> tf.Tensor:
        """Return what to differentiate. Keras minimizes the sum of a loss that is not reduced."""
        objective = loss if loss.shape.rank else loss * tf.cast(share.fraction, loss.dtype)
        optimizer = self.model.optimizer
        return objective if optimizer is None else optimizer.scale_loss(objective)

    def _denominators(self, batch: Batch) -> tf.Tensor:
        """Return what each mean in the loss divides by, for a pass that cannot stop to ask.

        They follow from masks, weights and shapes, so the model itself has to run only
        where a shape is unknown, which under XLA none is.
        """

        def collect(batch: Batch) -> tf.Tensor:
            counts = []

            def note(count: tf.Tensor) -> tf.Tensor:
                counts.append(count)
                return count

            self._run(batch, Share(total=note), differentiate=False)
            return tf.stack([*counts, 0.0])  # Never empty.

        with self._alone():
            return self._compiled(lambda batch: tf_internals.call_pruned(collect, batch))(batch)

    def _apart(self, batch: Batch, share: Share, totals: tf.Tensor | None) -> Outcome:
        """Run without a word to other replicas, given the whole batch's denominators."""

        def run(batch: Batch) -> Outcome:
            total: Callable[[tf.Tensor], tf.Tensor] = tf.identity
            if totals is not None:
                known = iter(tf.unstack(totals))
                total = lambda _: next(known)  # noqa: E731
            return self._run(batch, dataclasses.replace(share, total=total), self.training)

        with self._alone():
            return self._compiled(run)(batch)

    def _in_pieces(self, shard: Batch, share: Share, pieces: batches.Count) -> Outcome:
        seeds = keras_internals.seed_states(self.model)
        first_seeds = [tf.identity(seed.value) for seed in seeds]
        rows = tf.cast(batches.count_rows(shard), tf.float32)

        def denominators(index: tf.Tensor) -> list[tf.Tensor]:
            return [self._denominators(batches.shard(shard, index, pieces))]

        def gradients(index: tf.Tensor) -> list[Any]:
            piece = batches.shard(shard, index, pieces)
            # Seeds advance once a step, so that their state does not depend on the split.
            for seed, value in zip(seeds, first_seeds, strict=True):
                seed.assign(value)
            part = dataclasses.replace(
                share,
                fraction=share.fraction * tf.cast(batches.count_rows(piece), tf.float32) / rows,
                stream=share.stream + index * self.strategy.extended.all_replicas,
            )
            return self._apart(piece, part, totals).gradients

        (counts,) = _sum_over(pieces, denominators, [None])
        totals = share.total(counts)
        variables = self.model.trainable_weights if self.training else []
        sums = _sum_over(pieces, gradients, [variable.shape for variable in variables])
        return Outcome(sums, self.model.get_metrics_result())

    def _alone(self) -> Any:
        return self.strategy.extended.alone(tf_internals.current_replica())


def _sum_over(
    times: batches.Count, terms: Callable[..., list[Any]], shapes: list[Any]
) -> list[Any]:
    """Add up `terms(index)`, one index after the other to save memory.

    A term is a tensor (of its given shape, if any), None, or slices, which stay slices.
    """
    graph = tf.function(terms, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
    zeros: dict[int, Any] = {}
    invariants: dict[int, Any] = {}
    for position, (term, shape) in enumerate(zip(graph.structured_outputs, shapes, strict=True)):
        if isinstance(term, tf.IndexedSlices):
            values = tf.zeros([0, *shape[1:]], term.dtype)
            zeros[position] = (values, tf.zeros([0], term.indices.dtype))
            invariants[position] = (tf.TensorShape([None, *shape[1:]]), tf.TensorShape([None]))
        elif term is not None:
            zeros[position] = tf.zeros(term.shape if shape is None else shape, term.dtype)
            invariants[position] = zeros[position].shape

    def add(index: tf.Tensor, sums: dict[int, Any]) -> tuple[tf.Tensor, dict[int, Any]]:
        new = graph(index)
        return index + 1, {position: _add(total, new[position]) for position, total in sums.items()}

    _, sums = tf.while_loop(
        lambda index, _: index < times,
        add,
        (tf.constant(0), zeros),
        shape_invariants=(tf.TensorShape([]), invariants),
        parallel_iterations=1,
    )
    for position, total in sums.items():
        if isinstance(total, tuple):
            sums[position] = tf.IndexedSlices(*total, tf.constant(list(shapes[position])))
    return [sums.get(position) for position in range(len(shapes))]


def _add(total: Any, term: Any) -> Any:
    if isinstance(term, tf.IndexedSlices):
        return tf.concat([total[0], term.values], 0), tf.concat([total[1], term.indices], 0)
    return total + tf.ensure_shape(term, total.shape)
