"""Finding which of a loss's scalar terms are sums over the batch, and not means."""

import keras
import numpy as np

from tfmgpu.distribute import batches
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.compat import keras_internals
from tfmgpu.distribute.shard import Shard


class SummedTerms:
    """Only values can tell: a sum grows when the same few rows come several times.

    Attributes:
        positions: Those of the sums, among the terms that the user's code has reduced.
    """

    def __init__(self, model: keras.Model, training: bool) -> None:
        self.positions: frozenset[int] = frozenset()
        self._model, self._training = model, training
        self._steps: int | None = 0  # None once all terms are decided.

    def is_due(self) -> bool:
        """Count a step. Terms that were zero are examined again, ever more seldom."""
        if self._steps is None:
            return False
        self._steps += 1
        return self._steps.bit_count() == 1

    def examine(self, batch: Batch, terms: int | None) -> None:
        """Look at a few rows, in a replica's context. `terms` is their number, if it is known."""
        regularized = [v for v in self._model.trainable_weights if v.regularizer is not None]
        if terms is not None and terms <= len(regularized):
            self._steps = None
            return
        rows = batches.head(batch, 4)

        def sizes(batch: Batch, shard: Shard) -> np.ndarray:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            # In this scope Keras regularizes only the values that it is handed.
            state = [(v, v) for v in regularized]
            with keras.StatelessScope(state, collect_losses=True), shard.active():
                keras_internals.forward(self._model, x, y, weights, self._training)
            return np.abs([float(term) for term in shard.notes.scalars])

        def part_and_whole(summed: frozenset[int]) -> tuple[np.ndarray, np.ndarray]:
            part = sizes(rows, Shard(fraction=0.25, summed=summed))
            return part, sizes(batches.join([rows] * 4), Shard(summed=summed))

        part, whole = part_and_whole(frozenset())
        summed = frozenset(np.flatnonzero(whole > 2 * part).tolist())
        if summed:  # A term that only contains a sum would be made up for twice.
            part, whole = part_and_whole(summed)
            summed -= frozenset(np.flatnonzero(part > 2 * whole).tolist())
        self.positions |= summed
        if whole.all():
            self._steps = None
