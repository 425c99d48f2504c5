"""Adding tensors up over devices."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfmgpu.distribute import nccl, stalls, tf_internals

BUCKET_BYTES = 2**24  # Enough for NCCL to reach its full rate.
_FLOAT16_HEADROOM = 2.0**15


class Exchange:
    """Sums one list of tensors a device, and hands every device the same sums.

    Args:
        devices: Each replica's device.
        wire_dtype: The 16-bit type that `compress=True` sends, if any.
    """

    def __init__(self, devices: Sequence[str], wire_dtype: str | None) -> None:
        self.devices = tuple(devices)
        self.wire_dtype = wire_dtype and tf.as_dtype(wire_dtype)
        self.uses_nccl = nccl.can_join(self.devices)

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Return a block for running a graph with these sums, which is reported if it stalls."""
        return stalls.nccl_watchdog().watching() if self.uses_nccl else contextlib.nullcontext()

    def sum(
        self,
        values: dict[int, list[Any]],
        receivers: Sequence[int],
        *,
        compress: bool = False,
        keep_sparse: bool = False,
    ) -> dict[int, list[Any]]:
        """Return the sums of the senders' `values` for each receiver, both by replica.

        An entry is a tensor, `tf.IndexedSlices`, or None on every sender. Slices travel
        in whichever form is smaller, unless `keep_sparse`.
        """
        if len(receivers) == 1 and list(values) == list(receivers):
            return values
        wire = self.wire_dtype if compress else None
        columns = [
            dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)
        ]
        sums: dict[int, list[Any]] = {receiver: [None] * len(columns) for receiver in receivers}
        dense = {}
        for position, column in enumerate(columns):
            first = next(iter(column.values()))
            if isinstance(first, tf.IndexedSlices):
                for receiver, total in self._sum_slices(column, receivers, wire, keep_sparse):
                    sums[receiver][position] = total
            elif first is not None:
                dense[position] = column
        if dense:
            tensors = {r: [column[r] for column in dense.values()] for r in values}
            for receiver, totals in self._sum_dense(tensors, receivers, wire).items():
                for position, total in zip(dense, totals, strict=True):
                    sums[receiver][position] = total
        return sums

    def on_each(self, function: Any, values: dict[int, Any]) -> dict[int, Any]:
        """Return `function` of each replica's value, computed on that replica's device."""
        results = {}
        for replica, value in values.items():
            with tf.device(self.devices[replica]):
                results[replica] = function(value)
        return results

    def _sum_slices(
        self, slices: dict[int, Any], receivers: Sequence[int], wire: Any, keep_sparse: bool
    ) -> list[tuple[int, Any]]:
        first = next(iter(slices.values()))

        def gathered() -> list[tf.IndexedSlices]:
            rows = self.on_each(lambda part: _Encoded(part.values, wire), slices)

            def join(_: None) -> tf.IndexedSlices:
                values = tf.concat([part.decode() for part in rows.values()], 0)
                indices = tf.concat([part.indices for part in slices.values()], 0)
                return tf.IndexedSlices(values, indices, first.dense_shape)

            return list(self.on_each(join, dict.fromkeys(receivers)).values())

        def summed() -> list[tf.Tensor]:
            dense = self.on_each(lambda part: [tf.convert_to_tensor(part)], slices)
            return [total for (total,) in self._sum_dense(dense, receivers, wire).values()]

        def gathered_then_dense() -> list[tf.Tensor]:
            joined = dict(zip(receivers, gathered(), strict=True))
            return list(self.on_each(tf.convert_to_tensor, joined).values())

        # Gathering brings a device every sender's rows; summing, the table about twice.
        counts = self.on_each(lambda part: static(tf.size(part.indices)), slices)
        smaller = sum(counts.values()) < 2 * static(tf.cast(first.dense_shape[0], tf.int32))
        if keep_sparse or smaller is True:
            totals = gathered()
        elif smaller is False:
            totals = summed()
        else:
            totals = tf.cond(smaller, gathered_then_dense, summed)
        return list(zip(receivers, totals, strict=True))

    def _sum_dense(
        self, tensors: dict[int, list[tf.Tensor]], receivers: Sequence[int], wire: Any
    ) -> dict[int, list[tf.Tensor]]:
        # NCCL's kernels wait for each other, which eager execution and branches do not allow.
        graph = tf.compat.v1.get_default_graph()
        straight = tf.inside_function() and not getattr(graph, "is_control_flow_graph", False)
        if self.uses_nccl and straight and list(tensors) == list(receivers):
            return self._sum_in_buckets(tensors, nccl_wire(wire))
        return self._sum_by_copying(tensors, receivers, wire)

    def _sum_by_copying(
        self, tensors: dict[int, list[tf.Tensor]], receivers: Sequence[int], wire: Any
    ) -> dict[int, list[tf.Tensor]]:
        """Sum each tensor on one device, in turn. CPU devices share memory: nothing is copied."""
        sent = self.on_each(lambda row: [_Encoded(tensor, wire) for tensor in row], tensors)
        totals = []
        for owner, column in zip(itertools.cycle(tensors), zip(*sent.values(), strict=True)):
            with tf.device(self.devices[owner]):
                totals.append(_Encoded(tf.add_n([part.decode() for part in column]), wire))
        return self.on_each(lambda _: [t.decode() for t in totals], dict.fromkeys(receivers))

    def _sum_in_buckets(
        self, tensors: dict[int, list[tf.Tensor]], wire: Any
    ) -> dict[int, list[tf.Tensor]]:
        """Give each bucket an NCCL call, which starts as soon as its own gradients are ready."""
        sums: dict[int, list[tf.Tensor]] = {replica: [] for replica in tensors}
        for bucket in _buckets(next(iter(tensors.values()))):
            part = {replica: row[bucket] for replica, row in tensors.items()}
            for replica, totals in self._sum_packed(part, wire).items():
                sums[replica][:0] = totals
        return sums

    def _sum_packed(
        self, tensors: dict[int, list[tf.Tensor]], wire: Any
    ) -> dict[int, list[tf.Tensor]]:
        """Sum the tensors in one NCCL call."""
        like = next(iter(tensors.values()))
        dtype = tf.float64 if any(t.dtype == tf.float64 for t in like) else tf.float32
        scales: dict[int, Any] = dict.fromkeys(tensors)
        if wire == tf.float16:  # NCCL adds in float16, so the scales must be common to all.
            peaks = self.on_each(lambda row: [tf.stack([peak(t) for t in row])], tensors)
            bounds = self._sum_by_copying(peaks, list(tensors), None)
            scales = self.on_each(lambda bound: tf.unstack(scale_for(bound[0])), bounds)

        def rescale(row: list[tf.Tensor], replica: int, operation: Any) -> list[tf.Tensor]:
            if scales[replica] is None:
                return row
            pairs = zip(row, scales[replica], strict=True)
            return [operation(tensor, tf.cast(scale, tensor.dtype)) for tensor, scale in pairs]

        def pack(replica: int) -> tf.Tensor:
            row = rescale(tensors[replica], replica, tf.multiply)
            return tf.concat([tf.reshape(tf.cast(t, wire or dtype), [-1]) for t in row], 0)

        def unpack(replica: int) -> list[tf.Tensor]:
            row = tensors[replica]
            parts = tf.split(reduced[replica], [static(tf.size(t)) for t in row])
            pairs = zip(parts, row, strict=True)
            row = [tf.reshape(tf.cast(part, t.dtype), tf.shape(t)) for part, t in pairs]
            return rescale(row, replica, tf.divide)

        replicas = {replica: replica for replica in tensors}
        packed = self.on_each(pack, replicas)
        totals = nccl.all_reduce(list(packed.values()), [self.devices[r] for r in packed])
        reduced = dict(zip(packed, totals, strict=True))
        return self.on_each(unpack, replicas)


