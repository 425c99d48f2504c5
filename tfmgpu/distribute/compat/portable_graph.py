"""A graph that is traced once, and then called on any replica."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.framework import random_seed

from tfmgpu.distribute.compat import tf_internals
from tfmgpu.distribute.compat.extended import Extended
from tfmgpu.optimizers.colocated import LoneReplica


class PortableGraph:
    """`function(*arguments)` as the first replica would run it alone, but on no fixed device.

    The arguments are tensors or their specs. A call hands it another replica's copies in
    place of the variables that it has captured.

    Attributes:
        needs_collective: Whether it asked for the other replicas, and got only its own values.
        has_seeded_draws: Whether it has `tf.random` ops, which would draw alike on all replicas.
    """

    def __init__(self, extended: Extended, function: Callable[..., Any], *arguments: Any) -> None:
        self._extended = extended
        context = _AnyReplica(extended.strategy, extended.mesh.global_replicas.start)
        leaves = tf.nest.flatten(arguments)

        def on_tensors(replica_id: tf.Tensor, *tensors: tf.Tensor) -> Any:
            context.replica_id, remaining = replica_id, iter(tensors)
            filled = [None if leaf is None else next(remaining) for leaf in leaves]
            with extended.in_context(context):
                return function(*tf.nest.pack_sequence_as(arguments, filled))

        specs = [
            leaf if isinstance(leaf, tf.TypeSpec) else tf.type_spec_from_value(leaf)
            for leaf in leaves
            if leaf is not None
        ]
        with tf.device(None):
            self._graph = tf.function(on_tensors, autograph=False).get_concrete_function(
                tf.TensorSpec([], tf.int32), *specs
            )
        self.needs_collective = context.needs_collective
        self.has_seeded_draws = self._graph.graph in random_seed._graph_to_seed_dict

    def __call__(self, replica: int, *arguments: Any) -> Any:
        """Run on `replica`, with arguments of the types and shapes that were traced."""
        mesh = self._extended.mesh
        captured = [self._own(tensor, replica) for tensor in self._graph.captured_inputs]
        leaves = tf.nest.flatten(arguments, expand_composites=True)
        with tf.device(mesh.replica_devices[replica]):
            inputs = [tf.constant(mesh.global_replicas[replica]), *leaves]
            return self._graph._call_flat([x for x in inputs if x is not None], captured)

    def _own(self, tensor: tf.Tensor, replica: int) -> tf.Tensor:
        copies = tf_internals.copies(variable := distribute_utils.value_container(tensor))
        is_ours = copies and variable.distribute_strategy is self._extended.strategy
        return copies[replica].handle if is_ours else tensor


class _AnyReplica(LoneReplica):
    """A replica whose number is an input of the graph, and which notes calls for the others."""

    needs_collective = False
    replica_id: tf.Tensor

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return self.replica_id

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        self.needs_collective = True
        return value

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        self.needs_collective = True
        return value

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.needs_collective = True
        return super().merge_call(merge_fn, args, kwargs)
