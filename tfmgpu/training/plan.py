"""Everything about one training, once it is settled."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.data import Problem
from tfmgpu.distribute import MemoryEstimate, batches, join_cluster, worker_rows
from tfmgpu.distribute.compat import keras_internals
from tfmgpu.errors import Error
from tfmgpu.hparams import HParams
from tfmgpu.log import quietly
from tfmgpu.models import build
from tfmgpu.training.folder import Record
from tfmgpu.training.strategies import count_replicas, make_local_strategy, make_strategy


@dataclass
class Plan:
    """A problem whose data is ready, and how to train on it.

    Attributes:
        devices: This worker's.
        check_data: Raises an error if the data has been damaged or replaced.
    """

    problem: Problem
    data_dir: Path
    record: Record
    devices: list[str]
    check_data: Callable[[], None]

    @functools.cached_property
    def hparams(self) -> HParams:
        return HParams(**self.record.hparams)

    @property
    def replicas(self) -> int:
        """The copies of the model on all hosts, each of which takes `batch_size`."""
        return count_replicas(self.record.strategy, self.devices)

    @functools.cached_property
    def estimate(self) -> MemoryEstimate:
        """The memory needed, from a model on the host, since it may not fit on the devices."""
        strategy = self.make_local_strategy()
        with tf.device("CPU:0"):
            model = self.build_model()
            estimate = strategy.estimate_memory(model, self.device_batch())
        release(model)
        return estimate

    @contextlib.contextmanager
    def advice_on_weights(self) -> Iterator[None]:
        """Turn running out of memory while a model is built into advice."""
        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            if isinstance(error, Error):
                raise
            raise self.too_large("Out of memory for the weights and the optimizer.") from error

    def too_large(self, what: str) -> Error:
        return Error(
            f"{what}\n{self.estimate}\n"
            "Try --strategy=layer_split on more GPUs, a smaller model, or optimizer=adafactor."
        )

    def changed(self, strategy: str | None = None, **hparams: Any) -> "Plan":
        """Return the plan with another strategy or other hparams, and what follows from them."""
        record = dataclasses.replace(
            self.record,
            strategy=strategy or self.record.strategy,
            strategy_options={} if strategy else self.record.strategy_options,
            hparams=self.record.hparams | hparams,
        )
        plan = dataclasses.replace(self, record=record)
        record.steps_per_epoch = self.problem.steps_per_epoch(
            self.data_dir, plan.hparams, num_replicas=plan.replicas
        )
        at_once = plan.hparams.batch_size * plan.replicas
        record.global_batch_size = plan.hparams.global_batch_size or at_once
        return plan

    def make_strategy(self) -> Any:
        return make_strategy(self.record.strategy, self.devices, self.record.strategy_options)

    def make_local_strategy(self) -> Any:
        """Return the synchronous strategy for these devices, on this worker alone."""
        if self.record.strategy == "layer_split":
            return self.make_strategy()
        return make_local_strategy("mirrored", self.devices, {})

    def build_model(self) -> keras.Model:
        """Return a new compiled model, in the current scope."""
        model, record = self.record.make_model(), self.record
        rows = build.rows_per_pass(self.problem, self.data_dir, self.hparams, self.replicas)
        build.compile_model(model, record.kind, self.hparams, record.course(), rows)
        return model

    def batches(self, start_step: int = 0) -> tf.data.Dataset:
        """Return this worker's rows of the training batches."""
        team, part = join_cluster(), {}
        if team.size > 1:
            part["share"] = lambda rows: worker_rows(rows, team.rank, team.size, len(self.devices))
        return self.problem.dataset(
            "train",
            self.data_dir,
            self.hparams,
            num_replicas=self.replicas,
            start_step=start_step,
            seed=self.record.random_seed,
            **part,
        )

    def device_batch(self) -> Any:
        """Return the first replica's rows of the first batch."""
        with quietly():  # What is dropped from the data is said once, by `batches`.
            dataset = self.problem.dataset(
                "train", self.data_dir, self.hparams, num_replicas=self.replicas
            )
        return batches.shard(next(iter(dataset)), 0, self.replicas)


def release(model: keras.Model) -> None:
    """Free a spare model's memory. TensorFlow keeps alive all that a custom gradient has seen."""
    optimizer = model.optimizer.variables if model.optimizer else []
    for variable in [*model.variables, *optimizer]:
        stored = keras_internals.stored(variable)
        for copy in getattr(stored, "values", [stored]):
            with tf.device(copy.device):
                empty = tf.zeros([0], copy.dtype)
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=empty, validate_shape=False)
