"""Running a function of a shard on a worker's replicas, with one trace for all of them."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import keras
import tensorflow as tf

from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.compat import keras_internals
from tfmgpu.distribute.compat.portable_graph import PortableGraph
from tfmgpu.distribute.parts import Parts
from tfmgpu.distribute.plan import Inputs
from tfmgpu.distribute.shard import Notes, Shard
from tfmgpu.log import log

Result = TypeVar("Result")


class _Trace(NamedTuple):
    graph: PortableGraph
    notes: Notes


@dataclasses.dataclass
class ReplicaFunction(Generic[Result]):
    """`function(batch, shard, jit_compile)`, traced once for each shape and called on each replica.

    If it turns out to need a collective, as synchronized batch normalization does, each replica
    gets a trace of its own instead, in a thread that can wait for the others. XLA is then left off.

    Attributes:
        template: What all shards have in common. Its `notes.written` collects all their writes.
        may_meet: False where replicas cannot wait for each other, as in a loop.
    """

    model: keras.Model
    parts: Parts
    function: Callable[[Batch, Shard, bool], Result]
    template: Shard
    jit_compile: bool = False
    may_meet: bool = True
    _traces: dict[Hashable, _Trace] = dataclasses.field(default_factory=dict)

    def notes(self, inputs: Inputs, is_sharded: bool) -> Notes:
        """Return what the function does on such inputs, tracing it if need be."""
        return self._trace(next(iter(inputs.values())).batch, is_sharded).notes

    def __call__(
        self, inputs: Inputs, denominators: dict[int, tf.Tensor] | None = None
    ) -> dict[int, Result]:
        """Run on the replicas of `inputs`, which share a batch if they have its `denominators`."""
        given = dict.fromkeys(inputs) if denominators is None else denominators
        if tf.executing_eagerly() or self._needs_own_traces(inputs, denominators is not None):
            return self._together(inputs, given)
        results = {}
        for replica, (batch, fraction) in inputs.items():
            graph = self._trace(batch, denominators is not None).graph
            results[replica] = graph(replica, batch, fraction, given[replica])
        return results

    def _needs_own_traces(self, inputs: Inputs, is_sharded: bool) -> bool:
        graph = self._trace(next(iter(inputs.values())).batch, is_sharded).graph
        has_peers = len(inputs) * len(self.parts.extended.workers) > 1
        if self.may_meet and has_peers and graph.needs_collective:
            if self.jit_compile:
                log.warning(f"{self.model.name!r} reduces across replicas, so XLA is left off.")
            return True
        repeats_draws = graph.has_seeded_draws and len(self.parts.mesh.replicas) > 1
        return self.may_meet and repeats_draws

    def _trace(self, batch: Batch, is_sharded: bool) -> _Trace:
        specs = (x if x is None else tf.type_spec_from_value(x) for x in tf.nest.flatten(batch))
        if (key := (is_sharded, *specs)) not in self._traces:
            notes = Notes(written=self.template.notes.written)

            def run(batch: Batch, fraction: tf.Tensor, denominators: tf.Tensor | None) -> Result:
                with self.parts.layout.tracing():
                    return self.function(
                        batch, self._shard(fraction, denominators, notes), self.jit_compile
                    )

            vector = tf.TensorSpec([None]) if is_sharded else None
            graph = PortableGraph(self.parts.extended, run, batch, tf.TensorSpec([]), vector)
            self._traces[key] = _Trace(graph, notes)
        return self._traces[key]

    def _together(self, inputs: Inputs, denominators: dict[int, tf.Tensor]) -> dict[int, Result]:
        def run(replica: int) -> Result:
            batch, fraction = inputs[replica]
            notes = Notes(written=self.template.notes.written)
            with keras_internals.own_added_losses(self.model):
                return self.function(
                    batch, self._shard(fraction, denominators[replica], notes), False
                )

        return self.parts.extended.run_together(list(inputs), run)

    def _shard(self, fraction: tf.Tensor, denominators: tf.Tensor | None, notes: Notes) -> Shard:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return dataclasses.replace(
            self.template,
            fraction=fraction,
            denominators=denominators,
            stream=tf.cast(replica, tf.int64),
            num_streams=self.parts.mesh.num_replicas,
            notes=notes,
        )
