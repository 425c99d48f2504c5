"""From series to the files of a data folder."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tfmgpu.data.folder import DataFolder
from tfmgpu.data.series import sources
from tfmgpu.data.series.file_names import HISTORY_VERSION, history_file, windows_file
from tfmgpu.data.series.scaling import Scaler
from tfmgpu.data.series.selection import choose_columns, listed
from tfmgpu.data.series.sources import Series
from tfmgpu.data.series.windows import Windows
from tfmgpu.errors import Error
from tfmgpu.files import write_json
from tfmgpu.log import log

Parts = list[tuple[Series, range]]  # Each series, and the rows of it that a split predicts.

_DEV_FRACTION = 0.2
_USUAL_WINDOW = 48
_HISTORY_ROWS = 1000  # Enough to draw.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the problem and its flags ask for. None leaves the choice to the data."""

    target: list[str] | None
    features: list[str] | None
    horizon: int
    window: int | None
    dev_fraction: float | None
    split_rows: Mapping[str, Sequence[int]] | None
    inherited: Scaler | None


def generate(folder: DataFolder, given: Mapping[str, list[Series]], settings: Settings) -> None:
    """Split, scale and write the series of each split, unless the folder holds just that."""
    splits = _split(given, settings)
    training = [Series(name, frame.iloc[rows]) for (name, frame), rows in splits["train"]]
    scaler = choose_columns(training, settings.target, settings.features, settings.inherited)
    horizon = settings.horizon
    window = settings.window or _suitable_window(training, horizon)
    windows = {
        split: cut_windows(scaler, parts, window, horizon, split) for split, parts in splits.items()
    }
    data_id = _identity(splits, scaler, window, horizon)
    if folder.is_current(data_id):
        return
    summary = {
        "data_id": data_id,
        "target": scaler.target_names,
        "features": [column.name for column in scaler.features],
        "window": window,
        "horizon": horizon,
        "splits": {split: _counts(splits[split], windows[split], scaler) for split in splits},
    }
    needed = [column.name for column in scaler.columns]
    history = [
        sources.to_json(Series(name, frame[needed]), max(window, _HISTORY_ROWS), horizon)
        for name, frame in given["train"]
    ]
    with folder.staging() as staging:
        for split, found in windows.items():
            found.write(staging / windows_file(folder.name, split))
        write_json(staging / history_file(folder.name), {"series": history}, HISTORY_VERSION)
        folder.publish(staging, data_id, summary=summary, scaler=dataclasses.asdict(scaler))
    _report(summary)


def cut_windows(scaler: Scaler, parts: Parts, window: int, horizon: int, split: str) -> Windows:
    """Return the windows of a split, or refuse it for having none."""
    found = scaler.windows(parts, window, horizon)
    lacking = [part for part, windows in zip(parts, found, strict=True) if not len(windows)]
    if len(lacking) == len(parts):
        series, rows = max(parts, key=lambda part: len(part[1]))
        raise Error(
            f"The {_spoken(split)} part of {series.name} has {len(rows):,} rows, and among them no "
            f"{horizon:,} to predict after a window of {window:,}. Give more rows with values, or "
            "train with a lower --window or --horizon."
        )
    if lacking:
        names = listed([series.name for series, _ in lacking])
        log.warning(f"Too few values for a {_spoken(split)} window in {names}.")
    return Windows.join(found)


def _spoken(split: str) -> str:
    return {"train": "training", "eval": "dev"}.get(split, split)


def _split(given: Mapping[str, list[Series]], settings: Settings) -> dict[str, Parts]:
    splits = {split: [(s, range(len(s.frame))) for s in given[split]] for split in given}
    if settings.split_rows:
        last = max(stop for _, stop in settings.split_rows.values())
        for name, frame in given["train"]:
            if len(frame) < last:
                raise Error(
                    f"{name} has {len(frame):,} rows, and the problem needs {last:,}. "
                    "Replace it with the whole file."
                )
        for split, bounds in settings.split_rows.items():
            splits[split] = [(series, range(*bounds)) for series in given["train"]]
    elif not given["eval"]:
        splits["train"] = []
        for series in given["train"]:
            rows = len(series.frame)
            held = max(round(rows * (settings.dev_fraction or _DEV_FRACTION)), settings.horizon)
            boundary = max(1, rows - held)
            splits["train"].append((series, range(boundary)))
            splits["eval"].append((series, range(boundary, rows)))
    return {split: parts for split, parts in splits.items() if parts}


def _suitable_window(training: list[Series], horizon: int) -> int:
    """Return several horizons or two days of hours, if that leaves most rows to learn from."""
    rows = int(pd.Series([len(series.frame) for series in training]).median())
    return max(1, min(max(_USUAL_WINDOW, min(4 * horizon, 1024)), (rows - horizon) // 4))


def _identity(splits: Mapping[str, Parts], scaler: Scaler, window: int, horizon: int) -> str:
    """Hash what was read rather than what is written, whose rounding varies between machines."""
    scales = [(c.name, f"{c.mean + c.scale:.6g}", c.categories) for c in scaler.columns]
    digest = hashlib.sha256(json.dumps([window, horizon, len(scaler.targets), scales]).encode())
    for split, parts in splits.items():
        for (_, frame), rows in parts:
            digest.update(f"{split} {rows} {frame.index[0]} {frame.index[-1]}".encode())
            for column in scaler.columns:
                values = frame[column.name].iloc[: rows.stop]
                digest.update(values.isna().to_numpy().tobytes())
                if sources.is_text(values):
                    digest.update(json.dumps(values.dropna().tolist()).encode())
                else:
                    digest.update(values.dropna().to_numpy("<f8").tobytes())
    return digest.hexdigest()


def _counts(parts: Parts, windows: Windows, scaler: Scaler) -> dict[str, int]:
    targets = [frame.iloc[rows][scaler.target_names] for (_, frame), rows in parts]
    return {
        "examples": len(windows),
        "rows": sum(map(len, targets)),
        "gaps": sum(int(frame.isna().sum().sum()) for frame in targets),
    }


def _report(summary: Mapping[str, Any]) -> None:
    log.info(
        f"Predicting {listed(summary['target'])} with --horizon={summary['horizon']} and "
        f"--window={summary['window']}"
        + (f", also from {listed(summary['features'])}." if summary["features"] else ".")
    )
    for split, counts in summary["splits"].items():
        gaps = f" Its {counts['gaps']:,} gaps are filled from the past, and not scored."
        log.info(
            f"The {_spoken(split)} part has {counts['rows']:,} rows and {counts['examples']:,} "
            f"windows.{gaps if counts['gaps'] else ''}"
        )
