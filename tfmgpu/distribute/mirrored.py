"""Synchronous data parallelism on one host."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.devices import training_devices
from tfmgpu.distribute import batches, checksums, frequency, keras_internals, tf_internals
from tfmgpu.distribute.exchange import Exchange, Reducer
from tfmgpu.distribute.hints import hints_of
from tfmgpu.distribute.strategy import Strategy
from tfmgpu.errors import Error, require_int
from tfmgpu.log import log

Copies = tuple[tf.Variable, ...]


class MirroredStrategy(Strategy):
    """Trains a Keras model on several devices, with the result that one device gives.

    Create and compile the model inside `strategy.scope()`, then call `fit` as ever: its
    batch size is the global one.

    Args:
        devices: A count or a list of names. By default all chosen GPUs, else the CPU devices.
        jit_compile: Whether XLA compiles each replica's forward and backward pass. "auto"
            follows the model, and otherwise compiles on GPUs where the model allows it.
        gradient_dtype: "bfloat16" or "float16" halves the traffic between devices.
        prefetch_buffer: How many batches wait, ready, for each device.
    """

    def __init__(
        self,
        devices: int | Sequence[str] | None = None,
        *,
        jit_compile: bool | str = "auto",
        gradient_dtype: str | None = None,
        prefetch_buffer: int = 2,
    ) -> None:
        if jit_compile not in (True, False, "auto"):
            raise Error(f'jit_compile must be True, False or "auto", got {jit_compile!r}.')
        if gradient_dtype not in (None, "bfloat16", "float16"):
            raise Error(
                f'gradient_dtype must be None, "bfloat16" or "float16", got {gradient_dtype!r}.'
            )
        require_int("prefetch_buffer", prefetch_buffer, minimum=0)
        self.devices = training_devices(devices)
        self.jit_compile = jit_compile
        self.gradient_dtype = gradient_dtype
        self.prefetch_buffer = prefetch_buffer
        self._on_gpus = any(tf.DeviceSpec.from_string(d).device_type == "GPU" for d in self.devices)
        self._exchange = self._make_exchange(gradient_dtype)
        super().__init__(self.devices, Reducer(self._exchange))

    def _make_exchange(self, gradient_dtype: str | None) -> Exchange:
        return Exchange(self.devices, gradient_dtype)

    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None = None
    ) -> tf.distribute.DistributedDataset:
        """Cut each global batch into consecutive shards, and prefetch them to the devices."""
        own = batches.own_replicas(self)
        return self._deal(batches.shard_dataset(dataset, self.extended.all_replicas, own), options)

    def distribute_own_rows(self, dataset: tf.data.Dataset) -> tf.distribute.DistributedDataset:
        count = len(self.devices)
        return self._deal(batches.shard_dataset(dataset, count, range(count)), None)

    def _deal(self, shards: tf.data.Dataset, options: Any) -> tf.distribute.DistributedDataset:
        options = options or tf.distribute.InputOptions(
            experimental_per_replica_buffer_size=self.prefetch_buffer
        )
        distributed = super().distribute_datasets_from_function(lambda _: shards, options)
        tf_internals.promise_full_rounds(distributed)
        return distributed

    def _feed(self, dataset: Any, prefetched: bool) -> Any:
        if isinstance(dataset, tf.distribute.DistributedDataset):
            return dataset
        if self._on_gpus:
            return self.experimental_distribute_dataset(dataset)
        # CPU devices read the host's memory, so the step can cut the batch itself.
        return (
            dataset
            if prefetched or not self.prefetch_buffer
            else dataset.prefetch(self.prefetch_buffer)
        )

    def _time_exchange(self, model: keras.Model, gradient_dtype: str | None) -> float:
        """Return the seconds that summing any model's gradients over all replicas would take."""
        if len(self.devices) == 1:
            return 0.0
        with tf_internals.outside_any_scope(), self.scope():
            buffers = [tf.Variable(tf.zeros(w.shape, w.dtype)) for w in model.trainable_weights]
        return frequency.time_exchange(self._make_exchange(gradient_dtype), buffers, True)

    def _sum_over_hosts(self, tensors: list[tf.Tensor], compress: bool = False) -> list[tf.Tensor]:
        """Return the sums over all workers, which travel in `gradient_dtype` if `compress`."""
        return tensors

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return self._exchange.watched()

    def _find_divergence(self, model: keras.Model) -> str | None:
        for weight, copies in self._equal_copies(model):
            is_equal = len(copies) == 1 or len(set(map(checksums.checksum, copies))) == 1
            if not (is_equal or checksums.reconcile(copies[1:], copies[0].read_value())):
                return f"The devices' copies of {weight.path!r} differ."
        return None

    def _equal_copies(self, model: keras.Model) -> Iterator[tuple[keras.Variable, Copies]]:
        """Yield the weights that only an optimizer changes, with copies that should be equal."""
        for weight in [*model.trainable_weights, *keras_internals.frozen_weights(model)]:
            stored = keras_internals.stored(weight)
            if tf_internals.is_mirrored(stored) and stored.dtype.is_floating:
                yield weight, tf_internals.copies(stored)

    def _check(self, model: keras.Model) -> None:
        super()._check(model)
        for layer in keras_internals.layers_of(model):
            stateful = isinstance(layer, keras.layers.RNN) and layer.stateful
            if stateful and self.extended.all_replicas > 1:
                raise Error(
                    f"The layer {layer.name!r} has stateful=True, and its state cannot be split "
                    "over devices. Pass the state in as initial_state, or use one device."
                )

    def _allows_xla(self, model: keras.Model) -> bool:
        layers = keras_internals.layers_of(model)
        synchronized = any(getattr(layer, "synchronized", False) for layer in layers)
        waits = synchronized and self.extended.all_replicas > 1
        return keras_internals.supports_jit(model) and not waits

    def _prefers_xla(self, model: keras.Model) -> bool:
        return self._on_gpus and self._allows_xla(model)

    def _wants_xla(self, model: keras.Model, training: bool) -> bool:
        hint = hints_of(model).jit_compile if training else None
        choices = (self.jit_compile, hint, model.jit_compile)
        wanted = next(choice for choice in choices if choice not in ("auto", None))
        if wanted and not self._allows_xla(model):
            log.warning(f"Some layers of {model.name!r} cannot run under XLA, so it is left off.")
            return False
        return bool(wanted)
