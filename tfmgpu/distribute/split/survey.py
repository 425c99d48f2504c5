"""What each layer of a model costs in memory, read off a trace that is never run."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.distribute import keras_internals, tf_internals
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.share import Share
from tfmgpu.distribute.split import calls, sizes
from tfmgpu.distribute.split.on_device import OnDevice
from tfmgpu.distribute.tracing import Traced
from tfmgpu.log import log
from tfmgpu.optimizers import flow, internals
from tfmgpu.optimizers.gradients import colocated_gradients

_GUESS = 32  # For each axis that nobody has told us about, that of the batch included.


@dataclasses.dataclass(eq=False)
class Unit:
    """What has to stay on one device: a layer, with those that share its weights.

    Sizes are in bytes.

    Attributes:
        containers: The nested models around it, outermost first.
        kept: The activations that its backward pass reads.
        passed_on: The activations that it hands to other units.
        largest: Its largest activation, which needs a gradient of the same size for a while.
    """

    name: str
    layers: list[keras.Layer]
    containers: tuple[keras.Layer, ...] = ()
    variables: list[keras.Variable] = dataclasses.field(default_factory=list)
    weights: int = 0
    gradients: int = 0
    slots: int = 0
    kept: int = 0
    passed_on: int = 0
    largest: int = 0

    @property
    def pinned_to(self) -> str | None:
        """The device that the user has chosen for it."""
        return next((x.device for x in self.layers if isinstance(x, OnDevice)), None)

    @property
    def has_weights(self) -> bool:
        return any("float" in variable.dtype for variable in self.variables)


def survey(model: keras.Model, batch: Batch | None) -> list[Unit]:
    """Return a built model's units in the order in which they first run.

    Without a batch, one is made up from the model's inputs. A model that cannot be traced is
    judged by its weights; if it has a fault, that comes up in its first step.
    """
    units = _traced_if_possible(model, batch) or _Units(model).finish()
    trainable, slots = set(map(id, model.trainable_weights)), _slots_per_weight(model)
    for unit in units:
        unit.weights = sum(map(sizes.of_variable, unit.variables))
        unit.gradients = sum(sizes.of_variable(v) for v in unit.variables if id(v) in trainable)
        unit.slots = round(unit.gradients * slots)
    return units


class _Units(flow.Flow):
    """Finds each op's unit by the rule that will find its device."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self.units: list[Unit] = []
        self.current: Unit | None = None  # That of the op being visited.
        self._of_layer: dict[keras.Layer, Unit] = {}
        self._of_variable: dict[int, Unit] = {}
        self._leaves = list(_leaves(model))
        self._by_handle = {
            id(copy.handle): (leaf, variable)
            for leaf in self._leaves
            for variable in leaf.variables()
            for copy in _copies(variable)
        }

    def of_layer(self, layer: keras.Layer, containers: tuple[keras.Layer, ...]) -> Unit:
        """Return the layer's unit: that which has most of its weights, else a new one."""
        if layer not in self._of_layer:
            variables = _Leaf(layer, containers).variables()
            shares: collections.Counter[Unit | None] = collections.Counter()
            for variable in variables:
                shares[self._of_variable.get(id(variable))] += sizes.of_variable(variable)
            unit = max(shares, key=shares.__getitem__, default=None)
            self._claim(_Leaf(layer, containers), unit)
        return self._of_layer[layer]

    def place_of_variable(self, handle: tf.Tensor) -> Unit | None:
        if id(handle) not in self._by_handle:
            return None
        leaf, variable = self._by_handle[id(handle)]
        if id(variable) not in self._of_variable:
            self._claim(leaf, self.current)
        return self._of_variable[id(variable)]

    def put(self, op: tf.Operation, place: Any) -> None:
        pass

    def finish(self) -> list[Unit]:
        """Return the units, with those added whose weights the trace has not met."""
        for leaf in self._leaves:
            if any(id(variable) not in self._of_variable for variable in leaf.variables()):
                self.of_layer(leaf.layer, leaf.containers)
        return self.units

    def _claim(self, leaf: "_Leaf", unit: Unit | None) -> None:
        if unit is None:
            unit = Unit(leaf.layer.name, [], leaf.containers)
            self.units.append(unit)
        self._of_layer[leaf.layer] = self.current = unit
        if not calls.is_container(leaf.layer):
            unit.layers.append(leaf.layer)
        for variable in leaf.variables():
            if self._of_variable.setdefault(id(variable), unit) is unit:
                unit.variables += [] if any(v is variable for v in unit.variables) else [variable]


@dataclasses.dataclass
class _Leaf:
    """A layer that is never cut, or the variables that a container has of its own."""

    layer: keras.Layer
    containers: tuple[keras.Layer, ...]

    def variables(self) -> list[keras.Variable]:
        is_container = calls.is_container(self.layer)
        return keras_internals.own_variables(self.layer) if is_container else self.layer.variables


