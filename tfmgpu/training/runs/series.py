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
from tfmgpu.data import Problem, TimeSeriesProblem, numbering
from tfmgpu.data.series import calendar, sources
from tfmgpu.data.series.datagen import cut_windows
from tfmgpu.data.series.problem import HISTORY, HISTORY_VERSION, READING
from tfmgpu.data.series.scaling import Scaler
from tfmgpu.data.series.sources import Series
from tfmgpu.data.series.windows import Windows
from tfmgpu.errors import Error, unknown_name
from tfmgpu.log import log
from tfmgpu.training.folder import Record, RunFolder
from tfmgpu.training.runs import series_scores
from tfmgpu.training.runs.base import Means
from tfmgpu.training.runs.scoring import OutputScoredRun

_SAMPLE_TARGETS, _SAMPLE_ROWS = 4, 500
_PLAIN_SKILL = 0.7  # Of the naive error. Chance seldom gets below it, however short the series.


class SeriesRun(OutputScoredRun):
    """A run that forecasts."""

    def __init__(self, folder: RunFolder, record: Record, model: keras.Model) -> None:
        super().__init__(folder, record, model)
        self._scaler = Scaler.from_json(record.assets["scaler"])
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
            from tfmgpu.training.runs import series_plot  # matplotlib is slow to import.

            plot = series_plot.check_path(plot)
        table, pasts, forecasts = self._forecasts(inputs, reading)
        if plot is not None:
            series_plot.draw(pasts, forecasts, Path(plot))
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
            batches = self._batches(*self._held_out())
        else:
            parts = [(series, range(len(series.frame))) for series in self._load(test, reading)]
            self._warn_of_known_rows([series for series, _ in parts])
            windows = cut_windows(self._scaler, parts, self.spec.window, self.spec.horizon, "test")
            batches = self._batches_of(windows)
        means, errors = self._scores(batches)
        scores = means | errors
        units = "standardized" if self._record.assets["standardized_scores"] else "original"
        return scores | {"units": units, "verdict": series_scores.verdict(scores)}

    def _forecasts(
        self, inputs: Any, reading: dict[str, Any]
    ) -> tuple[pd.DataFrame, list[Series], list[pd.DataFrame]]:
        """Return what `predict` does, and for a plot each series and its own forecast."""
        pasts = self._history() if inputs is None else self._load(inputs, reading)
        x, size = np.stack([self._last_window(past) for past in pasts]), self.hparams.batch_size
        outputs = [self._forecast(x[first : first + size]) for first in range(0, len(x), size)]
        futures = self._futures(pasts, is_history=inputs is None)
        forecasts = [
            pd.DataFrame(
                self._scaler.decode(values),
                dates,
                self._scaler.target_names,
            )
            for dates, values in zip(futures, np.concatenate(outputs), strict=True)
        ]
        if len(pasts) == 1 and not isinstance(inputs, list | tuple):
            return forecasts[0], pasts, forecasts
        names = ["series", forecasts[0].index.name]
        table = pd.concat(forecasts, keys=[past.name for past in pasts], names=names)
        return table, pasts, forecasts

    def _example_batch(self) -> Any:
        y = tf.ones([2, self.spec.horizon, self.spec.num_targets])
        return tf.zeros([2, self.spec.window, self.spec.num_inputs]), y, y

    def _serving_function(self) -> Any:
        scaler = self._scaler
        shape = [None, self.spec.window, len(scaler.columns)]

        @tf.function(input_signature=[tf.TensorSpec(shape, name="inputs")], autograph=False)
        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            forecast = self.model(scaler.encode_tensor(inputs), training=False)
            return {"outputs": tf.cast(scaler.decode(tf.cast(forecast, tf.float64)), tf.float32)}

        return serve

    def _dev_scores(self, problem: TimeSeriesProblem, data_dir: Path) -> dict[str, float]:
        means, scores = self._scores(self._dev_batches(problem, data_dir))
        verdict = {"beats_baseline": int(scores["beats_baseline"])}
        return means | {name: scores[name] for name in ("mse", "mae", "baseline_mse")} | verdict

    def _conclude(self, best: dict[str, Any]) -> None:
        """Keep the naive forecast, which `cnn_lstm` starts as, unless dev shows real skill.

        On a short random walk, the weights with the best dev loss have learnt chance patterns.
        """
        starts_naive = self._record.model == "cnn_lstm" and self.hparams.normalize_windows
        has_skill = best["beats_baseline"] or best["mse"] < _PLAIN_SKILL * best["baseline_mse"]
        if starts_naive and not (has_skill or self._folder.averaged_steps()):
            log.warning(
                "On dev the model is no better than the naive forecast, so the run keeps that "
                "forecast. --checkpoint=best has the trained weights."
            )
            with tf.device("CPU:0"):
                self._folder.write_model(self._record.make_model())

    def _dev_samples(self, problem: TimeSeriesProblem, data_dir: Path) -> dict[str, Any]:
        """Return the dev split's first forecasts, laid end to end, beside the truth."""
        windows = problem._windows("eval", data_dir).end_to_end(_SAMPLE_ROWS)
        rows = (windows.origins[:, None] + np.arange(windows.horizon)).ravel()[:_SAMPLE_ROWS]
        outputs = np.concatenate([self._forecast(x) for x, _, _ in self._batches_of(windows)])
        forecast = self._scaler.decode(np.concatenate(outputs)[: len(rows)])
        truth = self._scaler.decode(windows.values[rows, : self.spec.num_targets]).astype(object)
        truth[~windows.known[rows]] = None
        dates = windows.dates[rows]
        x = rows - rows[0] if np.isnat(dates).any() else np.datetime_as_string(dates, "s")
        lines = zip(self._scaler.target_names, truth.T.tolist(), forecast.T.tolist(), strict=True)
        samples = [{"target": n, "x": x.tolist(), "truth": t, "forecast": f} for n, t, f in lines]
        return {"forecasts": samples[:_SAMPLE_TARGETS]}

    @classmethod
    def _hand_down(cls, origin: RunFolder, problem: TimeSeriesProblem) -> None:
        record = origin.read_record()
        problem._inherit(record.spec, record.assets["scaler"])

    def _history(self) -> list[Series]:
        return list(map(sources.from_json, self._stored_history()))

    def _stored_history(self) -> list[dict[str, Any]]:
        path = self._folder.path / HISTORY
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
        pasts = self._history() if (self._folder.path / HISTORY).is_file() else []
        target = self._scaler.target_names[0]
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
        for name in reading.keys() - set(READING):
            raise unknown_name("argument", name, READING)
        if not sources.as_list(inputs):
            raise Error("The list of series is empty. Give a frame or a path.")
        trained = self._record.assets["reading"]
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
        values, known = self._scaler.encode(series)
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

    def _batches(self, problem: Problem, split: str, data_dir: Path) -> tf.data.Dataset:
        return problem.dataset(split, data_dir, self._inference, num_replicas=self._replicas)

    def _batches_of(self, windows: Windows) -> tf.data.Dataset:
        numbers = numbering.evaluation_numbers(len(windows), self._inference, self._replicas)
        return windows.batches(numbers)

    def _forecast(self, x: Any) -> np.ndarray:
        return self._outputs(x).astype(np.float64)

    def _scores(self, batches: Iterable[Any]) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the loss and the model's own metrics, and the errors of the forecasts."""
        scales, means = self._scaler.target_scales, Means()
        units = np.ones_like(scales) if self._record.assets["standardized_scores"] else scales
        results, names = self._results(batches, means), self._scaler.target_names
        errors = series_scores.score(results, names, units, self.spec.horizon)
        return means.result(), errors


RUN = SeriesRun
