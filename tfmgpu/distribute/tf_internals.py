"""Every private TensorFlow name that the strategies use.

tests/distribute/test_internals.py fails when a release moves one.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import (
    cross_device_ops,
    distribute_lib,
    mirrored_strategy,
    values,
    values_util,
)
from tensorflow.python.eager.polymorphic_function import atomic_function

from tfmgpu.optimizers.colocated import LoneReplica

HOST = "/device:CPU:0"

# Collective keys are process-wide, and TensorFlow starts every strategy at the same one.
_collective_key_bases = itertools.count(100_000, 1_000)


class _Team(threading.local):
    """The replicas that this thread's work is confined to; None stands for all."""

    replicas: tuple[int, ...] | None = None
    alone = False


class Extended(mirrored_strategy.MirroredExtended):
    """TensorFlow's mirrored machinery, able to run on some of its replicas only.

    Attributes:
        hosts: The workers whose replicas reduce together at the moment.
        first_replica: The number, over all workers, of this one's replica 0.
        all_replicas: The number of replicas on all workers.
    """

    def __init__(self, strategy: "Strategy", devices: Sequence[str], reducer: Any) -> None:
        self._team = _Team()
        self.hosts: tuple[int, ...] = (0,)
        self.first_replica, self.all_replicas = 0, len(devices)
        super().__init__(strategy, devices=list(devices), cross_device_ops=reducer)

    @contextlib.contextmanager
    def alone(self, replica: int) -> Iterator[None]:
        """Act as `replica` with no other in sight: reads, writes and reductions stay local.

        Unlike under `strategy.run`, such code may sit in a branch, a loop or an XLA function.
        """
        context = LoneReplica(self._container_strategy(), self.first_replica + replica)
        with self._confined((replica,), alone=True), tf.device(self._devices[replica]), context:
            yield

    def run_together(self, replicas: Sequence[int], function: Callable[[int], Any]) -> list[Any]:
        """Call `function(replica)` on `replicas`, which may reduce among themselves."""
        if len(replicas) == len(self.hosts) == 1:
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
        return self.first_replica + (replica_id if replicas is None else replicas[replica_id])

    def _get_local_replica_id(self, replica_id_in_sync_group: Any) -> Any:
        first = self.first_replica
        return replica_id_in_sync_group - first if first else replica_id_in_sync_group

    def _use_merge_call(self) -> bool:
        return not self._team.alone and super()._use_merge_call()

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if self._team.alone:
            return value
        return super()._replica_ctx_all_reduce(reduce_op, value, options)

    def _broadcast_to(self, tensor: Any, destinations: Any) -> Any:
        return tensor if self._team.alone else super()._broadcast_to(tensor, destinations)

    def _update(self, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        if isinstance(var, AveragedVariable):
            var.show_own_values()
            var.cluster_mean = None
        return super()._update(var, fn, args, kwargs, group)

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        variable = super()._create_variable(next_creator, **kwargs)
        averages = self._container_strategy()._averages_on_read
        if averages and isinstance(variable, values.MirroredVariable):
            return AveragedVariable(
                variable.distribute_strategy, variable._values, variable.aggregation
            )
        return variable


class SplitExtended(Extended):
    """One replica that spans devices. Its variables are plain ones, born on the host."""

    def __init__(self, strategy: "Strategy", devices: Sequence[str], reducer: Any) -> None:
        super().__init__(strategy, devices[:1], reducer)
        self._retrace_functions_for_each_device = False

    @contextlib.contextmanager
    def alone(self, replica: int) -> Iterator[None]:
        context = LoneReplica(self._container_strategy(), replica)
        with self._confined((replica,), alone=True), context:
            yield

    def _call_for_each_replica(self, fn: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._local_results((args, kwargs))[0]
        with self.alone(0):
            return fn(*args, **kwargs)

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        neighbour = kwargs.pop("colocate_with", None)
        with tf.init_scope(), tf.device(HOST if neighbour is None else neighbour.device):
            return next_creator(**kwargs)

    def _validate_colocate_with_variable(self, colocate_with_variable: Any) -> None:
        pass

    def _update(self, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        with tf.device(var.device), distribute_lib.UpdateContext(0):
            result = fn(var, *args, **kwargs)
        return result if group else (result,)


class Strategy(tf.distribute.MirroredStrategy):
    """TensorFlow's `MirroredStrategy` on `Extended`, safe to create many times."""

    _averages_on_read = False
    _extended_class = Extended

    def __init__(self, devices: Sequence[str], reducer: tf.distribute.CrossDeviceOps) -> None:
        self._collective_key_base = next(_collective_key_bases)
        tf.distribute.Strategy.__init__(self, self._extended_class(self, devices, reducer))


class AveragedVariable(values.MirroredVariable):
    """A variable whose copies may drift apart. Read from outside a replica, it is their mean.

    Attributes:
        apart: Whether the copies may differ.
        assigned: Set whenever somebody gives all copies a value.
        fetch_mean: In a cluster, sets `cluster_mean`, with the help of all other workers.
        cluster_mean: The mean over all workers, while it is known.
    """

    apart = False
    assigned = False
    fetch_mean: Callable[["AveragedVariable"], None] | None = None
    cluster_mean: tf.Tensor | None = None
    _own_values: list[tf.Tensor] | None = None

    def show_mean(self) -> None:
        """Give every copy the mean, and keep its own value aside."""
        if self.apart and self._own_values is None:
            mean, self._own_values = self._mean(), []
            for copy in self._values:
                with tf.device(copy.device):
                    self._own_values.append(copy.read_value())
                    copy.assign(mean)

    def show_own_values(self) -> None:
        """Undo `show_mean`."""
        if self._own_values is not None:
            with tf.init_scope():
                for copy, value in zip(self._values, self._own_values, strict=True):
                    copy.assign(value)
            self._own_values = None

    def own_values(self) -> list[Any]:
        """Return each replica's own value."""
        return self._own_values or list(self._values)

    def value(self) -> tf.Tensor:
        return self._mean() if self._reads_as_mean() else super().value()

    def _get(self) -> Any:
        return self._mean() if self._reads_as_mean() else super()._get()

    def _update_cross_replica(self, update_fn: Any, value: Any, **kwargs: Any) -> Any:
        self.assigned = True
        return super()._update_cross_replica(update_fn, value, **kwargs)

    def _reads_as_mean(self) -> bool:
        on_replica = (
            current_replica() is not None or distribute_lib.get_update_replica_id() is not None
        )
        # A graph that is traced now may run when the copies have parted.
        may_differ = self.apart or not tf.executing_eagerly()
        return may_differ and not on_replica and not values_util.is_saving_non_distributed()

    def _mean(self) -> tf.Tensor:
        if self.fetch_mean and self.dtype.is_floating and tf.executing_eagerly():
            if self.cluster_mean is None:
                self.fetch_mean(self)
            if self.cluster_mean is not None:
                first = self._values[0].read_value()
                # The same on all workers, bit for bit, and still differentiable.
                return self.cluster_mean + (first - tf.stop_gradient(first))
        return self._mean_of(self._values)

    def own_mean(self) -> tf.Tensor:
        """Return the mean over this worker's replicas."""
        return self._mean_of(self.own_values())

    def _mean_of(self, own: Sequence[Any]) -> tf.Tensor:
        first, *others = map(tf.convert_to_tensor, own)
        if not others or not self.dtype.is_floating:
            return first
        # Exact where the copies are equal, and differentiable like an ordinary variable.
        offsets = [
            tf.where(other == first, tf.zeros_like(first), other - first) for other in others
        ]
        return first + tf.stop_gradient(tf.add_n(offsets) / len(own))


def current_replica() -> int | None:
    """Return the replica of one of our strategies that this code runs on, if any."""
    context = tf.distribute.get_replica_context()
    if context is None or not isinstance(context.strategy, Strategy):
        return None
    return context._replica_id


@contextlib.contextmanager
def outside_any_scope() -> Iterator[None]:
    """Leave the open strategy scope, if there is one, for a while."""
    graph = tf.compat.v1.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


def copies(variable: Any) -> tuple[tf.Variable, ...]:
    """Return a variable's copy on each replica, or () if it is not distributed."""
    return variable._values if isinstance(variable, values.DistributedVariable) else ()


def is_mirrored(variable: Any) -> bool:
    """Return whether a variable has a copy on each replica, all of which stand for one value."""
    return isinstance(variable, values.MirroredVariable)


def mirrored(parts: Sequence[Any]) -> tf.distribute.DistributedValues:
    """Return one value that has these equal parts on the replicas."""
    return values.Mirrored(parts)


def are_on(devices: Sequence[str], *distributed: Any) -> bool:
    """Return whether each of these values or destinations has its parts on `devices`, in order."""
    wanted = [cross_device_ops.get_devices_from(device)[0] for device in devices]
    return all(
        [cross_device_ops.get_devices_from(name)[0] for name in names] == wanted
        for names in map(cross_device_ops.get_devices_from, distributed)
    )


def promise_full_rounds(dataset: tf.distribute.DistributedDataset) -> None:
    """Spare `dataset` the slow search for replicas whose input has ended before the others'."""
    dataset._enable_get_next_as_optional = False


def inner_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Return the bodies of a loop, a branch or a function call."""
    if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
        return [atomic_function.to_func_graph(op.graph._get_function(op.get_attr("f").name))]
    names = ("_body_graph", "_true_graph", "_false_graph")
    return [getattr(op, name) for name in names if hasattr(op, name)]


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Make an op of a graph that is still being traced wait for another."""
    op._add_control_input(earlier)


def create_op(like: tf.Operation, inputs: list[tf.Tensor], name: str) -> tf.Operation:
    """Return a new op with the type and the attributes of another, but none of its ties."""
    attrs = {key: value for key, value in like.node_def.attr.items() if key != "_class"}
    dtypes = [output.dtype for output in like.outputs]
    return like.graph._create_op_internal(like.type, inputs, dtypes, name=name, attrs=attrs)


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
