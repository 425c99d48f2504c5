"""From a frame to the numbers that a model reads, and from its answers back to the file's units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tfmgpu.data.series.sources import Series, is_text
from tfmgpu.data.series.windows import Windows, find_origins
from tfmgpu.errors import Error

_LARGEST = 1e15  # In standard deviations. Its square still fits in float32.


@dataclass(frozen=True)
class Column:
    """A column of numbers, standardised; or one of text, with an input for each category."""

    name: str
    mean: float = 0.0
    scale: float = 1.0
    categories: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, name: str, values: pd.Series) -> Self:
        if is_text(values):
            return cls(name, categories=sorted(values.dropna().unique()))
        with np.errstate(over="ignore"):
            mean, scale = float(values.mean()), float(values.std(ddof=0))
        if not np.isfinite(scale):
            raise Error(f"The column {name!r} is too large to scale. Give it in other units.")
        return cls(name, mean, scale if scale > 1e-12 * abs(mean) else 1.0)

    @property
    def width(self) -> int:
        return len(self.categories) or 1

    def encode(self, series: Series) -> np.ndarray:
        """Return [rows, width]. A gap takes the value before it, or else 0, which is the mean."""
        if self.name not in series.frame:
            raise Error(
                f"{series.name} has no column {self.name!r}, which the model reads. Add it, or "
                "give that name to the column that holds those values."
            )
        values = series.frame[self.name].ffill()
        if self.categories:
            return np.stack([values.isin([category]) for category in self.categories], axis=1)
        scaled = (require_numbers(values, series.name).to_numpy(float) - self.mean) / self.scale
        if (np.abs(scaled) > _LARGEST).any():
            raise Error(
                f"The column {self.name!r} of {series.name} reaches {values.abs().max():g}, far "
                "beyond the training data. If that marks a gap, give it as --missing_value."
            )
        return np.nan_to_num(scaled)[:, None]


@dataclass(frozen=True)
class Scaler:
    """The columns that a model predicts, and the others that it reads."""

    targets: list[Column]
    features: list[Column]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def column(entry: Mapping[str, Any]) -> Column:
            return Column(*(entry[each.name] for each in fields(Column)))

        return cls(*(list(map(column, stored[key])) for key in ("targets", "features")))

    @property
    def columns(self) -> list[Column]:
        return self.targets + self.features

    @property
    def target_names(self) -> list[str]:
        return [column.name for column in self.targets]

    @property
    def target_scales(self) -> np.ndarray:
        return np.array([column.scale for column in self.targets])

    def encode(self, series: Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs, targets first, and which of the targets' values are real."""
        values = np.hstack([column.encode(series) for column in self.columns], dtype=np.float32)
        return values, series.frame[self.target_names].notna().to_numpy()

    def encode_tensor(self, inputs: tf.Tensor) -> tf.Tensor:
        """Do what `encode` does for [rows, window, columns], where a category is its number."""
        values = tf.transpose(tf.cast(inputs, tf.float64), [2, 0, 1])
        gaps = tf.cast(~tf.math.is_finite(values), tf.int32)
        real_first = tf.argsort(gaps, stable=True)
        seen = tf.cumsum(1 - gaps, -1)
        latest = tf.gather(real_first, tf.maximum(seen - 1, 0), batch_dims=2)
        filled, parts = tf.gather(values, latest, batch_dims=2)[..., None], []
        for n, column in enumerate(self.columns):
            if column.categories:
                part = tf.cast(filled[n] == np.arange(column.width, dtype=float), tf.float64)
            else:
                part = (filled[n] - column.mean) / column.scale
            parts.append(tf.where(seen[n, ..., None] > 0, tf.cast(part, tf.float32), 0.0))
        return tf.concat(parts, -1)

    def decode(self, forecast: Any) -> Any:
        """Return [..., targets] in the file's units."""
        return forecast * self.target_scales + np.array([c.mean for c in self.targets])

    def windows(
        self, parts: Sequence[tuple[Series, range]], window: int, horizon: int
    ) -> list[Windows]:
        """Return, for each series, the windows whose targets lie in the given rows."""
        found = []
        for series, rows in parts:
            values, known = self.encode(series._replace(frame=series.frame.iloc[: rows.stop]))
            origins = find_origins(known, rows, window, horizon)
            first = int(origins[0]) - window if len(origins) else len(values)
            kept = values[first:], known[first:], _dates(series.frame.index[first : rows.stop])
            found.append(Windows(*kept, origins - first, window, horizon))
        return found


def require_numbers(values: pd.Series, source: str) -> pd.Series:
    """Refuse a column of text, quoting a value that is to blame."""
    if not is_text(values):
        return values
    numbers = pd.to_numeric(values, errors="coerce")
    if len(words := values[values.notna() & numbers.isna()]):
        raise Error(
            f"The column {values.name!r} of {source} must hold numbers, but has "
            f"{words.iloc[0]!r:.60}. If that marks a gap, give it as --missing_value."
        )
    return numbers


def _dates(index: pd.Index) -> np.ndarray:
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy("datetime64[us]")
    return np.full(len(index), np.datetime64("NaT", "us"))
