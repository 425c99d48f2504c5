"""How tensors travel: in which type, and packed into one buffer for each."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

_FLOAT16_HEADROOM = 2.0**15


@dataclasses.dataclass(frozen=True)
class Codec:
    """Narrows floats to 16 bits for the way. float16 is scaled, so that no sum overflows.

    Attributes:
        wire: The 16-bit type, if any.
        has_bfloat16: Whether the transport has that type. TensorFlow's NCCL ops do not.
    """

    wire: tf.DType | None = None
    has_bfloat16: bool = True

    @classmethod
    def of(cls, wire: str | None, over_nccl: bool = False) -> "Codec":
        """Return the codec for a `gradient_dtype`."""
        return cls(wire and (tf.float16 if over_nccl else tf.as_dtype(wire)), not over_nccl)

    def peaks(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor | None:
        """Return the largest magnitude of each, if scales are needed. Their sums are `bounds`."""
        if self.wire != tf.float16 or not tensors:
            return None
        peaks = [tf.cast(tf.reduce_max(tf.abs(tensor)), tf.float32) for tensor in tensors]
        return tf.maximum(tf.stack(peaks), 1e-30)  # An empty tensor's is -inf.

    def encode(self, tensors: Sequence[tf.Tensor], bounds: tf.Tensor | None) -> "Encoded":
        """Return the tensors as they travel. All that are to be added need the same `bounds`."""
        factors = [None] * len(tensors)
        if bounds is not None:
            factors = tf.unstack(_FLOAT16_HEADROOM / bounds, len(tensors))
        scales, narrow = [], []
        for tensor, factor in zip(tensors, factors, strict=True):
            carrier = self.carrier(tensor.dtype)
            is_scaled = factor is not None and carrier == tf.float16 != tensor.dtype
            scales.append(tf.cast(factor, tensor.dtype) if is_scaled else None)
            narrow.append(tf.cast(tensor * scales[-1] if is_scaled else tensor, carrier))
        return Encoded(narrow, [tensor.dtype for tensor in tensors], scales)

    def carrier(self, dtype: tf.DType) -> tf.DType:
        """Return the type in which `dtype` travels."""
        if not dtype.is_floating:
            return tf.int64
        if dtype == tf.bfloat16 and not self.has_bfloat16:
            dtype = tf.float32
        return self.wire if self.wire and dtype.size > 2 else dtype


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Tensors on their way, with what it takes to get them or their sums back."""

    tensors: list[tf.Tensor]
    dtypes: list[tf.DType]
    scales: list[tf.Tensor | None]

    def decode(self, arrived: Sequence[tf.Tensor] | None = None) -> list[tf.Tensor]:
        """Undo the encoding of these tensors, or of what has `arrived` in their place."""
        wide = map(tf.cast, self.tensors if arrived is None else arrived, self.dtypes)
        return [x if s is None else x / s for x, s in zip(wide, self.scales, strict=True)]

    def pack(self) -> list[tf.Tensor]:
        """Return one vector for each type."""
        return [
            tf.concat([tf.reshape(self.tensors[i], [-1]) for i in positions], 0)
            for positions in self._by_type()
        ]

    def unpack(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Undo `pack` and the encoding."""
        arrived = list(self.tensors)
        for positions, buffer in zip(self._by_type(), buffers, strict=True):
            parts = tf.split(buffer, [static(tf.size(self.tensors[i])) for i in positions])
            for i, part in zip(positions, parts, strict=True):
                arrived[i] = tf.reshape(part, tf.shape(self.tensors[i]))
        return self.decode(arrived)

    def _by_type(self) -> list[list[int]]:
        positions: dict[tf.DType, list[int]] = {}
        for position, tensor in enumerate(self.tensors):
            positions.setdefault(tensor.dtype, []).append(position)
        return list(positions.values())


def static(scalar: tf.Tensor) -> int | tf.Tensor:
    """Return an int if the value is known while tracing, else the tensor."""
    value = tf.get_static_value(scalar)
    return scalar if value is None else int(value)
