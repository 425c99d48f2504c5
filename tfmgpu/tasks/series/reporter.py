"""The mean absolute error, and charts of forecasts for the report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from tfmgpu.training.charts import Curve, line_chart
from tfmgpu.training.reporter import Reporter, Score, Section


class SeriesReporter(Reporter):
    score = Score("mae", "MAE")

    def sections(self, samples: dict[str, Any]) -> Iterator[Section]:
        if forecasts := samples.get("forecasts"):
            charts = Markup().join(map(_forecast_chart, forecasts))
            yield Section("The forecast against the truth", charts)


def _forecast_chart(sample: dict[str, Any]) -> str:
    x = _times(sample["x"])
    curves = [Curve("truth", x, sample["truth"], 7), Curve("forecast", x, sample["forecast"], 1)]
    return line_chart(str(sample["target"]), "", curves, width=11.4)


def _times(values: list[Any]) -> Any:
    if not values or not isinstance(values[0], str):
        return values
    return np.array([value[:19] for value in values], "datetime64[s]")  # In local time.
