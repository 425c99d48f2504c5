"""Averaging across workers, and reading a model whose workers have parted."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfmgpu.distribute import tf_internals
from tfmgpu.distribute.averaging import Averaging, averaged
from tfmgpu.distribute.tf_internals import AveragedVariable

_READING = "read the averaged weights"


class ClusterAveraging(Averaging):
    """Fetches the workers' mean when it is first read, and keeps it until they train again."""

    _has_means = False

    def before_local_step(self) -> None:
        super().before_local_step()
        if self._has_means:
            for variable in self._variables():
                variable.cluster_mean = None
            self._has_means = False

    def average(self, outer_step: bool = True) -> None:
        self._strategy.team.gather(None, f"average the weights after {self.position} steps")
        with self._strategy.team._explaining():
            super().average(outer_step)

    def attend_readers(self, occasion: str) -> None:
        """Take part in the readings of other workers' callbacks, until all have come here.

        Args:
            occasion: "epoch", where all workers come, or "save", where only those with a
                checkpoint callback do.
        """
        while self.in_round:
            wishes = self._read_together(occasion)
            reading = any(isinstance(wish, list) for wish in wishes)
            if not reading and (occasion == "save" or "save" not in wishes):
                return

    def _set_apart(self, variable: AveragedVariable) -> None:
        super()._set_apart(variable)
        variable.cluster_mean = None
        variable.fetch_mean = functools.partial(_fetch, weakref.ref(self))

    def _read(self, variable: AveragedVariable) -> None:
        """Fetch the means of the model's variables, or of the optimizer's, at one go."""
        if not self.in_round:  # Only slots that are never averaged differ: one worker may save.
            return
        in_model = set(map(id, averaged(self._model().variables)))
        self._read_together(
            [
                index
                for index, other in enumerate(self._variables())
                if (id(other) in in_model) == (id(variable) in in_model)
                and other.apart
                and other.dtype.is_floating
                and other.cluster_mean is None
            ]
        )

    def _read_together(self, wish: list[int] | str) -> list[Any]:
        """Fetch the means of the variables that any worker wishes for, and return the wishes."""
        team, everything = self._strategy.team, self._variables()
        wishes = team.gather(wish, _READING)
        wanted = sorted({i for wish in wishes if isinstance(wish, list) for i in wish})
        variables = [everything[index] for index in wanted]
        with team._explaining():
            sums = self._strategy._link.sum([variable.own_mean() for variable in variables])
        for variable, total in zip(variables, sums, strict=True):
            self._keep_mean(variable, total / team.size)
        return wishes

    def _keep_mean(self, variable: AveragedVariable, mean: Any) -> None:
        with tf.device(tf_internals.HOST):
            variable.cluster_mean = tf.identity(mean)
        self._has_means = True

    def _values_of_groups(self, variables: list[AveragedVariable]) -> list[np.ndarray]:
        """Also keeps their means, so that a checkpoint crosses the link only once."""
        own, team = super()._values_of_groups(variables), self._strategy.team
        team.gather(None, "save the workers' own state")
        messages = team._gather_bytes(b"".join(array.tobytes() for array in own))
        stacks, offset = [], 0
        for variable, like in zip(variables, own, strict=True):
            parts = [np.frombuffer(m, like.dtype, like.size, offset) for m in messages]
            stacks.append(np.concatenate([part.reshape(like.shape) for part in parts]))
            offset += like.nbytes
            if variable.dtype.is_floating:
                self._keep_mean(variable, stacks[-1].mean(0, np.float64).astype(like.dtype))
        return stacks

    def _chiefs(self, counters: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._strategy._link.from_chief(counters)


def _fetch(averaging: Callable[[], ClusterAveraging | None], variable: AveragedVariable) -> None:
    if owner := averaging():
        owner._read(variable)
