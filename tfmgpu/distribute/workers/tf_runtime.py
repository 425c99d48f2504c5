"""The private names behind TensorFlow's collective runtime.

tests/distribute/test_internals.py fails when a release moves one.
"""

import contextlib
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import grpc
import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.data.util import random_seed
from tensorflow.python.distribute import cross_device_ops, input_util, values
from tensorflow.python.eager import context
from tensorflow.python.saved_model import nested_structure_coder

from tfmgpu.distribute import exchange, tf_internals


def start_server(addresses: Sequence[str], rank: int) -> None:
    """Start TensorFlow as one task of a cluster, without waiting for the others.

    Its coordination service stays off: that waits for a missing worker while it holds the
    interpreter's lock, and takes SIGTERM for itself, so that only SIGKILL would end the wait.
    """
    config = context.context().config
    config.experimental.collective_group_leader = _task(0)
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
        job_name="worker",
        task_index=rank,
        protocol="grpc",
        default_session_config=config,
    )
    context.context().enable_collective_ops(server)
    context.ensure_initialized()


def answers(rank: int, seconds: float) -> bool:
    """Return whether a worker's server answers in time, and is the one that we first met."""
    try:
        context.context().check_collective_ops_peer_health(_task(rank), int(seconds * 1000))
    except tf.errors.OpError:
        return False
    return True


class Identity(NamedTuple):
    """Who a server is. Its devices have random numbers that tell it from any other process."""

    rank: int
    devices: bytes


def identify(address: str) -> Identity | None:
    """Return the worker that listens at an address, or None if none answers there."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            devices = channel.unary_unary("/tensorflow.WorkerService/GetStatus")(b"", timeout=2)
        except grpc.RpcError:
            return None
    task = re.search(rb"/task:(\d+)/", devices)
    return Identity(int(task[1]), devices) if task else None


def abort_collectives(reason: str) -> None:
    """Make all collective ops of this process fail, those that are waiting too."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, reason)


def seed_datasets(common: int) -> None:
    """Make unseeded datasets shuffle alike on all workers.

    `tf.random.set_seed` would do that too, but would also give all workers the same noise, and
    every epoch the same augmentation.
    """
    stock, seeds = random_seed.get_seed, random.Random(common)

    def get_seed(seed: Any) -> Any:
        is_unseeded = seed is None and context.global_seed() is None
        return stock(seeds.getrandbits(30) if is_unseeded else seed)

    random_seed.get_seed = get_seed


def encode_specs(structure: Any) -> bytes:
    """Return the layout, shapes and types of a nested structure of tensors."""
    specs = tf.nest.map_structure(
        lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), structure
    )
    return nested_structure_coder.encode_structure(specs).SerializeToString()


def decode_specs(encoded: bytes) -> Any:
    """Return the structure of specs that `encode_specs` described."""
    return nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(encoded))


def run_until_all_end(dataset: tf.distribute.DistributedDataset) -> None:
    """Give replicas whose input has ended empty batches, for as long as any other has rows."""
    dataset._enable_get_next_as_optional = True
    dataset._cardinality = tf.data.UNKNOWN_CARDINALITY


def _task(rank: int) -> str:
    return f"/job:worker/replica:0/task:{rank}"


class Extended(tf_internals.Extended):
    """The mirrored machinery of one worker, with reductions that go on across the cluster.

    A metric is the exception: reading one never waits for another worker.
    """

    def __init__(self, strategy: Any, devices: Sequence[str], reducer: Any) -> None:
        super().__init__(strategy, devices, reducer)
        self._link = strategy._link
        self.hosts = tuple(range(self._link.size))
        self.first_replica = self._link.rank * len(devices)
        self.all_replicas = self._link.size * len(devices)

    @contextlib.contextmanager
    def among(self, hosts: tuple[int, ...]) -> Iterator[None]:
        """Reduce over these workers only."""
        before, self.hosts = self.hosts, hosts
        try:
            yield
        finally:
            self.hosts = before

    @property
    def _num_replicas_in_sync(self) -> int:
        return 1 if self._team.alone else len(self.worker_devices) * len(self.hosts)

    def _create_variable(self, next_creator: Any, **keywords: Any) -> Any:
        """Start from the chief's weights, as a loop of the user's own has no other occasion."""
        variable = super()._create_variable(next_creator, **keywords)
        if variable.trainable and self._link.size > 1 and tf.executing_eagerly():
            self._container_strategy()._take_chiefs([tf_internals.copies(variable)])
        return variable

    def _in_multi_worker_mode(self) -> bool:
        return self._link.size > 1

    def _use_merge_call(self) -> bool:
        return self._crosses_hosts() or super()._use_merge_call()

    def _crosses_hosts(self, value: Any = None) -> bool:
        is_local = isinstance(value, values.DistributedVariable | values.Mirrored)
        return len(self.hosts) > 1 and not self._team.alone and not is_local

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        if not self._crosses_hosts(value):
            return super()._reduce_to(reduce_op, value, destinations, options)
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> Any:
        if not self._crosses_hosts():
            return super()._batch_reduce_to(reduce_op, pairs, options)
        with tf.device(self._link.device):
            own = [self._sum_of_replicas(value) for value, _ in pairs]
            totals = self._link.sum(own, self.hosts)
            if reduce_op == tf.distribute.ReduceOp.MEAN:
                totals = [exchange.divide(total, self._num_replicas_in_sync) for total in totals]
        return [
            cross_device_ops.simple_broadcast(total, destinations, always_mirrored=True)
            for total, (_, destinations) in zip(totals, pairs, strict=True)
        ]

    def _sum_of_replicas(self, value: Any) -> Any:
        parts = self._on_each_replica(value)
        if not isinstance(parts[0], tf.IndexedSlices):
            return tf.add_n([tf.convert_to_tensor(part) for part in parts])
        rows, indices = tf.concat([p.values for p in parts], 0), [p.indices for p in parts]
        return tf.IndexedSlices(rows, tf.concat(indices, 0), parts[0].dense_shape)

    def _on_each_replica(self, value: Any) -> list[Any]:
        if isinstance(value, values.DistributedValues):
            return list(value.values)
        return [value] * len(self.worker_devices)

    def _gather_to_implementation(
        self, value: Any, destinations: Any, axis: int, options: Any
    ) -> Any:
        if not self._crosses_hosts():
            return super()._gather_to_implementation(value, destinations, axis, options)
        with tf.device(self._link.device):
            own = tf.experimental.numpy.moveaxis(
                tf.concat(self._on_each_replica(value), axis), axis, 0
            )
            whole = tf.experimental.numpy.moveaxis(self._link.concat(own, self.hosts), 0, axis)
        return cross_device_ops.simple_broadcast(whole, destinations, always_mirrored=True)

    def _distribute_datasets_from_function(self, dataset_fn: Any, options: Any) -> Any:
        place = tf.distribute.InputContext(self._link.size, self._link.rank, self.all_replicas)
        workers = self._input_workers_with_options(options)
        return input_util.get_distributed_datasets_from_function(
            dataset_fn, workers, [place], self._container_strategy(), options
        )

    def _experimental_distribute_values_from_function(self, value_fn: Any) -> Any:
        own = range(self.first_replica, self.first_replica + len(self._devices))
        parts = [
            value_fn(tf.distribute.experimental.ValueContext(r, self.all_replicas)) for r in own
        ]
        return tf.nest.map_structure(lambda *leaves: values.PerReplica(leaves), *parts)