def _leaves(container: keras.Layer, around: tuple[keras.Layer, ...] = ()) -> Iterator[_Leaf]:
    for layer in keras_internals.sublayers(container):
        if calls.is_container(layer):
            yield from _leaves(layer, (*around, layer))
        else:
            yield _Leaf(layer, around)
    yield _Leaf(container, around[:-1])


def _copies(variable: keras.Variable) -> Sequence[tf.Variable]:
    stored = keras_internals.stored(variable)
    return tf_internals.copies(stored) or [stored]


def _traced_if_possible(model: keras.Model, batch: Batch | None) -> list[Unit]:
    if batch is None:
        with contextlib.suppress(Exception):  # It has no inputs, or the guess does not suit it.
            return _traced(model, _guessed_batch(model), with_loss=False)
        return []
    with contextlib.suppress(Exception):  # It has no loss, or the batch has no targets.
        return _traced(model, batch, with_loss=True)
    try:
        return _traced(model, batch, with_loss=False)
    except Exception as error:
        kind = type(error).__name__
        log.info(f"Tracing {model.name!r} raised {kind}, so its activations are not counted.")
        return []


def _traced(model: keras.Model, batch: Batch, with_loss: bool) -> list[Unit]:
    found: list[Unit] = []

    def trace(shards: dict[int, Batch]) -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(shards[0])
        with calls.managed(model) as recording, Share().active():
            if with_loss:
                loss = keras_internals.forward(model, x, y, weights, training=True)[1]
            else:
                outputs = keras.tree.flatten(model(x, training=True))
                loss = sum(tf.reduce_sum(tf.square(tf.cast(y, tf.float32))) for y in outputs)
        forward = flow.ops_since(0)
        if model.trainable_weights:
            colocated_gradients(loss, model.trainable_weights)
        found[:] = _measure(model, recording.calls, forward, flow.ops_since(len(forward)))

    def on_first_replica(shards: dict[int, Batch]) -> None:
        with home.scope(), home.extended.alone(0):
            trace(shards)

    home: Any = keras_internals.home_of(model)
    is_ours = isinstance(home, tf_internals.Strategy)
    with tf_internals.outside_any_scope():
        Traced(on_first_replica if is_ours else trace).graph({0: batch})
    return found


def _measure(
    model: keras.Model,
    layer_calls: list[calls.Call],
    forward: list[tf.Operation],
    backward: list[tf.Operation],
) -> list[Unit]:
    times = collections.Counter(call.layer for call in layer_calls)
    # A layer without weights that is used all over the model runs wherever its input is.
    call_of = {
        position: call
        for call in layer_calls
        if call.layer.weights or times[call.layer] == 1
        for position in range(call.start, call.end)
    }
    units = _Units(model)
    for position, op in enumerate(forward):
        call = call_of.get(position)
        # Weights that one op reads, as a loop does, stay together.
        units.current = units.of_layer(call.layer, call.containers) if call else None
        units.visit(op, units.current)

    steps = sizes.longest_axis(forward)
    is_forward, kept, passed_on = set(forward), set(), set()
    for op in forward:
        unit = units.place_of(op)
        for tensor in op.inputs if unit else ():
            source = units.place_of(tensor.op)
            if source and source is not unit and (storage := sizes.storage(tensor)) is not None:
                passed_on.add((source, storage.ref()))
        if unit:
            unit.kept += sizes.kept_inside(op, steps)
    for op in backward:
        unit = units.place_of(internals.forward_op(op))
        for tensor in op.inputs if unit and op.type not in sizes.READS_SHAPE else ():
            storage = sizes.storage(tensor)
            if storage is not None and storage.op in is_forward:
                kept.add((units.place_of(storage.op) or unit, storage.ref()))
    for unit, reference in kept:
        unit.kept += (size := sizes.of_tensor(reference.deref(), steps))
        unit.largest = max(unit.largest, size)
    for unit, reference in passed_on:
        unit.passed_on += sizes.of_tensor(reference.deref(), steps)
    return units.finish()


def _guessed_batch(model: keras.Model) -> Batch:
    def zeros(spec: keras.KerasTensor) -> tf.Tensor:
        with tf.device(tf_internals.HOST):
            return tf.zeros([size or _GUESS for size in spec.shape], spec.dtype)

    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return (keras.tree.map_structure(zeros, inputs),)


def _slots_per_weight(model: keras.Model) -> float:
    """Return how much state the optimizer keeps, by building a copy of it for one matrix."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return 0
    host = tf.device(tf_internals.HOST)
    with tf_internals.outside_any_scope(), host, contextlib.suppress(Exception):
        copy, matrix = optimizer.from_config(optimizer.get_config()), np.zeros((128, 128), "f4")
        copy.build([keras.Variable(matrix, name="kernel")])
        return sum(sizes.of_variable(slot) for slot in copy.variables if slot.ndim) / matrix.nbytes
    return 2  # Like Adam, for an optimizer that cannot be copied.
