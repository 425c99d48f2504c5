"""Numbers in their many spellings, against the values that were written."""

import random

import numpy as np
import pytest

from tfmgpu import Error
from tfmgpu.data.series.reader import read_series


@pytest.fixture
def read(tmp_path):
    def read(cells, separator=",", name="x", beside="1", **options):
        rows = [("Date", name, "other")]
        rows += [(f"{1900 + row}-01-01", f'"{cell}"', beside) for row, cell in enumerate(cells)]
        path = tmp_path / "series.csv"
        path.write_text("\n".join(separator.join(row) for row in rows), encoding="utf-8")
        return read_series(path, **options)[name].tolist()

    return read


@pytest.mark.parametrize(
    "spellings",
    [
        {"1": 1, "+2.": 2, "-.5": -0.5, "1E-3": 0.001, "1.234e+5": 123400, "007": 7},
        {"$1,234.50": 1234.5, "-$2": -2, "$-3": -3, "($4.25)": -4.25, "$ (5)": -5, "6": 6},
        {"1.234,5 €": 1234.5, "-0,5\u00a0€": -0.5, "€2": 2},
        {"R$ 1.234.567": 1234567, "R$ 1.234": 1234},
        {"CHF 1'234.5": 1234.5, "1\u2019234\u2019567": 1234567},
        {"1\u00a0234,5": 1234.5, "1\u202f234": 1234, "12 345 678": 12345678},
        {"₹12,34,567.5": 1234567.5, "1,234": 1234},
        {"\u22121.5": -1.5, "\u20132": -2, "3-": -3, "(4)": -4, "１２．５": 12.5},
        {"1.1K": 1100, "77.03M": 77030000, "2 B": 2e9, "1.5T": 1.5e12, "3bn": 3e9, "4m": 4e6},
        {"160,18M": 160180000, "1,5 Mrd.": 1.5e9},
        {"0.25%": 0.25, "-3 %": -3, "(1.5%)": -1.5, "0": 0},
        {"21.5°C": 21.5, "-3 °C": -3},
        {"1.5 m": 1.5, "2 m": 2},
        {"1,5E-03": 0.0015, "2,25": 2.25},
        {"0,123": 0.123, "1,234": 1.234},
        {"1234,567": 1234.567, "1,234": 1.234},
        {"1.234": 1.234, "2.345": 2.345},
        {"987": 987, "1,234": 1234},
        {"$1,234": 1234, "$2,345": 2345},
    ],
    ids=lambda spellings: next(iter(spellings)),
)
def test_spellings(read, spellings):
    assert read(spellings) == list(spellings.values())


@pytest.mark.parametrize(
    ("group", "point"), [("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), ("\u00a0", ",")]
)
def test_random_numbers_come_back_exactly(read, group, point):
    rng = random.Random(0)
    texts = [
        f"{rng.uniform(-1, 1) * 10 ** rng.randint(0, 12):_.{rng.randint(0, 9)}f}" for _ in range(99)
    ]
    local = [text.replace(".", point).replace("_", group) for text in texts]
    assert read(local, ";") == [float(text) for text in texts]


def test_kelvins_are_not_thousands(read):
    assert read(["293.1 K"], name="Temperature") == [293.1]


def test_words_for_missing(read):
    words = ["", "NA", "n/a", "N.A.", "NaN", "null", "None", "-", "—", "?", ".", "#N/A", "#DIV/0!"]
    np.testing.assert_array_equal(read([*words, "1"]), [np.nan] * len(words) + [1])
    assert np.isnan(read(["NA", ""])).all()


@pytest.mark.parametrize("given", [[-200, "OFF", "inf"], ("-200,0", "off", np.inf), "-200,off,inf"])
def test_missing_value(read, given):
    values = read(["-200", "-200,0", "Off", "inf", "-200,5"], missing_value=given)
    np.testing.assert_array_equal(values, [np.nan] * 4 + [-200.5])


def test_a_likely_sentinel_is_kept_and_mentioned(read, caplog):
    assert read(["-999", "-999", "-998"]) == [-999, -999, -998]
    assert not caplog.messages
    assert read(["-999", "-999", "5"]) == [-999, -999, 5]
    assert "--missing_value=-999" in caplog.text


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["1,234", "2,345"], ","), (["1,234"], ";"), (["1.234"], ";")],
)
def test_a_doubtful_mark_needs_the_option_or_another_column(read, cells, separator):
    with pytest.raises(Error, match="--decimal"):
        read(cells, separator)
    mark = cells[-1][1]
    other = ",.".replace(mark, "")
    as_decimals = [float(cell.replace(mark, ".")) for cell in cells]
    as_thousands = [float(cell.replace(mark, "")) for cell in cells]
    assert read(cells, separator, decimal=mark) == as_decimals
    assert read(cells, separator, decimal=other) == as_thousands
    assert read(cells, separator, beside=f'"1{mark}5"') == as_decimals
    assert read(cells, separator, beside=f'"1{other}5"') == as_thousands


@pytest.mark.parametrize("beside", ["1", "1.5"])
def test_hundreds_beside_a_doubtful_point_are_not_read_as_a_collapse(read, beside):
    with pytest.raises(Error, match="--decimal"):
        read(["987", "1.234"], beside=beside)
    assert read(["987", "1.234"], decimal=",") == [987, 1234]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "about 2", "3"], "'about 2' in line 3.*--missing_value=\"about 2\""),
        (["oops", "1"], "'oops' in line 2"),
        (["1", "2", "3", *["offline"] * 9], "one of 9 such cells"),
        (["1", "2", "inf"], "--missing_value=inf"),
        *((["1", "2", bad], "not a number") for bad in ("1,23,4", "10²", "(5", "--5", "<5", "1 2")),
        (["1", "2", "2024-01-05"], "not a number"),
        (["1e999"], "too large"),
        (["1.5", "2,5"], "mixes decimal points and decimal commas"),
        (["$5", "€5"], "one unit"),
        (["5%", "0.05"], "one unit"),
        (["900", "1.2m"], "one unit"),
    ],
)
def test_refuses_what_is_not_one_kind_of_number(read, cells, message):
    with pytest.raises(Error, match=message):
        read(cells)


def test_the_option_cannot_contradict_the_file(read):
    with pytest.raises(Error, match="not a number with a decimal comma"):
        read(["1.5"], decimal=",")
    with pytest.raises(Error, match="must be '.' or ','"):
        read(["1"], decimal=";")


def test_text_that_resembles_numbers_is_mentioned(read, caplog):
    assert read(["NW", "cv"]) == ["NW", "cv"]
    assert not caplog.messages
    assert read(["12 furlongs", "3 furlongs"]) == ["12 furlongs", "3 furlongs"]
    assert "read as text" in caplog.text


@pytest.mark.parametrize("unit", ["kWh", "kPa", "mbar", "MW", "bar"])
def test_a_units_first_letter_is_no_power_of_ten(tmp_path, unit):
    (tmp_path / "meter.csv").write_text(f"date,use\n2024-01-01,1.5 {unit}\n2024-01-02,2 {unit}\n")
    assert list(read_series(tmp_path / "meter.csv")["use"]) == [1.5, 2]
