"""Windows on a series, which are cut only when a batch asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfmgpu.data.background import prefetched


@dataclass(frozen=True)
class Windows:
    """Series laid end to end, and the places at which forecasts of them begin.

    Attributes:
        values: [rows, inputs], scaled and without gaps. The targets are the first columns.
        known: [rows, targets]; false where a value was filled in.
        dates: Each row's, by the local clock; NaT in a series without dates.
        origins: For each window, the row of its first target.
    """

    values: np.ndarray
    known: np.ndarray
    dates: np.ndarray
    origins: np.ndarray
    window: int
    horizon: int

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Lay several series end to end. No window reaches from one into the next."""
        offsets = np.cumsum([0, *(len(part.values) for part in parts[:-1])])
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.known for part in parts]),
            np.concatenate([part.dates for part in parts]),
            np.concatenate([part.origins + n for part, n in zip(parts, offsets, strict=True)]),
            parts[0].window,
            parts[0].horizon,
        )

    @classmethod
    def read(cls, path: Path, window: int, horizon: int) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**arrays, window=window, horizon=horizon)

    def write(self, path: Path) -> None:
        np.savez(path, values=self.values, known=self.known, dates=self.dates, origins=self.origins)

    def __len__(self) -> int:
        return len(self.origins)

    def end_to_end(self, rows: int) -> Self:
        """Return the first windows whose targets follow each other, up to about `rows` of them."""
        wanted = self.origins[0] + np.arange(0, rows, self.horizon)
        origins = wanted[np.isin(wanted, self.origins)]
        is_earlier = np.diff(self.dates[origins]) < np.timedelta64(0)  # Another series begins.
        return replace(
            self, origins=origins[: is_earlier.argmax() + 1 if is_earlier.any() else None]
        )

    def batches(self, numbers: tf.data.Dataset) -> tf.data.Dataset:
        """Turn batches of window numbers into `(x, y, sample_weight)`."""
        count = self.known.shape[1]
        with tf.device("CPU:0"):
            values, targets, known, origins = map(
                tf.constant, (self.values, self.values[:, :count], self.known, self.origins)
            )

        @tf.autograph.experimental.do_not_convert
        def cut(picked: tf.Tensor, *_: Any) -> tuple[tf.Tensor, ...]:
            origin = tf.gather(origins, picked)[:, None]
            past, future = origin + np.arange(-self.window, 0), origin + np.arange(self.horizon)
            weights = tf.cast(tf.gather(known, future), tf.float32)
            return tf.gather(values, past), tf.gather(targets, future), weights

        return prefetched(numbers.map(cut))


def find_origins(known: np.ndarray, rows: range, window: int, horizon: int) -> np.ndarray:
    """Return the origins of one series' windows whose targets all lie in `rows`.

    Their inputs may lie before `rows`, but not before every target has had a value, as there is
    no past to fill that from. A window with nothing to score is left out.
    """
    if not known.any(axis=0).all():
        return np.zeros(0, np.int64)
    begins = int(known.argmax(axis=0).max())
    origins = np.arange(max(rows.start, begins + window), rows.stop - horizon + 1, dtype=np.int64)
    scored = np.concatenate([[0], known.any(axis=1).cumsum()])
    return origins[scored[origins + horizon] > scored[origins]]
