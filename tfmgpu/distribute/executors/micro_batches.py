"""Cutting a replica's rows into micro-batches, for accumulation and for pipelines alike."""

import dataclasses

import keras
import tensorflow as tf

from tfmgpu.distribute import batches
from tfmgpu.distribute.batches import Batch, Count
from tfmgpu.distribute.compat import keras_internals
from tfmgpu.distribute.shard import Shard


class MicroBatches:
    """`count` consecutive runs of a shard's rows."""

    def __init__(self, model: keras.Model, batch: Batch, shard: Shard, count: Count) -> None:
        self.count, self._batch, self._shard = count, batch, shard
        self._seeds = [
            (seed, tf.identity(seed.value)) for seed in keras_internals.seed_states(model)
        ]

    def __getitem__(self, index: Count) -> tuple[Batch, Shard]:
        """Return one of them, and its part of the global batch."""
        shard, piece = self._shard, batches.shard(self._batch, index, self.count)
        rows, all_rows = (tf.cast(batches.count_rows(b), tf.float32) for b in (piece, self._batch))
        return piece, dataclasses.replace(
            shard,
            fraction=shard.fraction * rows / all_rows,
            stream=shard.stream + tf.cast(index, tf.int64) * shard.num_streams,
            num_streams=shard.num_streams * tf.cast(self.count, tf.int64),
        )

    def rewind_seeds(self) -> None:
        """Let seeds advance once a step, so that their state does not depend on `count`."""
        for seed, value in self._seeds:
            seed.assign(value)
