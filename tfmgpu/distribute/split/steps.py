"""The steps of a split model: the usual ones, with the stages that know of devices replaced."""

from collections.abc import Hashable, Sequence
from typing import Any

import keras

from tfmgpu.distribute import batches, step
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.hints import hints_of
from tfmgpu.distribute.passes import Outcome
from tfmgpu.distribute.share import Share
from tfmgpu.distribute.split import calls
from tfmgpu.distribute.split.pipeline import Pipeline
from tfmgpu.distribute.tracing import Shards, Traced
from tfmgpu.optimizers import flow


class _Step(step.Step):
    """Places the layers before the first step, and the ops between them in every trace."""

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        super().__init__(model, strategy)
        self.replicas = (0,)
        self._moves = strategy._moves

    def _build(self, shard: Batch) -> None:
        super()._build(shard)
        self.strategy._place(self.model, shard, for_training=self.method == "train_step")

    def on_shards(self, shards: Shards) -> Any:
        if self._moves != self.strategy._moves:  # The graphs hold variables that have moved.
            self._moves, self._traced = self.strategy._moves, Traced(self._run_in_scope)
            self.strategy._gather_slots(self.model)
        return super().on_shards(shards)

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
        if self.is_custom or self.is_eager:
            count = 1
        if count > 1 and self._summed is None:
            self._find_summed_terms(shards, (count,))
        return super().execute(shards, count)

    def run(self, shards: Shards, *options: Any) -> step.Logs:
        (self._micro_batches,) = options
        return super().run(shards)

    def passes(self, shards: Shards) -> tuple[dict[int, Outcome], dict[int, Share]]:
        shares, limit = self._shares(shards), self._row_limit(shards)
        run = Pipeline(self.model, self.strategy, self.training, False, limit, self._micro_batches)
        with self.strategy.extended.alone(0):
            outcome = run(shards[0], shares[0], has_company=False)
        self._scalar_terms = len(shares[0].scalars)
        return {0: outcome}, shares


class TrainStep(TestStep, step.TrainStep):
    """Leaves each gradient, and its update, on the device of its variable."""

    def exchange(self, gradients: step.Gradients, group: Sequence[int]) -> step.Gradients:
        return gradients

    def apply(self, gradients: step.Gradients) -> None:
        with flow.placing_at_once():
            super().apply(gradients)
