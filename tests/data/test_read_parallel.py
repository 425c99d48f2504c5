"""Sentence pairs from two files or from a table, against the pairs that were written."""

import csv
import gzip
import io
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tfmgpu import Error
from tfmgpu.data import read_parallel

SHARED = Path(__file__).parents[3] / "shared" / "data"
PAIRS = [
    ("Good morning.", "Buongiorno."),
    ('"Come in," she said.', '"Entra", disse.'),
    ('"It is late.', '"È tardi.'),
    ('Go home."', 'Vai a casa."'),
    ('"Why?"', '"Perché?"'),
    ('A 5" nail', "Un chiodo da 5 pollici"),
]


@pytest.fixture
def read(tmp_path):
    def write_and_read(*contents, **options):
        paths = [tmp_path / name for name in ("first", "second")[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_parallel(*paths, **options))

    return write_and_read


def bare(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def spreadsheet(rows, **options):
    text = io.StringIO()
    csv.writer(text, dialect="excel-tab", **options).writerows(rows)
    return text.getvalue()


def test_sides_are_stripped_and_empty_ones_keep_their_place(read):
    assert read(" a \n\nc\u2028d\n", "x\t\r\ny\r\n\u00a0z") == [
        ("a", "x"),
        ("", "y"),
        ("c\u2028d", "z"),
    ]


def test_each_file_has_its_own_encoding(read):
    assert read("It’s\n", "Это он\n".encode("cp1251"), encoding="cp1251") == [("It’s", "Это он")]


@pytest.mark.parametrize("ending", ["", "\n", "\n\n\n", "\n \r\n\u00a0\n", "\n" * 600_000], ids=len)
def test_blank_lines_at_the_end_do_not_count(read, ending):
    assert read("a\nb\n", "x\ny" + ending) == [("a", "x"), ("b", "y")]


def test_an_empty_last_translation_is_a_pair_with_a_notice(read, caplog):
    assert read("a\nb\n", "x\n\n") == [("a", "x"), ("b", "")]
    assert "second is blank after line 1" in caplog.text


@pytest.mark.parametrize("short", ["x\n" * 1234, "x\n" * 1234 + "\n" * 99], ids=len)
def test_unequal_files_are_refused_before_the_first_pair(tmp_path, short):
    (tmp_path / "en").write_text("a\n" * 1235)
    (tmp_path / "it").write_text(short)
    with pytest.raises(Error, match="en has 1235 lines and .*it has 1234"):
        next(read_parallel(tmp_path / "en", tmp_path / "it"))


@pytest.mark.parametrize("start", ["<!DOCTYPE html>", '<?xml version="1.0"?>', "{\\rtf1\\ansi"])
def test_markup_is_not_a_corpus(read, start):
    with pytest.raises(Error, match="not plain text"):
        read(f"{start}\nNot found\n", f"{start}\nNot found\n")


def test_bare_quotes_are_text(read):
    assert read(bare(PAIRS)) == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [('"It is late.', "È tardi."), ('Go home."', "Vai a casa.")],
        [('"It is late.', 'È tardi."'), ("Go", "Vai")],
        [('"Why?"', '"Perché?"'), ("Go", "Vai")],
        [('"Yes, sir"', '"Sì, signore"')] * 3 + [("No, sir", "No, signore")],
    ],
)
def test_bare_quotes_that_a_spreadsheet_could_have_written_are_text_too(read, rows):
    assert read(bare(rows)) == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_spreadsheets_quotes_are_removed(read, caplog, quoting, encoding):
    assert read(spreadsheet(PAIRS, quoting=quoting).encode(encoding)) == PAIRS
    assert "They are unquoted" in caplog.text


def test_quoting_is_recognised_without_any_quote_in_the_sentences(read):
    rows = [("Yes, sir", "Sì, signore"), ("Well, no", "Be', no"), ("Go", "Vai")]
    assert read(spreadsheet(rows, quoting=csv.QUOTE_ALL)) == rows
    as_excel = [[f'"{cell}"' if "," in cell else cell for cell in row] for row in rows]
    assert read(bare(as_excel)) == rows
    assert read(spreadsheet([("a\tb", "x"), ("c", "y")])) == [("a\tb", "x"), ("c", "y")]
    assert read(spreadsheet([("a\nb", "x"), ("c", "y")])) == [("a b", "x"), ("c", "y")]


def test_quoted_and_bare_in_one_file_is_pointed_out(read, caplog):
    assert read(spreadsheet(PAIRS) + bare(PAIRS[1:2]))[-1] == PAIRS[1]
    assert "line 7 has a bare quote" in caplog.text


