"""The steps of a split model: the usual ones, with the stages that know of devices replaced."""

from collections.abc import Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.distribute import batches, step
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.hints import hints_of
from tfmgpu.distribute.split import calls
from tfmgpu.distribute.split.pipeline import Pipeline
from tfmgpu.distribute.tracing import Shards
from tfmgpu.optimizers import flow


class _Step(step.Step):
    """Places the layers before the first step, and the ops between them in every trace."""

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        super().__init__(model, strategy)
        self._moves = strategy._moves
        self._sums: dict[int, tf.Variable] = {}

    def _build(self, shard: Batch) -> None:
        super()._build(shard)
        self.strategy._place(self.model, shard, for_training=self.method == "train_step")

    def on_shards(self, shards: Shards) -> Any:
        if self._moves != self.strategy._moves:  # The graphs hold variables that have moved.
            self._moves, self._sums = self.strategy._moves, {}
            self._trace_anew()
            self.strategy._gather_slots(self.model)
        try:
            return super().on_shards(shards)
        except tf.errors.OpError:
            for total in self._sums.values():  # The next step must not add to half a batch.
                with tf.device(total.device):
                    total.assign(tf.zeros_like(total))
            raise

    def _run_in_scope(self, shards: Shards, *options: Hashable) -> Any:
        with calls.managed(), flow.placing_afterwards(self.strategy.devices[0]):
            results = super()._run_in_scope(shards, *options)
        if not self.is_eager and (self.is_custom or self.method == "predict_step"):
            flow.keep_loops_local(flow.ops_since(0))
        return results


class PredictStep(_Step, step.PredictStep):
    """Runs each batch through the stages in one piece."""


class TestStep(_Step, step.TestStep):
    """Sends micro-batches through the stages."""

    def execute(self, shards: Shards, *options: Hashable) -> step.Logs:
        rows = batches.count_rows(shards[0])
        passes = -(-rows // (hints_of(self.model).rows_per_pass or max(rows, 1)))
        # No micro-batch is left empty.
        count = max(min(self.strategy.micro_batches, rows // max(passes, 1)), 1)
        return super().execute(shards, 1 if self.is_custom or self.is_eager else count)

    def run(self, shards: Shards, *options: Any) -> step.Logs:
        (self._micro_batches,) = options
        return super().run(shards)

    def _pass(self, rows_per_pass: int | None) -> Pipeline:
        settings = (self.training, False, rows_per_pass, self._micro_batches, self._sums)
        return Pipeline(self.model, self.strategy, *settings)

    def _splits_batches(self) -> bool:
        return self.strategy.micro_batches > 1 or super()._splits_batches()


class TrainStep(TestStep, step.TrainStep):
    """Leaves each gradient, and its update, on the device of its variable."""

    def exchange(self, gradients: step.Gradients, group: Sequence[int]) -> step.Gradients:
        return gradients

    def apply(self, gradients: step.Gradients) -> None:
        with flow.placing_at_once():
            super().apply(gradients)