class Reducer(tf.distribute.ReductionToOneDevice):
    """Sends `all_reduce` in a layer or a custom step through an `Exchange`.

    TensorFlow's `NcclAllReduce` can hang: see collective_ops.py.
    """

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange

    def reduce_implementation(
        self, reduce_op: Any, per_replica_value: Any, destinations: Any, options: Any
    ) -> Any:
        pairs = [(per_replica_value, destinations)]
        return self.batch_reduce_implementation(reduce_op, pairs, options)[0]

    def batch_reduce_implementation(
        self, reduce_op: Any, value_destination_pairs: Any, options: Any
    ) -> list[Any]:
        devices, pairs = self._exchange.devices, value_destination_pairs
        if not self._exchange.uses_nccl or not all(
            value.values[0].dtype.is_floating and tf_internals.are_on(devices, value, destinations)
            for value, destinations in pairs
        ):
            by_copying = super().reduce_implementation
            return [by_copying(reduce_op, *pair, options) for pair in pairs]
        replicas = range(len(devices))
        own = {r: [value.values[r] for value, _ in pairs] for r in replicas}
        sums = self._exchange.sum(own, replicas, keep_sparse=True)
        if reduce_op == tf.distribute.ReduceOp.MEAN:
            sums = self._exchange.on_each(lambda row: [divide(t, len(devices)) for t in row], sums)
        return [tf_internals.mirrored(column) for column in zip(*sums.values(), strict=True)]


class _Encoded:
    """A tensor as it travels: as it is, or in 16 bits, scaled to fill float16's range."""

    def __init__(self, tensor: tf.Tensor, wire: Any) -> None:
        self._dtype = tensor.dtype
        self._scale = None
        if wire == tf.float16 and tensor.dtype.size > 2:
            self._scale = tf.cast(scale_for(peak(tensor)), tensor.dtype)
            tensor = tensor * self._scale
        self._tensor = tf.cast(tensor, wire) if wire and tensor.dtype.size > 2 else tensor

    def decode(self) -> tf.Tensor:
        tensor = tf.cast(self._tensor, self._dtype)
        return tensor if self._scale is None else tensor / self._scale


def _buckets(tensors: list[tf.Tensor]) -> Iterator[slice]:
    """Cut the list into runs, from its end: a backward pass gives the last gradients first."""
    end, size = len(tensors), 0
    for start in reversed(range(end)):
        size += (tensors[start].shape.num_elements() or 0) * tensors[start].dtype.size
        if size >= BUCKET_BYTES or start == 0:
            yield slice(start, end)
            end, size = start, 0


def nccl_wire(wire: tf.DType | None) -> tf.DType | None:
    """Return what NCCL sends for a 16-bit type. TensorFlow's NCCL ops have no bfloat16."""
    return wire and tf.float16


def divide(total: Any, count: int) -> Any:
    """Return a tensor or slices, divided."""
    if isinstance(total, tf.IndexedSlices):
        return tf.IndexedSlices(total.values / count, total.indices, total.dense_shape)
    return total / count


def peak(tensor: tf.Tensor) -> tf.Tensor:
    """Return the largest magnitude."""
    return tf.cast(tf.reduce_max(tf.abs(tensor)), tf.float32)


def scale_for(largest: tf.Tensor) -> tf.Tensor:
    """Return the factor that brings `largest` to half of float16's largest value."""
    return _FLOAT16_HEADROOM / tf.maximum(largest, 1e-30)


def static(scalar: tf.Tensor) -> Any:
    """Return an int if the value is known while tracing, else the tensor."""
    value = tf.get_static_value(scalar)
    return scalar if value is None else int(value)
