"""Timing an all-reduce: within a worker in full, and between workers with little traffic."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from tfmgpu.distribute.collectives.local import LocalCollectives, PerReplica
from tfmgpu.distribute.collectives.remote import RemoteCollectives
from tfmgpu.distribute.compat.tf_internals import copies
from tfmgpu.distribute.process_group import ProcessGroup

Result = TypeVar("Result")

_ENOUGH_SECONDS = 0.1  # A transfer that takes this long shows the link's rate.
_FIRST_BYTES = 2**16
# The first transfers of a size also pay for new buffers, and take up to five times as long.
_FEWEST_TRIES, _MOST_TRIES, _SECONDS_OF_TRIES = 2, 5, 1.0


def timed(function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the function's result, and the seconds until all devices had finished."""
    start = time.perf_counter()
    result = function()
    tf.test.experimental.sync_devices()
    return result, time.perf_counter() - start


def count_bytes(variables: Sequence[tf.Variable], wire_dtype: str | None) -> int:
    """Return the size of these variables as they travel."""
    return sum(math.prod(v.shape) * tf.as_dtype(wire_dtype or v.dtype).size for v in variables)


def time_local(
    local: LocalCollectives, variables: Sequence[tf.Variable], wire: str | None
) -> float:
    """Return the seconds for a sum of tensors like these variables over a worker's devices."""
    replicas = {replica: replica for replica in range(len(local.devices))}

    def values_on(replica: int) -> list[tf.Tensor]:
        # A replica's own copy takes no more memory.
        return [
            copies(v)[replica].read_value()
            if len(copies(v)) == len(replicas)
            else tf.zeros(v.shape, v.dtype)
            for v in variables
        ]

    def fastest(function: Callable[[PerReplica], PerReplica]) -> float:
        graph = tf.function(function, autograph=False).get_concrete_function(values)
        return min(timed(lambda: graph(values))[1] for _ in range(_MOST_TRIES))

    values = local.on_each(values_on, replicas)
    with_sum = fastest(lambda values: local.all_reduce(values, list(replicas), wire))
    return max(0.0, with_sum - fastest(lambda values: values))


def time_remote(workers: ProcessGroup, remote: RemoteCollectives, most_bytes: int) -> float:
    """Return the seconds for a sum of so many bytes over all workers, the same on each."""
    latency, size = _time_sum(workers, remote, 4), max(4, min(_FIRST_BYTES, most_bytes))
    while (seconds := _time_sum(workers, remote, size) - latency) < _ENOUGH_SECONDS:
        if size >= most_bytes:
            break
        size = min(4 * size, most_bytes)
    return latency + max(seconds, 0.0) * most_bytes / size


def _time_sum(workers: ProcessGroup, remote: RemoteCollectives, size: int) -> float:
    """Return the time of the worker that came last, and so waited for nobody."""
    with tf.device(remote.device):
        zeros = tf.zeros([size // 4])
    times: list[float] = []
    workers.gather(None, "time the link")
    while len(times) < (_MOST_TRIES if sum(times) < _SECONDS_OF_TRIES else _FEWEST_TRIES):
        with workers.explaining():
            seconds = timed(lambda: remote.all_reduce([zeros]))[1]
        times.append(min(workers.gather(seconds, "time the link")))
    return min(times)
