"""Runs that are scored from the model's outputs, which then give the loss too."""

import copy
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tfmgpu.log import log
from tfmgpu.models.objectives import objective_for
from tfmgpu.training.runs.base import Run

DEV_SAMPLE = 10_000
_STEP_METHODS = ("test_step", "predict_step", "compute_loss", "compute_metrics")


class Result(NamedTuple):
    """A batch, and the model's outputs for it."""

    x: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    outputs: np.ndarray


class Means:
    """The loss and metrics over several batches, with every target counting alike."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._weight = 0.0

    def add(self, logs: dict[str, float], weight: float) -> None:
        self._weight += weight
        for name, value in logs.items():
            self._sums[name] = self._sums.get(name, 0.0) + weight * value

    def result(self) -> dict[str, float]:
        return {name: total / self._weight for name, total in self._sums.items()}


class OutputScoredRun(Run):
    """What the runs on images and on series share."""

    _batches_scored = 0
    _has_mentioned_sample = False

    def _dev_batches(self, problem: Any, data_dir: Path, unit: str) -> Iterable[Any]:
        """Return the batches that training scores: the dev split, or a sample of a large one."""
        examples = problem.summary(data_dir)["splits"]["eval"]["examples"]
        if examples > DEV_SAMPLE and not self._has_mentioned_sample:
            self._has_mentioned_sample = True
            log.info(
                f"Evaluation during training uses a fixed sample of {DEV_SAMPLE:,} of the "
                f"{examples:,} dev {unit}. `tfmgpu evaluate` scores all of them."
            )
        sampled = copy.copy(problem)
        sampled._sample_size = DEV_SAMPLE
        return self._batches(sampled, "eval", data_dir)

    def _results(self, batches: Iterable[Any], means: Means) -> Iterator[Result]:
        """Yield the outputs for each batch, and add its loss to `means`."""
        for batch in batches:
            x, y, weights = map(np.asarray, batch)
            outputs = self._outputs(batch[0])
            if self._is_scored_by_outputs:
                losses = np.asarray(self.model.loss.call(y, outputs), np.float64)
                logs = {"loss": float(np.average(losses, weights=weights))}
                self._batches_scored += 1
            else:
                logs = self._weighted_means([batch])
            means.add(logs, float(weights.sum()))
            yield Result(x, y, weights, outputs)

    def _outputs(self, x: Any) -> np.ndarray:
        return np.asarray(self.model.predict_on_batch(x), np.float32)

    @cached_property
    def _is_scored_by_outputs(self) -> bool:
        """False if the model has a loss, penalty, metric or step of its own, which Keras runs."""
        model, usual_loss = self.model, objective_for(self._record.kind).loss(self.hparams)
        if type(model.loss) is not type(usual_loss) or any(
            getattr(type(model), name) is not getattr(keras.Model, name) for name in _STEP_METHODS
        ):
            return False
        model(self._example_batch()[0], training=False)  # Penalties appear only in a call.
        has_metrics = any(
            metric.name not in ("loss", "compile_metrics") for metric in model.metrics
        )
        return not (model.losses or has_metrics)
