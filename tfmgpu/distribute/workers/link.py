"""Sums and concatenations over workers, eagerly or in a graph, by TensorFlow's collective ops."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfmgpu.distribute import collective_ops, exchange, tf_internals

Hosts = tuple[int, ...]  # The ranks of the workers that take part.

_MOST_AT_ONCE = 2**26  # Elements. gRPC carries no message above 2 GiB.


class Progress:
    """Counts the collective ops on all links of this process.

    Attributes:
        begun: For each worker, those that this one has begun with it. Its own entry has them all.
        ended: How many are over.
    """

    def __init__(self, workers: int) -> None:
        with tf_internals.outside_any_scope(), tf.device(tf_internals.HOST):
            self.begun = tf.Variable(tf.zeros([workers], tf.int64), trainable=False)
            self.ended = tf.Variable(tf.zeros([], tf.int64), trainable=False)

    def counting(
        self, op: Callable[[tf.Tensor], tf.Tensor], flat: tf.Tensor, hosts: Hosts
    ) -> tf.Tensor:
        """Return `op(flat)`, which these workers run together."""
        partners = [int(host in hosts) for host in range(self.begun.shape[0])]
        with tf.device(tf_internals.HOST), tf.control_dependencies([flat]):
            begun = self.begun.assign_add(partners, read_value=False)
        with tf.control_dependencies([] if begun is None else [begun]):
            result = op(flat)
        with tf.device(tf_internals.HOST), tf.control_dependencies([result]):
            self.ended.assign_add(1, read_value=False)
        return result


class Link:
    """One channel between the workers, on which all must make the same calls in the same order.

    Args:
        name: The same on all workers, and another for each channel.
        progress: Where its ops are counted, if anywhere.
        gpu: The GPU from which NCCL carries the buffers. Without one, gRPC does, from the host.
    """

    def __init__(
        self, name: str, rank: int, size: int, progress: Progress | None, gpu: str | None = None
    ) -> None:
        self.rank, self.size, self.device = rank, size, gpu or tf_internals.HOST
        self._name, self._progress, self._uses_nccl = name, progress, gpu is not None
        self._token = collective_ops.make_token(self.device)
        # Sizes are needed on the host, and reading them from a GPU would stall it.
        self._for_sizes = Link(f"{name} sizes", rank, size, progress) if gpu else self

    def sum(self, values: Sequence[Any], hosts: Hosts | None = None, wire: Any = None) -> list[Any]:
        """Return the sums of the workers' tensors or slices. One buffer travels for each type.

        Args:
            hosts: By default all.
            wire: The 16-bit type in which floats travel, if any.
        """
        hosts = hosts or tuple(range(self.size))
        totals = list(values)
        if len(hosts) == 1:
            return totals
        if self._uses_nccl:
            if any(value.dtype == tf.bfloat16 for value in values):
                wide = [tf.cast(v, tf.float32) if v.dtype == tf.bfloat16 else v for v in values]
                sums = zip(self.sum(wide, hosts, wire), values, strict=True)
                return [tf.cast(total, value.dtype) for total, value in sums]
            wire = exchange.nccl_wire(wire)
        by_type: dict[tf.DType, list[int]] = {}
        with tf.device(self.device):
            scales = self._scales(values, hosts) if wire == tf.float16 else {}
            for index, value in enumerate(values):
                if isinstance(value, tf.IndexedSlices):
                    totals[index] = self._join_slices(value, hosts, wire, scales.get(index))
                else:
                    by_type.setdefault(_carrier(value.dtype, wire), []).append(index)
            for dtype, indices in by_type.items():
                flat = [tf.reshape(_encode(values[i], dtype, scales.get(i)), [-1]) for i in indices]
                sizes = [exchange.static(tf.size(part)) for part in flat]
                parts = tf.split(self._reduce(tf.concat(flat, 0), hosts), sizes)
                for i, part in zip(indices, parts, strict=True):
                    total = _decode(part, values[i].dtype, scales.get(i))
                    totals[i] = tf.reshape(total, tf.shape(values[i]))
        return totals

    def from_chief(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return worker 0's tensors."""
        return self.sum([tf.zeros_like(t) if self.rank else t for t in tensors])

    def concat(self, tensor: tf.Tensor, hosts: Hosts) -> tf.Tensor:
        """Return the workers' rows, of which each may have any number, in the order of rank."""
        with tf.device(self.device):
            # There is no op to gather bfloat16, so its bits travel as those of float16.
            sent = tf.cast(tensor, _carrier(tensor.dtype, None))
            sent = tf.bitcast(sent, tf.float16) if sent.dtype == tf.bfloat16 else sent
            shape = tf.shape(sent)
            with tf.device(tf_internals.HOST):
                counts = tf.unstack(self._for_sizes.stack(shape[0], hosts), len(hosts))
                missing = tf.reduce_max([*counts, 1]) - shape[0]
                filler_shape = tf.concat([[missing], shape[1:]], 0)
            stacked = self.stack(tf.concat([sent, tf.zeros(filler_shape, sent.dtype)], 0), hosts)
            rows = tf.concat([stacked[i, : counts[i]] for i in range(len(hosts))], 0)
            convert = tf.bitcast if tensor.dtype == tf.bfloat16 else tf.cast
            return tf.ensure_shape(convert(rows, tensor.dtype), [None, *tensor.shape[1:]])

    def stack(self, tensor: tf.Tensor, hosts: Hosts | None = None) -> tf.Tensor:
        """Return the workers' tensors, which have one shape, along a new first axis."""
        hosts = hosts or tuple(range(self.size))
        with tf.device(self.device):
            flat = self._run(self._group(hosts).all_gather, tf.reshape(tensor, [-1]), hosts)
            return tf.reshape(flat, tf.concat([[len(hosts)], tf.shape(tensor)], 0))

    def _reduce(self, flat: tf.Tensor, hosts: Hosts) -> tf.Tensor:
        size = flat.shape[0]
        if size == 0:
            return flat
        if size is not None and size > _MOST_AT_ONCE:
            pieces = [flat[i : i + _MOST_AT_ONCE] for i in range(0, size, _MOST_AT_ONCE)]
            return tf.concat([self._reduce(piece, hosts) for piece in pieces], 0)
        return self._run(self._group(hosts).all_reduce, flat, hosts)

    def _group(self, hosts: Hosts) -> collective_ops.Group:
        name = f"{self._name} among {hosts}"
        return collective_ops.Group(name, len(hosts), self._token, self._uses_nccl)

    def _run(
        self, op: Callable[[tf.Tensor], tf.Tensor], flat: tf.Tensor, hosts: Hosts
    ) -> tf.Tensor:
        return op(flat) if self._progress is None else self._progress.counting(op, flat, hosts)

    def _scales(self, values: Sequence[Any], hosts: Hosts) -> dict[int, tf.Tensor]:
        """Return the factors, common to all workers, with which no sum overflows float16."""
        tensors = [v.values if isinstance(v, tf.IndexedSlices) else v for v in values]
        peaks = {
            index: tf.maximum(exchange.peak(tensor), 0.0)  # An empty tensor's is -inf.
            for index, tensor in enumerate(tensors)
            if tensor.dtype.is_floating and tensor.dtype.size > 2
        }
        if not peaks:
            return {}
        bounds = self._reduce(tf.stack(list(peaks.values())), hosts)
        return dict(zip(peaks, tf.unstack(exchange.scale_for(bounds), len(peaks)), strict=True))

    def _join_slices(self, slices: Any, hosts: Hosts, wire: Any, scale: Any) -> tf.IndexedSlices:
        rows = self.concat(_encode(slices.values, _carrier(slices.dtype, wire), scale), hosts)
        indices = self.concat(slices.indices, hosts)
        return tf.IndexedSlices(_decode(rows, slices.dtype, scale), indices, slices.dense_shape)


def _carrier(dtype: tf.DType, wire: Any) -> tf.DType:
    if not dtype.is_floating:
        return tf.int64
    return wire if wire and dtype.size > 2 else dtype


def _encode(tensor: tf.Tensor, dtype: tf.DType, scale: Any) -> tf.Tensor:
    return tf.cast(tensor if scale is None else tensor * tf.cast(scale, tensor.dtype), dtype)


def _decode(tensor: tf.Tensor, dtype: tf.DType, scale: Any) -> tf.Tensor:
    tensor = tf.cast(tensor, dtype)
    return tensor if scale is None else tensor / tf.cast(scale, dtype)
