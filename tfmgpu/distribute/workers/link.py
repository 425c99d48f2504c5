"""Sums and concatenations over workers, eagerly or in a graph, by TensorFlow's collective ops."""

import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfmgpu.distribute import exchange, tf_internals

Hosts = tuple[int, ...]  # The ranks of the workers that take part.

_MOST_AT_ONCE = 2**26  # Elements. gRPC carries no message above 2 GiB.


class Link:
    """One channel between the workers, on which all must make the same calls in the same order.

    Workers trace their graphs at different times, so no op is known by when it was traced: its
    keys follow from the channel's name, from who takes part, and from what is sent.

    Args:
        name: The same on all workers, and another for each channel.
        begun: Counts, for each worker, the ops that this one has begun with it.
        device: Where the buffers are.
        nccl: Whether NCCL carries them, and not gRPC.
    """

    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        begun: tf.Variable | None,
        device: str = tf_internals.HOST,
        nccl: bool = False,
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._name, self._begun, self._hint = name, begun, "nccl" if nccl else "ring"
        self._token = begun  # Ops that take the same variable run in the order of their tracing.
        if device != tf_internals.HOST:
            with tf_internals.outside_any_scope(), tf.device(device):
                self._token = tf.Variable(0.0, trainable=False)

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
        if self._hint == "nccl":  # TensorFlow's NCCL has no bfloat16.
            if any(value.dtype == tf.bfloat16 for value in values):
                wide = [tf.cast(v, tf.float32) if v.dtype == tf.bfloat16 else v for v in values]
                sums = zip(self.sum(wide, hosts, wire), values, strict=True)
                return [tf.cast(total, value.dtype) for total, value in sums]
            wire = wire and tf.float16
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
                sizes = [exchange.static(tf.size(part, tf.int64)) for part in flat]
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
            shape = tf.shape(sent, tf.int64)
            counts = self.stack(shape[:1], hosts)[:, 0]
            most = tf.maximum(tf.reduce_max(counts), 1)
            filler = tf.zeros(tf.concat([[most - shape[0]], shape[1:]], 0), sent.dtype)
            stacked = self.stack(tf.concat([sent, filler], 0), hosts)
            rows = tf.concat([stacked[i, : counts[i]] for i in range(len(hosts))], 0)
            convert = tf.bitcast if tensor.dtype == tf.bfloat16 else tf.cast
            return tf.ensure_shape(convert(rows, tensor.dtype), [None, *tensor.shape[1:]])

    def stack(self, tensor: tf.Tensor, hosts: Hosts | None = None) -> tf.Tensor:
        """Return the workers' tensors, which have one shape, along a new first axis."""
        hosts = hosts or tuple(range(self.size))
        with tf.device(self.device):
            flat = self._run(tf.raw_ops.CollectiveGatherV2, tf.reshape(tensor, [-1]), hosts)
            return tf.reshape(flat, tf.concat([[len(hosts)], tf.shape(tensor)], 0))

    def _reduce(self, flat: tf.Tensor, hosts: Hosts) -> tf.Tensor:
        size = flat.shape[0]
        if size == 0:
            return flat
        if size is not None and size > _MOST_AT_ONCE:
            pieces = [flat[i : i + _MOST_AT_ONCE] for i in range(0, size, _MOST_AT_ONCE)]
            return tf.concat([self._reduce(piece, hosts) for piece in pieces], 0)
        return self._run(tf.raw_ops.CollectiveReduceV2, flat, hosts, merge_op="Add", final_op="Id")

    def _run(self, op: Any, flat: tf.Tensor, hosts: Hosts, **options: str) -> tf.Tensor:
        purpose = repr((self._name, hosts, op.__name__, flat.dtype.name))
        counted = []
        if self._begun is not None:
            with tf.device(tf_internals.HOST), tf.control_dependencies([flat]):
                partners = [int(host in hosts) for host in range(self.size)]
                counted = [self._begun.assign_add(partners, read_value=False)]
        with tf.control_dependencies([op for op in counted if op is not None]):
            return op(
                input=flat,
                group_size=len(hosts),
                group_key=zlib.crc32(purpose.encode()) >> 1,
                instance_key=tf.size(flat),  # TensorFlow ties a key to one shape for good.
                ordering_token=[] if self._token is None else [self._token.handle],
                communication_hint=self._hint,
                **options,
            )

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
