"""A picture of forecasts, each after the end of its series."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tfmgpu import files
from tfmgpu.data.series.sources import Series
from tfmgpu.errors import Error
from tfmgpu.log import log

_FORMATS = (".png", ".svg", ".pdf")
_MAX_PANELS = 12
_SIGNATURE = "tfmgpu forecast"
# Column names are drawn as they are, whatever dollar signs they hold.
_STYLE = {"text.parse_math": False, "text.usetex": False, "date.converter": "concise"}


def check_path(path: files.PathLike) -> Path:
    """Refuse a place that no picture can be written to."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise Error(f"--plot takes a file whose name ends in {', '.join(_FORMATS)}; got {path}.")
    return path


def is_forecast_plot(path: Path) -> bool:
    """Say whether `draw` wrote this PNG file."""
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(512)


def draw(pasts: Sequence[Series], forecasts: Sequence[pd.DataFrame], path: Path) -> None:
    """Write a panel for each target of each series."""
    panels = [
        (Path(past.name).name, past.frame[name], forecast[name])
        for past, forecast in zip(pasts, forecasts, strict=True)
        for name in forecast
    ]
    if len(panels) > _MAX_PANELS:
        log.info(f"The plot shows the first {_MAX_PANELS} of {len(panels):,} forecasts.")
        panels = panels[:_MAX_PANELS]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 1.2 + 2.4 * len(panels)), dpi=120, layout="constrained")
        for axes, panel in zip(
            figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True
        ):
            _draw_panel(axes, *panel)
        figure.legend(
            handles=figure.axes[0].lines, loc="outside lower center", ncols=3, frameon=False
        )
        files.make_folder(path.parent)
        try:
            with files.replacing(path) as temporary:
                figure.savefig(temporary, metadata={"Title": _SIGNATURE})
        except OSError as error:
            raise Error(
                f"Cannot write the plot {path}: {error.strerror or error}. Name another place for "
                "it with --plot."
            ) from error


def _draw_panel(axes: Axes, source: str, past: pd.Series, forecast: pd.Series) -> None:
    last = past.dropna().iloc[-1]
    past = past.tail(max(60, 4 * len(forecast)))
    before, after = (_by_local_clock(part.index) for part in (past, forecast))
    joined = before[-1:].append(after)
    dots = {"marker": "o", "markersize": 3.5, "markevery": slice(1, None)}
    axes.plot(
        before, past.to_numpy(float), color="tab:blue", marker=".", markersize=2, label="Past"
    )
    axes.plot(joined, [last] * len(joined), color="gray", linestyle=":", label="Naive forecast")
    axes.plot(
        joined,
        [past.iloc[-1], *forecast],
        color="tab:orange",
        label="Forecast",
        **(dots if len(forecast) <= 30 else {}),  # type: ignore[arg-type]
    )
    axes.set_title(f"{forecast.name}  ({source})", loc="left")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _by_local_clock(index: pd.Index) -> pd.Index:
    return index.tz_localize(None) if isinstance(index, pd.DatetimeIndex) else index
