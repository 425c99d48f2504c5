"""What a run offers, whatever its kind of problem."""

import abc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfmgpu.data import Problem
from tfmgpu.errors import Error
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.training.folder import Record, RunFolder
from tfmgpu.training.metrics import read_metrics

DEV_SAMPLE = 10_000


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


class Run(abc.ABC):
    """A trained model, with what it needs to predict. `tfmgpu.load` and `tfmgpu.train` give one.

    Attributes:
        model: The compiled Keras model.
        hparams: The hparams that it was trained with.
        spec: What the model was told of its inputs and outputs.
        output_dir: The run's folder.
    """

    def __init__(self, folder: RunFolder, record: Record, model: keras.Model) -> None:
        self.model = model
        self.hparams = HParams(**record.hparams)
        self.spec = record.typed_spec()
        self.output_dir: Path = folder.path
        self._folder, self._record = folder, record
        self._batches_scored = 0  # In all, as a sign of progress.
        self._has_mentioned_sample = False

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return [dict(line) for line in read_metrics(self._folder.metrics_file)]

    @abc.abstractmethod
    def predict(self, inputs: Any) -> Any:
        """Return the model's answers, in the user's own terms."""

    @abc.abstractmethod
    def evaluate(self, test: Any = None) -> dict[str, Any]:
        """Score the files `test`; by default the problem's test split, else its dev split."""

    @abc.abstractmethod
    def _example_batch(self) -> Any:
        """Return a small `(x, y, sample_weight)` that needs no data."""

    def _serving_function(self) -> Any:
        """Return `predict` as a `tf.function` from the tensor `inputs` to a dict with "outputs"."""
        raise NotImplementedError

    def _dev_scores(self, problem: Any, data_dir: Path) -> dict[str, float]:
        """Return the numbers of a dev line in the log. In a cluster, all workers call it."""
        return self._weighted_means(self._dev_batches(problem, data_dir))

    def _dev_samples(self, problem: Any, data_dir: Path) -> dict[str, Any]:
        """Return, as JSON, what the report shows of the dev data. It follows `_dev_scores`."""
        return {}

    def _conclude(self, best: dict[str, Any]) -> None:  # noqa: B027
        """Act on the best dev line of the log, when training has ended. The chief alone does."""

    @classmethod  # noqa: B027
    def _hand_down(cls, origin: RunFolder, problem: Any) -> None:
        """Make `problem` encode its data as the run in `origin` did, for fine-tuning."""

    def _start_from(self, origin: RunFolder) -> None:
        """Take the weights of the run in `origin`, for fine-tuning."""
        theirs = origin.read_record().spec
        if changed := [name for name in theirs if theirs[name] != self._record.spec[name]]:
            raise Error(
                f"The weights of --init_from do not fit this data, whose {changed[0]} is "
                f"{self._record.spec[changed[0]]!r:.200}, not {theirs[changed[0]]!r:.200}. "
                "Give data like that run's, or leave --init_from out."
            )
        origin.read_model(self.model)

    def _batches(self, problem: Problem, split: str, data_dir: Path) -> Any:
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        return problem.dataset(split, data_dir, self.hparams, num_replicas=replicas)

    def _dev_batches(self, problem: Problem, data_dir: Path) -> Any:
        """Return the batches that training scores: the dev split, or a sample of a large one."""
        examples = problem.summary(data_dir)["splits"]["eval"]["examples"]
        if examples > DEV_SAMPLE and not self._has_mentioned_sample:
            self._has_mentioned_sample = True
            log.info(
                f"Evaluation during training uses a fixed sample of {DEV_SAMPLE:,} of the "
                f"{examples:,} dev examples. `tfmgpu evaluate` scores all of them."
            )
        return self._batches(problem._sampled(DEV_SAMPLE), "eval", data_dir)

    def _weighted_means(self, batches: Iterable[Any]) -> dict[str, float]:
        """Return the loss and metrics with every target counting alike, however it was batched."""
        means = Means()
        for x, y, sample_weight in batches:
            logs = self.model.test_on_batch(x, y, sample_weight, return_dict=True)
            means.add(logs, float(np.sum(sample_weight)))
            self._batches_scored += 1
        return means.result()

    def _own_problem(self) -> Any:
        """Return the problem as it was configured for training."""
        return self._record.make_problem()

    def _held_out(self) -> tuple[Any, str, Path]:
        """Return the problem, the split to score by default, and the data folder."""
        problem, data_dir = self._own_problem(), self._folder.path / self._record.data_dir
        if not (problem.has_split("eval", data_dir) and self._suits(problem, data_dir)):
            raise Error(
                f"This run's dev data is not in {data_dir}, or has been replaced. "
                "Name the files to score with --test."
            )
        split = "test" if problem.has_split("test", data_dir) else "eval"
        log.info("Evaluating on the %s split.", "dev" if split == "eval" else split)
        return problem, split, data_dir

    def _suits(self, problem: Any, data_dir: Path) -> bool:
        """Say whether the model can be scored on the data that is now in `data_dir`."""
        return problem.summary(data_dir)["data_id"] == self._record.data_id
