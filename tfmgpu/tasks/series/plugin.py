"""Dev errors during training, fine-tuning, and the export of a forecaster."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfmgpu.data import TimeSeriesProblem
from tfmgpu.log import log
from tfmgpu.tasks.series.run import SeriesRun
from tfmgpu.training.folder import RunFolder
from tfmgpu.training.plugin import TrainerPlugin
from tfmgpu.training.run_model import new_model

_SAMPLE_TARGETS, _SAMPLE_ROWS = 4, 500
_PLAIN_SKILL = 0.7  # Of the naive error. Chance seldom gets below it, however short the series.


class SeriesPlugin(TrainerPlugin[SeriesRun, TimeSeriesProblem]):
    def serving_function(self) -> tf.types.experimental.PolymorphicFunction:
        scaler = self.run.scaler
        shape = [None, self.run.spec.window, len(scaler.columns)]

        @tf.function(input_signature=[tf.TensorSpec(shape, name="inputs")], autograph=False)
        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            forecast = self.run.model(scaler.encode_tensor(inputs), training=False)
            return {"outputs": tf.cast(scaler.decode(tf.cast(forecast, tf.float64)), tf.float32)}

        return serve

    def dev_scores(self, problem: TimeSeriesProblem, data_dir: Path) -> dict[str, float]:
        means, scores = self.run.score_batches(self.dev_batches(problem, data_dir))
        verdict = {"beats_baseline": int(scores["beats_baseline"])}
        return means | {name: scores[name] for name in ("mse", "mae", "baseline_mse")} | verdict

    def on_train_end(self, best: dict[str, Any]) -> None:
        """Keep the naive forecast, which `cnn_lstm` starts as, unless dev shows real skill.

        On a short random walk, the weights with the best dev loss have learnt chance patterns.
        """
        starts_naive = self.run.config.model == "cnn_lstm" and self.run.hparams.normalize_windows
        has_skill = best["beats_baseline"] or best["mse"] < _PLAIN_SKILL * best["baseline_mse"]
        if starts_naive and not (has_skill or self.run.folder.averaged_steps()):
            log.warning(
                "On dev the model is no better than the naive forecast, so the run keeps that "
                "forecast. --checkpoint=best has the trained weights."
            )
            with tf.device("CPU:0"):
                self.run.folder.write_model(new_model(self.run.config))

    def dev_samples(self, problem: TimeSeriesProblem, data_dir: Path) -> dict[str, Any]:
        """Return the dev split's first forecasts, laid end to end, beside the truth."""
        windows = problem.stored_windows("eval", data_dir).end_to_end(_SAMPLE_ROWS)
        rows = (windows.origins[:, None] + np.arange(windows.horizon)).ravel()[:_SAMPLE_ROWS]
        run, scaler = self.run, self.run.scaler
        outputs = [run.standardized_forecast(x) for x, _, _ in run.batches_of(windows)]
        forecast = scaler.decode(np.concatenate(np.concatenate(outputs))[: len(rows)])
        truth = scaler.decode(windows.values[rows, : run.spec.num_targets]).astype(object)
        truth[~windows.known[rows]] = None
        dates = windows.dates[rows]
        x = rows - rows[0] if np.isnat(dates).any() else np.datetime_as_string(dates, "s")
        lines = zip(scaler.target_names, truth.T.tolist(), forecast.T.tolist(), strict=True)
        samples = [{"target": n, "x": x.tolist(), "truth": t, "forecast": f} for n, t, f in lines]
        return {"forecasts": samples[:_SAMPLE_TARGETS]}

    @classmethod
    def inherit_encoding(cls, origin: RunFolder, problem: TimeSeriesProblem) -> None:
        config = origin.read_config()
        problem.inherit(config.spec, config.assets["scaler"])