def test_random_tables_read_back_as_written(read):
    rng = random.Random(0)

    def table(letters):
        def cell():
            return "".join(rng.sample(["w", *rng.choices(letters, k=3)], k=4))

        return [PAIRS[1], *((cell(), cell()) for _ in range(rng.randrange(6)))]

    for _ in range(200):
        rows = table('a",é')
        assert read(bare(rows)) == rows
        rows = table('a", \t\n')
        expected = [tuple(cell.replace("\n", " ").strip() for cell in row) for row in rows]
        assert read(spreadsheet(rows)) == expected


def test_extra_columns_and_blank_rows(read):
    text = "a\tx\tCC-BY\t7\n\n\ty\t\t\n\ufeffb\t\ufeffz\t\t\n\t\t\n"
    assert read(text) == [("a", "x"), ("", ""), ("", "y"), ("b", "z")]


@pytest.mark.parametrize(
    "header", ["source\ttarget", "English\tItalian", "en-US\tit-IT", "text_1\ttext_2\tnote"]
)
def test_a_header_is_skipped_aloud(read, caplog, header):
    assert read(f"{header}\n{bare(PAIRS)}") == PAIRS
    assert "skipped as a header" in caplog.text


@pytest.mark.parametrize("row", [("English", "Inglese"), ("No.", "No!"), ("no", "no"), ("1", "2")])
def test_a_first_pair_is_not_mistaken_for_a_header(read, row):
    assert read(bare([row, *PAIRS])) == [row, *PAIRS]


def test_a_rare_line_without_a_tab_or_with_one_too_many_is_pointed_out(read, caplog):
    pairs = read("Title\n" + "a\tx\n" * 20 + "b\tc\ty\n")
    assert pairs[0] == ("Title", "") and len(pairs) == 22
    assert "without a tab, first line 1" in caplog.text and "line 22 has more" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("One.\nTwo.\n", "not tab-separated.*Give the file of translations"),
        ("en,it\nOne,Uno\n", "CSV or has ','"),
        ("One;Uno\nTwo;Due\n", "CSV or has ';'"),
        ("One ||| Uno\n", r"'\|\|\|'"),
        ("a\tx\nb y\nc\tz\n", "without a tab, first line 2"),
        ("17\tOne\t98\tUno\n18\tTwo\t99\tDue\n", "cut -f2,4"),
        ("\ten\tit\n0\tOne\tUno\n1\tTwo\tDue\n", "cut -f2,3"),
        ("1.08\tOne\tUno\n1.07\tTwo\tDue\n", "cut -f2,3"),
        ("en\tit\tOne\tUno\n" * 3, "cut -f3,4"),
    ],
)
def test_a_file_that_is_not_such_a_table_is_refused(read, text, message):
    with pytest.raises(Error, match=message):
        read(text)


def test_numbers_can_be_sentences(read):
    assert read("1\tone\n2\ttwo\n") == [("1", "one"), ("2", "two")]


def test_reading_does_not_import_tensorflow():
    program = "import sys, tfmgpu.data.text.parallel; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real corpora")
@pytest.mark.parametrize(
    ("names", "encoding", "count"),
    [
        ("tatoeba_en_it/train.en tatoeba_en_it/train.it", "utf-8", 16_373),
        ("ntrex/newstest2019-src.eng.txt ntrex/newstest2019-ref.ita.txt", "utf-8", 1997),
        ("europarl_en_it/europarl.en.gz europarl_en_it/europarl.it.gz", "utf-8", 56_234),
        ("europarl_en_it/latin1_one_day.en.gz europarl_en_it/latin1_one_day.it.gz", "latin1", 718),
        ("multi30k/train.en.gz multi30k/train.de.gz", "utf-8", 29_000),
    ],
)
def test_real_corpora_as_they_are_and_saved_again(read, names, encoding, count):
    paths = [SHARED / name for name in names.split()]
    raw = [gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in paths]
    sides = [[line.strip() for line in data.decode(encoding).split("\n")[:-1]] for data in raw]
    pairs = list(zip(*sides, strict=True))
    assert len(pairs) == count and list(read_parallel(*paths)) == pairs
    assert read(spreadsheet(pairs).encode("utf-16")) == pairs
    without_tabs = [pair for pair in pairs if "\t" not in "".join(pair)]
    assert read(bare(without_tabs)) == without_tabs
    windows = ["\r\n".join(side).encode("cp1252", "replace") for side in sides]
    expected = [data.decode("cp1252").split("\r\n") for data in windows]
    assert read(*windows) == list(zip(*expected, strict=True))
