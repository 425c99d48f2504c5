"""Keeping replicas equal in what their layers assign, such as moving statistics and seeds."""

import keras
import tensorflow as tf

from tfmgpu.distribute.compat import keras_internals
from tfmgpu.distribute.compat.tf_internals import copies
from tfmgpu.distribute.mesh import Group
from tfmgpu.distribute.parts import Parts
from tfmgpu.distribute.passes import LocalResults


class LayerState:
    """Floats become their mean, weighted by rows. Anything else becomes the first replica's."""

    def __init__(self, model: keras.Model, parts: Parts) -> None:
        self._model, self._parts = model, parts
        self._untracked: dict[int, tf.Variable] = {}  # Assigned, but no part of the model.

    def read(
        self, replica: int, written: dict[int, tf.Variable], is_complete: bool
    ) -> list[tf.Tensor | None]:
        """Return a replica's value of each variable on which replicas may now disagree."""
        skipped = list(self._model.metrics_variables)
        if is_complete:  # Then all have advanced their seeds alike.
            skipped += keras_internals.seed_states(self._model)
        changed = written.keys() - {id(keras_internals.stored(variable)) for variable in skipped}
        new = changed - set(map(id, self._variables()))
        self._untracked |= {key: variable for key, variable in written.items() if key in new}
        with self._parts.extended.device_of(replica):
            return [
                copies(variable)[replica].read_value() if id(variable) in changed else None
                for variable in self._variables()
            ]

    def equalize(self, results: dict[int, LocalResults], group: Group, root: int) -> None:
        """Give the group one value of each. `root` is the first worker that had rows."""
        collectives, first = self._parts.collectives, next(iter(results.values()))
        values = {i: value for i, value in enumerate(first.state) if value is not None}
        floats = [i for i, value in values.items() if value.dtype.is_floating]
        others = [i for i in values if i not in floats]

        def weighted(own: LocalResults) -> list[tf.Tensor]:
            return [own.state[i] * tf.cast(own.fraction, values[i].dtype) for i in floats]

        means = collectives.all_reduce(collectives.local.on_each(weighted, results), group)
        leading = collectives.remote.broadcast([values[i] for i in others], root, group.workers)
        variables = dict(enumerate(self._variables()))
        for replica in group.replicas:
            with self._parts.extended.device_of(replica):
                for i, value in zip(floats + others, means[replica] + leading, strict=True):
                    if i in variables:
                        copies(variables[i])[replica].assign(value)

    def _variables(self) -> list[tf.Variable]:
        tracked = [*self._model.variables, self._parts.seed_generator.state]
        return [*map(keras_internals.stored, tracked), *self._untracked.values()]
