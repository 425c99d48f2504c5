"""When the replicas' weights are made equal: in every step, or now and then (local SGD)."""

from collections.abc import Callable, Mapping
from typing import Protocol

import keras
import numpy as np

from tfmgpu.distribute.executors import Logs

Take = Callable[[bool], Logs]  # Takes the step: locally in each group, or else on all replicas.
State = Mapping[str, np.ndarray]


class Synchronization(Protocol):
    """One strategy's rule, for any number of models."""

    def step(self, model: keras.Model, take: Take, complete: Callable[[Logs], Logs]) -> Logs:
        """Take one train step. `complete` makes the logs of a local one cover all replicas."""

    def before_local_step(self, model: keras.Model) -> None:
        """Let the replicas part. `take` calls it once its trace has made the last variables."""

    def is_in_round(self, model: keras.Model) -> bool:
        """Return whether replicas have taken steps of their own that are not yet averaged."""

    def restart(self, model: keras.Model) -> None:
        """Begin anew, as the model has been compiled."""

    def finish(self, model: keras.Model, weights_replaced: bool = False) -> None:
        """Leave one model on all replicas."""

    def attend_readers(self, model: keras.Model, occasion: str) -> None:
        """Help the callbacks of other workers to read the weights, until all have come here."""

    def state(self, model: keras.Model) -> dict[str, np.ndarray]:
        """Return what an exact resume needs beside the model's and optimizer's variables."""

    def restore(self, model: keras.Model, state: State) -> None:
        """Take what fits from any strategy's `state`."""

    def common_facts(self, model: keras.Model) -> dict[str, int]:
        """Return what the workers must agree on, beside the model itself."""
