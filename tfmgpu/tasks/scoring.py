"""Runs that are scored from the model's outputs, which then give the loss too."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np

from tfmgpu.models.objective import objective_for
from tfmgpu.training.run import Means, ProblemT, Run

_STEP_METHODS = ("test_step", "predict_step", "compute_loss", "compute_metrics")


class Result(NamedTuple):
    """A batch, and the model's outputs for it."""

    x: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    outputs: np.ndarray


class OutputScoredRun(Run[ProblemT]):
    """What the runs on images and on series share."""

    def _results(self, batches: Iterable[Any], means: Means) -> Iterator[Result]:
        """Yield the outputs for each batch, and add its loss to `means`."""
        for batch in batches:
            x, y, weights = map(np.asarray, batch)
            outputs = self._outputs(batch[0])
            if self._is_scored_by_outputs:
                losses = np.asarray(self.model.loss.call(y, outputs), np.float64)
                logs = {"loss": float(np.average(losses, weights=weights))}
                self.batches_scored += 1
            else:
                logs = self.weighted_means([batch])
            means.add(logs, float(weights.sum()))
            yield Result(x, y, weights, outputs)

    def _outputs(self, x: Any) -> np.ndarray:
        return np.asarray(self.model.predict_on_batch(x), np.float32)

    @cached_property
    def _is_scored_by_outputs(self) -> bool:
        """False if the model has a loss, penalty, metric or step of its own, which Keras runs."""
        model, usual_loss = self.model, objective_for(self.config.kind).loss(self.hparams)
        if type(model.loss) is not type(usual_loss) or any(
            getattr(type(model), name) is not getattr(keras.Model, name) for name in _STEP_METHODS
        ):
            return False
        model(self.example_batch()[0], training=False)  # Penalties appear only in a call.
        has_metrics = any(
            metric.name not in ("loss", "compile_metrics") for metric in model.metrics
        )
        return not (model.losses or has_metrics)
