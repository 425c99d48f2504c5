"""What is decided about a step before its graph is chosen, alike on all workers."""

import functools
import math
import zlib
from typing import NamedTuple

import tensorflow as tf

from tfmgpu.distribute import batches
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.mesh import Group, Mesh
from tfmgpu.distribute.process_group import ProcessGroup


class Input(NamedTuple):
    """A replica's rows, and their part of those that its group shares."""

    batch: Batch
    fraction: tf.Tensor


Inputs = dict[int, Input]  # By replica. Those that sit the pass out are left out.


class StepPlan(NamedTuple):
    """All that shapes a step's graph, beside the shapes of its inputs.

    Attributes:
        is_local: Whether each of the mesh's local groups takes a step of its own.
        workers: Those that have rows.
        is_complete: Whether every replica has rows.
        is_uniform: Whether the replicas' rows all have one shape.
        accumulates: Whether any replica has more rows than `rows_per_pass`.
        micro_batches: How many a pipeline makes of the rows of a pass.
        summed: See `Shard.summed`.
    """

    is_local: bool
    workers: tuple[int, ...]
    is_complete: bool
    is_uniform: bool
    accumulates: bool
    micro_batches: int
    summed: frozenset[int] = frozenset()

    def groups(self, mesh: Mesh) -> tuple[Group, ...]:
        """Return the groups that each share a batch."""
        return mesh.local_groups if self.is_local else (Group(mesh.replicas, self.workers),)


class Planner(NamedTuple):
    """Plans the steps of one model.

    Attributes:
        purpose: What the workers are about to do, for the error if they disagree.
        is_custom: Whether the model's own step runs, in which a replica may wait for any other.
    """

    mesh: Mesh
    process_group: ProcessGroup
    purpose: str
    is_custom: bool

    def plan(
        self, shards: list[Batch], is_local: bool, rows_per_pass: int | None, micro_batches: int
    ) -> tuple[Inputs, StepPlan]:
        """Return this worker's inputs and the plan. Unless `is_local`, all workers call it."""
        mesh, rows = self.mesh, list(map(batches.count_rows, shards))
        own = rows, _row_shapes(shards) if mesh.num_replicas > 1 else []
        reports = {mesh.rank: own}
        if not is_local:
            reports = dict(enumerate(self.process_group.gather(own, self.purpose)))
        all_rows = [count for counts, _ in reports.values() for count in counts]
        # Layers and losses need not cope with zero rows: such a replica sits the pass out.
        workers = [rank for rank, (counts, _) in reports.items() if self.is_custom or any(counts)]
        passes = math.ceil(max(all_rows) / rows_per_pass) if rows_per_pass else 1
        plan = StepPlan(
            is_local,
            workers=tuple(workers or [min(reports)]),
            is_complete=all(all_rows),
            is_uniform=len({shape for _, shapes in reports.values() for shape in shapes}) <= 1,
            accumulates=passes > 1,
            # No micro-batch is left empty.
            micro_batches=max(min(micro_batches, min(all_rows) // max(passes, 1)), 1),
        )

        inputs = {}
        for group in plan.groups(mesh):
            total = sum(rows[r] for r in group.replicas) if is_local else sum(all_rows)
            for replica in group.replicas:
                device = mesh.replica_devices[replica]
                if self.is_custom and (total or not is_local):
                    fraction = 1 / group.size
                elif total:
                    fraction = rows[replica] / total
                else:  # An empty batch is the first replica's, as it would be one device's.
                    fraction = float(not is_local and mesh.global_replicas[replica] == 0)
                if fraction:
                    batch = _moved(shards[replica], device) if is_local else shards[replica]
                    inputs[replica] = Input(batch, _constant(fraction, device))
        return inputs, plan


def _row_shapes(shards: list[Batch]) -> list[int]:
    """Return a fingerprint of each shape that the rows of these shards have."""
    shapes = {
        tuple(tuple(leaf.shape) for leaf in tf.nest.flatten(shard) if leaf is not None)
        for shard in shards
    }
    return [zlib.crc32(repr([shape[1:] for shape in each]).encode()) for each in shapes]


def _moved(batch: Batch, device: str) -> Batch:
    """Put rows on their device beforehand, so that nothing crosses devices in a local step."""
    with tf.device(device):
        return tf.nest.map_structure(lambda t: t if t is None else tf.identity(t), batch)


@functools.lru_cache(1024)
def _constant(value: float, device: str) -> tf.Tensor:
    with tf.init_scope(), tf.device(device):
        return tf.identity(tf.constant(value, tf.float32))
