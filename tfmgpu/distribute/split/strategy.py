"""Model parallelism on one host."""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.devices import memory, training_devices
from tfmgpu.distribute import batches, keras_internals, tf_internals
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.split import calls, estimate, partition, placement, steps
from tfmgpu.distribute.split.estimate import MemoryEstimate
from tfmgpu.distribute.split.survey import Unit
from tfmgpu.distribute.split.usage import advice_on_memory
from tfmgpu.distribute.strategy import Strategy
from tfmgpu.errors import Error, require_int
from tfmgpu.log import log
from tfmgpu.optimizers import flow
from tfmgpu.optimizers.colocated import gather_slots

# Layers that have been placed move again only if memory is this uneven, for this much gain.
_UNEVEN, _GAIN = 1.25, 1.1


class LayerSplitStrategy(Strategy):
    """Trains a model that is too large for one device, with the result that one would give.

    Create and compile the model inside `strategy.scope()`, then call `fit` as ever. The model
    is built on the host. Its layers then go to the devices in consecutive stages, such that
    each device's memory is equally full.

    Args:
        devices: A count or a list of names. By default all chosen GPUs, else the CPU devices.
        micro_batches: Into how many pieces each batch is cut, so that stages work at once.
        recompute: Whether the backward pass computes activations again, to save their memory.
    """

    _steps = {"train": steps.TrainStep, "test": steps.TestStep, "predict": steps.PredictStep}
    _extended_class = tf_internals.SplitExtended

    def __init__(
        self,
        devices: int | Sequence[str] | None = None,
        *,
        micro_batches: int = 1,
        recompute: bool = False,
    ) -> None:
        require_int("micro_batches", micro_batches)
        if recompute not in (True, False):
            raise Error(f"recompute must be True or False, got {recompute!r}.")
        super().__init__(training_devices(devices), tf.distribute.ReductionToOneDevice())
        self.micro_batches = int(micro_batches)
        self.recompute = bool(recompute)
        self._moves = 0  # How often layers have moved.
        self._placed: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        self._settled: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        calls.install()

    def placement(self, model: keras.Model) -> dict[str, str]:
        """Return `{layer name: device name}`, placing the layers now if nothing has yet.

        A nested model is listed with the device where it begins, and then its layers are; a
        name that is taken becomes "model/layer". Before the first batch, the plan rests on a
        guess at its size; `fit` changes it only if it proves clearly uneven.
        """
        self._check(model)
        if not model.built:
            raise Error(
                f"The model {model.name!r} is not built, so it has no sizes to go by. Give it a "
                "keras.Input, or call strategy.prepare(model, batch) first."
            )
        self._place(model, None, for_training=False)
        return placement.by_name(model, self.devices[0])

    def prepare(self, model: keras.Model, batch: Batch) -> MemoryEstimate:
        """Place the layers for training on batches like this one, and return their memory.

        `fit` does so with its first batch. `batch` is `(x, y)` or `(x, y, sample_weight)`.
        """
        self._check(model)
        units, rows = estimate.survey_step(model, batch, 1)
        devices = self._plan(model, units)
        with advice_on_memory(model, [batches.as_tensors(batch)], training=True):
            self._move(model, units, devices)
        self._settled.add(model)
        return self._estimate(units, devices, rows)

    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None = None
    ) -> tf.data.Dataset:
        """Return the batches whole and on the host, as several stages read parts of them."""
        return dataset.prefetch(2)

    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        """Call `fn` once. In a graph, its ops go to the weights and the inputs that they read."""
        with tf.device(self.devices[0]), flow.placing_at_once():
            return super().run(fn, args, kwargs, options)

    def _feed(self, dataset: Any, prefetched: bool) -> Any:
        return dataset if prefetched else self.experimental_distribute_dataset(dataset)

    def _place(self, model: keras.Model, batch: Batch | None, for_training: bool) -> None:
        """Place the layers, unless they stand well enough for this use."""
        if for_training and model not in self._settled:
            self.prepare(model, batch)
        elif model not in self._placed:
            units, _ = estimate.survey_step(model, batch, 1)
            # Layers that it shares with a trained model stay where they are.
            devices = placement.current(units, self.devices) or self._plan(model, units)
            self._move(model, units, devices)

    def _settle(self, model: keras.Model) -> None:
        """Place the layers for good, as a graph of the user's is about to capture the weights."""
        if keras_internals.is_built(model):
            with tf.init_scope():
                self._place(model, None, for_training=False)
            self._settled.add(model)

    def _plan(self, model: keras.Model, units: list[Unit]) -> list[str]:
        """Return the device that each unit should have, without moving anything."""
        if len(self.devices) > 1:
            _require_cuttable(model, units)
        capacity, costs = memory.capacity_bytes(self.devices), self._costs()
        current = placement.current(units, self.devices)
        if current and model in self._settled:
            return current
        best = partition.partition(units, capacity, costs)
        if current:
            now, then = (partition.loads(units, plan, capacity, costs) for plan in (current, best))
            if now.max() <= max(_UNEVEN * now.mean(), _GAIN * then.max()):
                return current
        return best

    def _move(self, model: keras.Model, units: list[Unit], devices: list[str]) -> None:
        if placement.current(units, self.devices) not in (None, devices):
            log.info(f"Some layers of {model.name!r} move, to even out memory at this batch size.")
        idle = [device for device in self.devices if device not in devices]
        if idle and model not in self._placed:
            log.info(f"No layer of {model.name!r} is left for {', '.join(idle)}.")
        self._moves += placement.apply(model, units, devices)
        self._placed.add(model)
        self._gather_slots(model)

    def _gather_slots(self, model: keras.Model) -> None:
        if getattr(model, "optimizer", None) is not None:
            gather_slots(model.optimizer)

    def _costs(self) -> partition.Costs:
        return partition.Costs(self.micro_batches, self.recompute)

    def _estimate(self, units: list[Unit], devices: list[str], rows: int) -> MemoryEstimate:
        idle: dict[str, list[Unit]] = {device: [] for device in self.devices}
        stages = idle | partition.by_device(units, devices)
        return MemoryEstimate(stages, self._costs(), rows)

    def _check(self, model: keras.Model) -> None:
        super()._check(model)
        for layer in keras_internals.layers_of(model):
            if self.micro_batches > 1 and isinstance(layer, keras.layers.RNN) and layer.stateful:
                raise Error(
                    f"The layer {layer.name!r} has stateful=True, and its state cannot be cut "
                    "into micro-batches. Pass it in as initial_state, or use micro_batches=1."
                )


def _require_cuttable(model: keras.Model, units: list[Unit]) -> None:
    is_subclassed = not isinstance(model, keras.Sequential | keras.Function)
    by_hand = any(unit.pinned_to for unit in units)
    if is_subclassed and not by_hand and sum(unit.has_weights for unit in units) < 2:
        raise Error(
            f"The model {model.name!r} cannot be cut into stages, as its `call` does not go "
            "through separate layers outside loops. Move its weights into several layers, and "
            "let the strategy place them, or place each with tfmgpu.OnDevice(layer, device)."
        )
