"""Every private TensorFlow name that the strategies use.

tests/distribute/test_internals.py fails when a release moves one.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_strategy, values

# Collective keys are process-wide, and TensorFlow starts every strategy at the same one.
_collective_key_bases = itertools.count(100_000, 1_000)


class _Team(threading.local):
    """The replicas that this thread's work is confined to; None stands for all."""

    replicas: tuple[int, ...] | None = None
    alone = False


class _AloneContext(tf.distribute.ReplicaContext):
    """The context of a replica that has nobody to wait for."""

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value


class Extended(mirrored_strategy.MirroredExtended):
    """TensorFlow's mirrored machinery, able to run on some of its replicas only."""

    def __init__(self, strategy: "Strategy", devices: Sequence[str], reducer: Any) -> None:
        self._team = _Team()
        super().__init__(strategy, devices=list(devices), cross_device_ops=reducer)

    @contextlib.contextmanager
    def alone(self, replica: int) -> Iterator[None]:
        """Act as `replica` with no other in sight: reads, writes and reductions stay local.

        Unlike under `strategy.run`, such code may sit in a branch, a loop or an XLA function.
        """
        context = _AloneContext(self._container_strategy(), replica)
        with self._confined((replica,), alone=True), tf.device(self._devices[replica]), context:
            yield

    def run_together(self, replicas: Sequence[int], function: Callable[[int], Any]) -> list[Any]:
        """Call `function(replica)` on `replicas`, which may reduce among themselves."""
        if len(replicas) == 1:
            with self.alone(replicas[0]):
                return [function(replicas[0])]
        results = {}

        @tf.autograph.experimental.do_not_convert
        def call() -> None:
            replica = tf.distribute.get_replica_context()._replica_id
            results[replica] = function(replica)

        with self._confined(tuple(replicas), alone=False):
            self._call_for_each_replica(call, (), {})
        return [results[replica] for replica in replicas]

    @contextlib.contextmanager
    def _confined(self, replicas: tuple[int, ...], alone: bool) -> Iterator[None]:
        team = self._team
        before = team.replicas, team.alone
        team.replicas, team.alone = replicas, alone
        try:
            yield
        finally:
            team.replicas, team.alone = before

    @property
    def worker_devices(self) -> tuple[str, ...]:
        replicas = self._team.replicas
        return self._devices if replicas is None else tuple(self._devices[r] for r in replicas)

    @property
    def _num_replicas_in_sync(self) -> int:
        return len(self.worker_devices)

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        replicas = self._team.replicas
        return replica_id if replicas is None else replicas[replica_id]

    def _use_merge_call(self) -> bool:
        return not self._team.alone and super()._use_merge_call()

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if self._team.alone:
            return value
        return super()._replica_ctx_all_reduce(reduce_op, value, options)

    def _broadcast_to(self, tensor: Any, destinations: Any) -> Any:
        return tensor if self._team.alone else super()._broadcast_to(tensor, destinations)

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        return self._container_strategy()._adopt(super()._create_variable(next_creator, **kwargs))


class Strategy(tf.distribute.MirroredStrategy):
    """TensorFlow's `MirroredStrategy` on `Extended`, safe to create many times."""

    def __init__(self, devices: Sequence[str], reducer: tf.distribute.CrossDeviceOps) -> None:
        self._collective_key_base = next(_collective_key_bases)
        tf.distribute.Strategy.__init__(self, Extended(self, devices, reducer))

    def _adopt(self, variable: Any) -> Any:
        """Return what stands for a variable that was just created in the scope."""
        return variable


def current_replica() -> int | None:
    """Return the replica of one of our strategies that this code runs on, if any."""
    context = tf.distribute.get_replica_context()
    if context is None or not isinstance(context.strategy, Strategy):
        return None
    return context._replica_id


def copies(variable: Any) -> tuple[tf.Variable, ...]:
    """Return a variable's copy on each replica, or () if it is not distributed."""
    return variable._values if isinstance(variable, values.DistributedVariable) else ()


def per_replica(parts: Sequence[Any]) -> Any:
    """Join one structure a replica into one structure that `strategy.run` takes apart."""
    return tf.nest.map_structure(
        lambda *leaves: None if leaves[0] is None else values.PerReplica(leaves), *parts
    )


def promise_full_rounds(dataset: tf.distribute.DistributedDataset) -> None:
    """Spare `dataset` the slow search for replicas whose input has ended before the others'."""
    dataset._enable_get_next_as_optional = False


def call_pruned(function: Callable[[Any], tf.Tensor], argument: Any) -> tf.Tensor:
    """Return `function(argument)`, running only the ops that the result needs: no side effects."""
    leaves = tf.nest.flatten(argument, expand_composites=True)
    tensors = [leaf for leaf in leaves if leaf is not None]

    def on_tensors(*placeholders: tf.Tensor) -> tf.Tensor:
        remaining = iter(placeholders)
        filled = [None if leaf is None else next(remaining) for leaf in leaves]
        return function(tf.nest.pack_sequence_as(argument, filled, expand_composites=True))

    whole = tf.compat.v1.wrap_function(
        on_tensors, [tf.TensorSpec(t.shape, t.dtype) for t in tensors]
    )
    return whole.prune(whole.inputs[: len(tensors)], whole.outputs[0])(*tensors)
