"""Real exports, against the values that their SOURCE.md files give."""

from pathlib import Path

import pandas as pd
import pytest

from tfmgpu.data.series.reader import read_series

DATA = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")


def test_stocks(caplog):
    lines = (DATA / "stocks/SOURCE.md").read_text(encoding="utf-8").splitlines()
    table = [line.replace("`", "").strip("| ").split(" | ") for line in lines if " first |" in line]
    assert {row[0] for row in table} == {path.name for path in DATA.glob("stocks/*.csv")}
    for name, rows, _, oldest, newest, close, first, last in table:
        frame = read_series(DATA / "stocks" / name)
        ends = frame[close].iloc[[0, -1]]
        assert len(frame) == int(rows), name
        assert ends.tolist() == [float(first), float(last)], name
        assert [date.isoformat()[: len(oldest)] for date in ends.index] == [oldest, newest], name
        assert (frame.drop(columns="Ticker", errors="ignore").dtypes == "float64").all(), name
    assert not caplog.messages


def test_air_quality():
    frame = read_series(DATA / "sensors/AirQualityUCI.csv", missing_value=-200)
    assert frame.index.equals(pd.date_range("2004-03-10 18:00", "2005-04-04 14:00", freq="h"))
    assert sorted(frame.isna().sum()) == [366] * 9 + [1639, 1642, 1683, 8443]


def test_beijing():
    path = DATA / "sensors/beijing_pm25.csv"
    frame = read_series(path)
    assert frame.index.equals(pd.date_range("2010-01-01", "2014-12-31 23:00", freq="h"))
    expected = pd.read_csv(path).drop(columns=["year", "month", "day", "hour"])
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), expected, check_dtype=False)


def test_ett():
    path = DATA / "ett/ETTh1.csv.gz"
    expected = pd.read_csv(path, index_col=0, dtype=str).map(float).rename(index=pd.Timestamp)
    pd.testing.assert_frame_equal(
        read_series(path), expected, check_exact=True, check_index_type=False
    )
