"""What the steps, the hooks into Keras and the trainer ask of any of our strategies."""

import contextlib
import contextvars
import random
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.cluster import find_cluster
from tfmgpu.distribute import checksums, keras_hooks, keras_internals, step, tf_internals
from tfmgpu.errors import Error
from tfmgpu.log import log

_stays_local = contextvars.ContextVar("stays_local", default=False)


@contextlib.contextmanager
def on_this_host() -> Iterator[None]:
    """Allow one-host strategies to be created in a cluster job, for work of this worker's own."""
    token = _stays_local.set(True)
    try:
        yield
    finally:
        _stays_local.reset(token)


class Strategy(tf_internals.Strategy):
    """A strategy that supplies Keras's steps itself."""

    _steps: dict[str, type[step.Step]] = {
        "train": step.TrainStep,
        "test": step.TestStep,
        "predict": step.PredictStep,
    }
    _cluster_class: str | None = "MultiWorkerMirroredStrategy"  # What a cluster needs instead.

    def __init__(self, devices: Sequence[str], reducer: tf.distribute.CrossDeviceOps) -> None:
        if self._cluster_class and not _stays_local.get() and (cluster := find_cluster()):
            raise Error(
                f"{type(self).__name__} trains on one host, but {cluster.source} makes this "
                f"process worker {cluster.rank} of {cluster.size}, and each would train a model of "
                f"its own. Use tfmgpu.{self._cluster_class}, or start a single process."
            )
        self.devices = list(devices)
        super().__init__(devices, reducer)
        keras_hooks.install_hooks()
        with tf_internals.outside_any_scope(), self.scope():
            self._seeds = keras.random.SeedGenerator(_peek_at_random())  # For unseeded draws.

    def synchronize(self, model: keras.Model) -> None:
        """Make all replicas hold the same model, as the end of `fit` does. Here they always do."""

    def is_between_averagings(self, model: keras.Model) -> bool:
        """Return whether replicas have taken steps of their own that are not yet averaged."""
        return False

    def combine_metrics(self, model: keras.Model) -> None:
        """Make the model's metrics cover all workers, as the end of an epoch does."""

    def check_replicas(self, model: keras.Model) -> None:
        """Raise an error if replicas that should hold the same weights do not.

        In a cluster, all workers call it together.
        """
        if divergence := self._find_divergence_anywhere(model):
            raise Error(f"{divergence} {checksums.ADVICE}")

    def distribute_own_rows(self, dataset: tf.data.Dataset) -> Any:
        """Distribute batches that hold only this worker's rows: see `worker_rows`."""
        return self.experimental_distribute_dataset(dataset)

    def state(self, model: keras.Model) -> dict[str, np.ndarray]:
        """Return what an exact resume needs beside the model's and optimizer's variables."""
        return {}

    def restore_state(self, model: keras.Model, state: dict[str, np.ndarray]) -> None:
        """Go on from `state`, once the variables are assigned. Any strategy's state will do."""

    def _make_function(self, model: keras.Model, kind: str) -> step.Step:
        return self._steps[kind](model, self)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        """Return a block for running a step, which is reported if the devices stall in it."""
        return contextlib.nullcontext()

    def _find_divergence(self, model: keras.Model) -> str | None:
        """Return a sentence on a weight that differs between this worker's replicas, if any."""
        return None

    def _find_divergence_anywhere(self, model: keras.Model) -> str | None:
        """The same over all workers, which must call it together."""
        return self._find_divergence(model)

    def _warn_of(self, divergence: str | None) -> None:
        """Under `fit` it is no error, as the user's own step or callback may be the cause."""
        if divergence:
            log.warning(f"{divergence} {checksums.ADVICE}")

    def _reseed(self) -> None:
        """Make unseeded draws follow `keras.utils.set_random_seed`."""
        self._seeds.state.assign([_peek_at_random(), 0])

    def _on_compile(self, model: keras.Model) -> None:
        """Called when `model` has been compiled."""

    def _on_train_end(self, model: keras.Model) -> None:
        """Called when `fit` has taken its last step, before the callbacks hear of it."""

    def _before_epoch_end(self, model: keras.Model) -> None:
        """Called before the callbacks hear of the end of an epoch."""

    def _on_epoch_end(self, model: keras.Model) -> None:
        """Called when the callbacks have heard of the end of an epoch."""

    def _writes_files(self) -> bool:
        """Return whether this process writes what Keras's callbacks log and save."""
        return True

    def _after_saving(self, model: keras.Model) -> None:
        """Called when a checkpoint callback has had its turn, even where it writes nothing."""

    def _before_inference(self, model: keras.Model) -> None:
        """Make every replica hold the weights that a reader of the model should see."""

    def _check(self, model: keras.Model) -> None:
        """Refuse a model that cannot run on these devices."""

        def is_foreign(variable: keras.Variable) -> bool:
            return not self.extended.variable_created_in_scope(keras_internals.stored(variable))

        remedy = "Build or load it inside `with strategy.scope():`."
        if keras_internals.home_of(model) is not self:
            raise Error(
                f"The model {model.name!r} was created outside the strategy's scope. {remedy}"
            )
        if tf.distribute.has_strategy() and tf.distribute.get_strategy() is not self:
            raise Error(f"The model {model.name!r} belongs to another strategy's scope. {remedy}")
        for weight in filter(is_foreign, model.trainable_weights):
            raise Error(
                f"The layer of {weight.path!r} was built outside the strategy's scope. {remedy}"
            )
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and any(map(is_foreign, optimizer.variables)):
            raise Error(
                f"The optimizer {optimizer.name!r} was already used outside the strategy's scope. "
                "Compile the model with a new optimizer."
            )

    def _expect_batches(self, count: int | None) -> None:
        """Called with the length of an epoch, if Keras knows it, before `_feed`."""

    def _feed(self, dataset: Any, prefetched: bool) -> Any:
        """Return what Keras iterates over in place of `dataset`."""
        raise NotImplementedError

    def _prefers_xla(self, model: keras.Model) -> bool:
        """Return what `compile(jit_compile="auto")` stands for."""
        return False

    def _wants_xla(self, model: keras.Model, training: bool) -> bool:
        """Return whether XLA compiles a replica's whole pass."""
        return False


def _peek_at_random() -> int:
    """Return a seed from Python's generator without advancing it, as weights depend on it."""
    generator = random.Random()
    generator.setstate(random.getstate())
    return generator.getrandbits(30)
