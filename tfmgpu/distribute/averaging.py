"""Averaging one model's replicas, with the outer optimizer and all that a resume needs."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.distribute import keras_internals
from tfmgpu.distribute.batches import own_replicas
from tfmgpu.distribute.tf_internals import AveragedVariable, copies
from tfmgpu.errors import Error

STATE_FORMAT = 1


class Averaging(keras_internals.Saveable):
    """Where one model stands between two averagings. Keras saves it with the model.

    Attributes:
        frequency: The optimizer steps in a round; None until "auto" is settled.
        batches: How many batches the model has been trained on; None until it is known.
        position: The optimizer steps taken in this round.
        in_round: Whether the replicas have parted since they were last averaged.
    """

    def __init__(self, model: keras.Model, strategy: Any, frequency: int | None) -> None:
        # Keras would save and load the model again if it found it in a plain attribute.
        self._model: Callable[[], Any] = weakref.ref(model)
        self._strategy = strategy
        self.frequency = frequency
        self.batches: int | None = None
        self.position = 0
        self.in_round = False
        self._has_parted = False
        self._touched: list[AveragedVariable] = []
        self._anchors: dict[int, AveragedVariable] = {}  # Weights at the start of the round.
        self._momenta: dict[int, AveragedVariable] = {}
        self._graphs: dict[Any, Any] = {}

    def before_local_step(self) -> None:
        """Start a round, or take it up again after somebody has read or assigned weights."""
        if not self.in_round:
            self._part()
        for variable in self._touched:
            variable.show_own_values()
            if variable.assigned and id(variable) in self._anchors:
                self._anchors[id(variable)].assign(copies(variable)[0])
            variable.assigned = False

    def average(self, outer_step: bool = True) -> None:
        """End the round."""
        self.before_local_step()
        trained, plain, counters = self._plan()
        if not (outer_step and self._needs_anchors):
            trained, plain = [], trained + plain
        self._as_graph(self._average, trained, plain, counters)
        for variable in trained + plain + counters:
            variable.apart = False
        self.position, self.in_round = 0, False

    def finish(self, weights_replaced: bool = False) -> None:
        """Leave one model on all replicas. Weights that were replaced take no outer step."""
        if self.in_round or (weights_replaced and self._has_parted):
            self.average(outer_step=not weights_replaced)

    def abandon(self) -> None:
        """End a round that was cut short, keeping the mean that readers have seen."""
        for variable in self._touched:
            if variable.apart:
                variable.assign(variable.read_value())
                variable.apart = False

    def traffic(self) -> tuple[list[AveragedVariable], list[AveragedVariable]]:
        """Return what an averaging sends in `gradient_dtype`, and what in full."""
        trained, plain, _ = self._plan()
        return trained, plain

    def state(self, with_replicas: bool = True) -> dict[str, np.ndarray]:
        """Return the frequency and the outer momentum, and maybe each replica's own values."""
        state = {"periodic_format": np.array(STATE_FORMAT)}
        if self.frequency is not None:
            state["frequency"] = np.array(self.frequency)
        variables = self._variables()
        for index, variable in enumerate(variables):
            if id(variable) in self._momenta:
                state[f"momentum_{index}"] = self._momenta[id(variable)].numpy()
        if not with_replicas or self.batches is None:
            return state
        state["layout"] = self._layout()
        state["progress"] = np.array([self.batches, self.position, self.in_round])
        if self.in_round:
            self.before_local_step()  # Brings the anchors up to date.
        apart = {f"replicas_{index}": v for index, v in enumerate(variables) if v.apart}
        state.update(zip(apart, self._values_of_groups(list(apart.values())), strict=True))
        for index, variable in enumerate(variables):
            if self.in_round and id(variable) in self._anchors:
                state[f"anchor_{index}"] = self._anchors[id(variable)].numpy()
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take from `state` what fits, and go on from the average where the rest does not."""
        self.batches, self.position, self.in_round = None, 0, False
        if "periodic_format" not in state:
            return
        if state["periodic_format"] > STATE_FORMAT:
            raise Error("This averaging state was saved by a newer tfmgpu. Upgrade tfmgpu.")
        if "frequency" in state:
            self._strategy._settle(self, int(state["frequency"]))
        variables = dict(enumerate(self._variables()))
        for index, variable in variables.items():
            name = f"momentum_{index}"
            if (
                self._strategy.outer_momentum
                and name in state
                and state[name].shape == variable.shape
            ):
                self._slot(self._momenta, variable).assign(state[name])
        if "layout" not in state or not np.array_equal(state["layout"], self._layout()):
            return
        self.batches, self.position, in_round = map(int, state["progress"])
        if in_round:
            self._part()
        for index, variable in variables.items():
            variable.show_own_values()
            if f"replicas_{index}" in state:
                self._set_apart(variable)
                rows, count = state[f"replicas_{index}"], self._strategy.extended.all_replicas
                for replica, copy in zip(
                    own_replicas(self._strategy), copies(variable), strict=True
                ):
                    copy.assign(rows[replica * len(rows) // count])
            if f"anchor_{index}" in state and id(variable) in self._anchors:
                self._anchors[id(variable)].assign(state[f"anchor_{index}"])
            variable.assigned = False

    def save_own_variables(self, store: Any) -> None:
        for name, value in self.state(with_replicas=False).items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        names = store.keys()
        if names:
            self.restore({name: store[name] for name in names})

    @property
    def _needs_anchors(self) -> bool:
        strategy = self._strategy
        plain = strategy.outer_learning_rate == 1 and not strategy.outer_momentum
        return not plain or strategy.gradient_dtype is not None

    def _layout(self) -> np.ndarray:
        """Return the settings without which saved replicas' own values make no sense."""
        strategy = self._strategy
        sizes = strategy.extended.all_replicas, strategy.group_size, len(self._variables())
        return np.array([*sizes, strategy.warmup_steps, self.frequency == 1])

    def _optimizer_variables(self) -> list[AveragedVariable]:
        # A custom step may keep optimizers of its own beside the compiled one.
        optimizers = [o for o in vars(self._model()).values() if isinstance(o, keras.Optimizer)]
        return averaged([v for o in optimizers for v in o.variables if v.name != "learning_rate"])

    def _variables(self) -> list[AveragedVariable]:
        return averaged(self._model().variables) + self._optimizer_variables()

    def _plan(self) -> tuple[list[AveragedVariable], ...]:
        """Return the trained weights, other floats to average, and counters to copy."""
        model = self._model()
        trained = averaged(model.trainable_weights)
        custom = keras_internals.overrides(model, "train_step")  # It may thaw what looks frozen.
        frozen = [] if custom else averaged(keras_internals.frozen_weights(model))
        skipped = set(map(id, trained + frozen))
        rest = [v for v in averaged(model.variables) if id(v) not in skipped]
        if self._strategy.average_optimizer_state:
            rest += self._optimizer_variables()
        floats = [variable for variable in rest if variable.dtype.is_floating]
        return trained, floats, [variable for variable in rest if not variable.dtype.is_floating]

    def _part(self) -> None:
        trained, plain, counters = self._plan()
        self._touched = trained + plain + counters
        for variable in self._touched + self._optimizer_variables():
            self._set_apart(variable)
        if self._needs_anchors:
            for variable in trained:
                self._slot(self._anchors, variable)
                if self._strategy.outer_momentum:
                    self._slot(self._momenta, variable)
                variable.assigned = False
            self._as_graph(self._set_anchors, trained)
        self.in_round = True

    def _set_apart(self, variable: AveragedVariable) -> None:
        variable.apart = self._has_parted = True

    def _values_of_groups(self, variables: list[AveragedVariable]) -> list[np.ndarray]:
        """Return each variable's values, with a row for each group of replicas."""
        size = self._strategy.group_size
        return [np.stack([own.numpy() for own in v.own_values()[::size]]) for v in variables]

    def _chiefs(self, counters: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return the first worker's values."""
        return counters

    def _as_graph(self, method: Callable[..., None], *variables: list[AveragedVariable]) -> None:
        key = (method.__name__, *(tuple(map(id, part)) for part in variables))
        if key not in self._graphs:
            function = tf.function(lambda: method(*variables), autograph=False)
            self._graphs[key] = function.get_concrete_function()
        with self._strategy._watched():
            self._graphs[key]()

    def _set_anchors(self, trained: list[AveragedVariable]) -> None:
        for variable in trained:
            anchors = copies(self._anchors[id(variable)])
            for anchor, copy in zip(anchors, copies(variable), strict=True):
                with tf.device(copy.device):
                    anchor.assign(copy)

    def _slot(self, slots: dict[int, AveragedVariable], variable: AveragedVariable) -> Any:
        if id(variable) not in slots:
            with self._strategy.scope():
                zeros = tf.zeros(variable.shape, variable.dtype)
                slots[id(variable)] = tf.Variable(zeros, trainable=False)
        return slots[id(variable)]

    def _average(self, trained: list[Any], plain: list[Any], counters: list[Any]) -> None:
        strategy = self._strategy
        replicas, count = range(len(strategy.devices)), strategy.extended.all_replicas
        changes, values = {}, {}
        for r in replicas:
            with tf.device(strategy.devices[r]):
                changes[r] = [copies(v)[r] - copies(self._anchors[id(v)])[r] for v in trained]
                values[r] = [copies(v)[r].read_value() for v in plain]
        changes, values = self._sum(changes, compress=True), self._sum(values, compress=False)
        counts = self._chiefs([copies(variable)[0].read_value() for variable in counters])
        for r in replicas:
            with tf.device(strategy.devices[r]):
                for variable, total in zip(trained, changes[r], strict=True):
                    self._outer_step(variable, r, total / count)
                for variable, total in zip(plain, values[r], strict=True):
                    copies(variable)[r].assign(total / count)
                for variable, value in zip(counters, counts, strict=True):
                    copies(variable)[r].assign(value)

    def _sum(self, values: dict[int, list[tf.Tensor]], compress: bool) -> dict[int, list[Any]]:
        """Return the sums over the replicas of all workers, for each replica of this one."""
        strategy = self._strategy
        sums = strategy._exchange.sum(values, list(values), compress=compress)
        if strategy.extended.all_replicas == len(values):
            return sums
        return dict.fromkeys(values, strategy._sum_over_hosts(sums[0], compress))

    def _outer_step(self, variable: AveragedVariable, replica: int, change: tf.Tensor) -> None:
        """Move from the anchor along the mean change, by SGD with Nesterov momentum."""
        decay = self._strategy.outer_momentum
        if decay:
            momentum = copies(self._momenta[id(variable)])[replica]
            change += decay * momentum.assign(decay * momentum + change)
        anchor = copies(self._anchors[id(variable)])[replica]
        copies(variable)[replica].assign(anchor + self._strategy.outer_learning_rate * change)


def averaged(variables: list[keras.Variable]) -> list[AveragedVariable]:
    """Return, once each, the variables behind these Keras ones whose copies can part."""
    stored = {id(value): value for value in map(keras_internals.stored, variables)}
    return [value for value in stored.values() if isinstance(value, AveragedVariable)]
