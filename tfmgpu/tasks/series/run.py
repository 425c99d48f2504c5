"""A trained forecaster."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tfmgpu import files
from tfmgpu.data import TimeSeriesProblem, numbering
from tfmgpu.data.series import calendar, sources
from tfmgpu.data.series.datagen import cut_windows
from tfmgpu.data.series.file_names import HISTORY, HISTORY_VERSION
from tfmgpu.data.series.problem import READING
from tfmgpu.data.series.scaling import Scaler
from tfmgpu.data.series.sources import Series
from tfmgpu.data.series.windows import Windows
from tfmgpu.errors import Error, unknown_name
from tfmgpu.log import log
from tfmgpu.tasks.scoring import OutputScoredRun
from tfmgpu.tasks.series.scores import score, verdict
from tfmgpu.training.config import RunConfig
from tfmgpu.training.folder import RunFolder
from tfmgpu.training.run import Means


class SeriesRun(OutputScoredRun[TimeSeriesProblem]):
    """A run that forecasts."""

    def __init__(self, folder: RunFolder, config: RunConfig, model: keras.Model) -> None:
        super().__init__(folder, config, model)
        self.scaler = Scaler.from_json(config.assets["scaler"])
        self._replicas = model.distribute_strategy.num_replicas_in_sync
        # Without a backward pass, several times the batch fits.
        larger = {"batch_size": 4 * self.hparams.batch_size, "global_batch_size": 0}
        self._inference = self.hparams.copy().update(larger)

    def predict(
        self, inputs: Any = None, *, plot: files.PathLike | None = None, **reading: Any
    ) -> pd.DataFrame:
        """Return the targets for the dates after a series' end, in its own units.

        Args:
            inputs: A frame or a path. The default is the series that the run was trained on.
                For a list of them, or a run on several, the index has a first level "series".
            plot: Where to write a picture, as PNG, SVG or PDF.
            **reading: The options of `read_series`. The defaults are those of the training.
        """
        if plot is not None:
            from tfmgpu.tasks.series import plot as plotting  # matplotlib is slow to import.

            plot = plotting.check_path(plot)
        table, pasts, forecasts = self.forecasts(inputs, reading)
        if plot is not None:
            plotting.draw(pasts, forecasts, Path(plot))
        return table

    def evaluate(self, test: Any = None, **reading: Any) -> dict[str, Any]:
        """Return `loss`, `mse`, `mae`, the naive forecast's `baseline_mse`, and a `verdict`.

        `loss` is on standardised values, and `units` says what the others are in.

        Args:
            test: Frames or paths, all of whose windows are scored. The default is the problem's
                test split, else its dev split.
            **reading: The options of `read_series`. The defaults are those of the training.
        """
        if test is None:
            batches = self.batches(*self.held_out())
        else:
            parts = [(series, range(len(series.frame))) for series in self._load(test, reading)]
            self._warn_of_known_rows([series for series, _ in parts])
            windows = cut_windows(self.scaler, parts, self.spec.window, self.spec.horizon, "test")
            batches = self.batches_of(windows)
        means, errors = self.score_batches(batches)
        scores = means | errors
        units = "standardized" if self.config.assets["standardized_scores"] else "original"
        return scores | {"units": units, "verdict": verdict(scores)}

    def forecasts(
        self, inputs: Any, reading: dict[str, Any]
    ) -> tuple[pd.DataFrame, list[Series], list[pd.DataFrame]]:
        """Return what `predict` does, and for a plot each series and its own forecast."""
        pasts = self._history() if inputs is None else self._load(inputs, reading)
        x, size = np.stack([self._last_window(past) for past in pasts]), self.hparams.batch_size
        outputs = [
            self.standardized_forecast(x[first : first + size]) for first in range(0, len(x), size)
        ]
        futures = self._futures(pasts, is_history=inputs is None)
        forecasts = [
            pd.DataFrame(
                self.scaler.decode(values),
                dates,
                self.scaler.target_names,
            )
            for dates, values in zip(futures, np.concatenate(outputs), strict=True)
        ]
        if len(pasts) == 1 and not isinstance(inputs, list | tuple):
            return forecasts[0], pasts, forecasts
        names = ["series", forecasts[0].index.name]
        table = pd.concat(forecasts, keys=[past.name for past in pasts], names=names)
        return table, pasts, forecasts

    def example_batch(self) -> Any:
        y = tf.ones([2, self.spec.horizon, self.spec.num_targets])
        return tf.zeros([2, self.spec.window, self.spec.num_inputs]), y, y

    def _history(self) -> list[Series]:
        return list(map(sources.from_json, self._stored_history()))

    def _stored_history(self) -> list[dict[str, Any]]:
        path = self.folder.path / HISTORY
        if not path.is_file():
            raise Error(f"{path} is missing. Name the series to continue, as --decode_from_file.")
        return files.read_json(path, HISTORY_VERSION)["series"]

    def _futures(self, pasts: list[Series], is_history: bool) -> list[pd.Index]:
        """Return each forecast's dates. The history has its own, found from the whole series."""
        stored = self._stored_history() if is_history else [{}] * len(pasts)
        return [
            sources.dates_from_json(entry["following"], entry["time_zone"]).rename("date")
            if "following" in entry
            else calendar.following(past.frame.index, self.spec.horizon, past.name)
            for past, entry in zip(pasts, stored, strict=True)
        ]

    def _warn_of_known_rows(self, tests: list[Series]) -> None:
        """Notice a fresh download of the whole history, which is mostly the training data."""
        pasts = self._history() if (self.folder.path / HISTORY).is_file() else []
        target = self.scaler.target_names[0]
        for test, past in itertools.product(tests, pasts):
            if target in test.frame and test.frame.index.dtype == past.frame.index.dtype:
                ours, theirs = past.frame[target].align(test.frame[target], join="inner")
                if (ours == theirs).sum() > self.spec.window + self.spec.horizon:
                    log.warning(
                        f"{test.name} repeats rows that the run has seen, up to "
                        f"{past.frame.index[-1]}, which flatters the model. Keep only the later "
                        f"rows, and the {self.spec.window:,} before them."
                    )

    def _load(self, inputs: Any, reading: dict[str, Any]) -> list[Series]:
        """Read files as in training, unless they turn out to be written another way."""
        if unknown := reading.keys() - set(READING):
            raise unknown_name("argument", min(unknown), READING)
        if not sources.as_list(inputs):
            raise Error("The list of series is empty. Give a frame or a path.")
        trained = self.config.assets["reading"]
        given = {name: value for name, value in reading.items() if value is not None}
        least = {"missing_value": trained.get("missing_value")} | given
        try:
            return sources.load(inputs, trained | given)
        except Error:
            if trained.keys() - least.keys():
                with contextlib.suppress(Error):
                    return sources.load(inputs, least)
            raise

    def _last_window(self, series: Series) -> np.ndarray:
        values, known = self.scaler.encode(series)
        usable = int(np.maximum.accumulate(known).all(axis=1).sum())
        if usable < self.spec.window:
            raise Error(
                f"The model reads the last {self.spec.window:,} rows, but {series.name} has "
                f"{usable:,} from its first value on. Give more, or train with a lower --window."
            )
        if not known[-1].all():
            log.warning(
                f"{series.name} ends in a gap. It is filled from the past, and the forecast "
                "starts after the last row."
            )
        return values[-self.spec.window :]

    def batches(self, problem: TimeSeriesProblem, split: str, data_dir: Path) -> tf.data.Dataset:
        return problem.dataset(split, data_dir, self._inference, num_replicas=self._replicas)

    def batches_of(self, windows: Windows) -> tf.data.Dataset:
        numbers = numbering.evaluation_numbers(len(windows), self._inference, self._replicas)
        return windows.batches(numbers)

    def standardized_forecast(self, x: Any) -> np.ndarray:
        return self._outputs(x).astype(np.float64)

    def score_batches(self, batches: Iterable[Any]) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the loss and the model's own metrics, and the errors of the forecasts."""
        scales, means = self.scaler.target_scales, Means()
        units = np.ones_like(scales) if self.config.assets["standardized_scores"] else scales
        results, names = self._results(batches, means), self.scaler.target_names
        errors = score(results, names, units, self.spec.horizon)
        return means.result(), errors
