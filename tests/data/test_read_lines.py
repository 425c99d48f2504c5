"""Lines of files and streams, however they were encoded, ended and compressed."""

import bz2
import gzip
import io
import lzma
import os
import random
import tarfile
import tracemalloc
import zipfile

import pytest

from tfmgpu import Error
from tfmgpu.data import chunks
from tfmgpu.data.text.lines import MAX_LINE_BYTES, lines_from_stream, read_lines

WESTERN = ["Perché è già lì?", "", "„Der Fuß ist groß“ – 5 €", "¿Qué pasó, señor?", "l’œuvre", ""]
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress]


def saved(lines, encoding="utf-8", end="\n"):
    return "".join(line + end for line in lines).encode(encoding)


@pytest.fixture
def from_file(tmp_path):
    def read(data, *arguments, **options):
        (tmp_path / "text").write_bytes(data)
        return list(read_lines(tmp_path / "text", *arguments, **options))

    return read


def from_stream(data, *arguments, **options):
    return list(lines_from_stream(io.BytesIO(data), "input", *arguments, **options))


@pytest.fixture(params=["file", "stream"])
def read(request, from_file):
    return from_file if request.param == "file" else from_stream


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_of_saving_gives_the_same_lines(read, encoding):
    for compress in [bytes, *COMPRESSORS]:
        for end in ("\n", "\r\n", "\r\r\n"):
            assert read(compress(saved(WESTERN, encoding, end))) == WESTERN


def test_random_text_survives_being_cut_at_any_byte(read, monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.choice([1, 2, 3, 7, 64]))
        letters = 'ab "\té\u2028\u2029\x85\x0b\x0c\x1c上ਊ😀'
        lines = ["".join(rng.choices(letters, k=rng.randrange(9))) for _ in range(rng.randrange(9))]
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        data = saved(lines, encoding, rng.choice(["\n", "\r\n"]))
        cut, compress = rng.randint(0, len(data)), rng.choice([bytes, *COMPRESSORS])
        assert read(compress(data[:cut]) + compress(data[cut:])) == lines


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"", []),
        (b"\n", [""]),
        (b"a", ["a"]),
        (b"a\n\n \n", ["a", "", " "]),
        (b"a\rb\nc\r\n", ["a\rb", "c"]),
        (b"a\r\n\x1a", ["a"]),
        (saved(["a"], "utf-8-sig") + saved(["b"], "utf-8-sig"), ["a", "b"]),
        (saved(["a"], "utf-16") + saved(["b"], "utf-16"), ["a", "b"]),
        (gzip.compress(b"a\n") + bytes(100), ["a"]),
        (b"BZh is not bzip2\n", ["BZh is not bzip2"]),
    ],
)
def test_ends_and_joins(read, data, lines):
    assert read(data) == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("line", ["今天早上下了很大的雨", "Утром шёл дождь", "આજે વરસાદ છે"])
def test_wide_text_without_a_mark_in_any_script(read, encoding, line):
    assert read(saved([line] * 3, encoding)) == [line] * 3


def test_latin1_far_into_a_file_is_found_and_announced(read, caplog):
    lines = ["plain"] * 100_000 + ["café"]
    assert read(saved(lines, "latin-1")) == lines
    assert caplog.text.count("not UTF-8 in line 100001") == 1 and "café" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1251", "Утром шёл сильный дождь"),
        ("koi8_r", "Утром шёл сильный дождь"),
        ("cp1253", "Το πρωί έβρεχε πολύ"),
        ("cp1250", "Rano padał ulewny deszcz i było zimno"),
        ("iso8859_2", "Ráno hustě pršelo a byl silný vítr"),
        ("cp1250", "Reggel erősen esett az eső"),
        ("cp1254", "Sabah çok yağmur yağdı"),
        ("iso8859_15", "Ma sœur a vu la pluie"),
        ("mac_roman", "Il a déjà plu très tôt"),
        ("cp850", "Früh fiel schöner Regen"),
        ("gbk", "今天早上下了很大的雨"),
        ("shift_jis", "今朝は強い雨が降った"),
    ],
)
def test_other_code_pages_are_not_guessed_but_can_be_named(read, encoding, line):
    data = saved(["ok", line], encoding)
    with pytest.raises(Error, match="line 2.*in doubt.*--encoding="):
        read(data)
    assert read(data, encoding) == ["ok", line]


def test_the_refusal_suggests_the_likely_encoding(from_file):
    line = "Сегодня утром шёл сильный дождь, и мы остались дома читать книги."
    with pytest.raises(Error, match="--encoding=cp1251 gives 'Сегодня"):
        from_file(saved([line] * 5, "cp1251"))


@pytest.mark.parametrize("given", ["cp1251", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("actual", ["utf-8", "utf-16"])
def test_unicode_stays_unicode_whatever_is_named(read, given, actual):
    assert read(saved(WESTERN, actual), given) == WESTERN


def test_an_encoding_that_looks_like_ascii_can_be_named(read):
    assert read(saved(["雨です"], "iso2022_jp"), "iso2022_jp") == ["雨です"]


@pytest.mark.parametrize(
    ("data", "number", "last"),
    [
        (saved(["così"] * 70_000) + b"cos\xec \xc3\xa8\n", 70_001, "così è"),
        (saved(["così"]) + saved(["perché"] * 9, "latin-1"), 2, "perché"),
        (saved(["it’s\t"])[:-1] + saved(["è così"], "latin-1"), 1, "it’s\tè così"),
    ],
    ids=["stray byte", "joined files", "pasted columns"],
)
def test_utf8_mixed_with_other_bytes_needs_to_be_told(read, data, number, last):
    with pytest.raises(Error, match=f"not UTF-8 in line {number}.*--encoding"):
        read(data)
    lines = read(data, "cp1252")
    assert lines[-1] == last and lines[0] in ("così", last)
    with pytest.raises(Error, match=f"in line {number}, which is not valid in utf-8"):
        read(data, "utf-8")


def test_a_file_is_checked_to_its_end_before_the_first_line(tmp_path):
    (tmp_path / "text").write_bytes(b"fine\n" * 100_000 + b"\0")
    with pytest.raises(Error, match="line 100001 has a zero byte"):
        next(read_lines(tmp_path / "text"))


def archive(kind, member="corpus.en"):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr(member, "text")
    else:
        with tarfile.open(fileobj=buffer, mode=kind) as file:
            file.addfile(tarfile.TarInfo(member))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (archive("zip"), "zip archive"),
        (archive("zip", "[Content_Types].xml"), "workbook"),
        (archive("w"), "tar archive"),
        (archive("w:gz"), "tar archive"),
        (b"\x28\xb5\x2f\xfd\x04", "zstd"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (random.Random(0).randbytes(10_000), "not text"),
        (bytes(10_000), "not text"),
        (b"one\ntwo\0\nthree\n", "line 2 has a zero byte"),
        (b"one\rtwo\r", "carriage returns"),
        (b"word\r" * 300_000, "carriage returns"),
        (saved(WESTERN, "utf-16")[:-1], "line 6 is not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_named(read, data, message):
    with pytest.raises(Error, match=message):
        read(data)


def test_carriage_returns_with_a_few_line_feeds_are_refused_too(from_file):
    with pytest.raises(Error, match="carriage returns"):
        from_file(b"a\rb\rc\nd\re\rf\r\n")


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_damaged_compression_is_never_taken_for_the_end(read, compress):
    data = compress(saved(map(str, range(500))))
    for length in range(10, len(data), 37):
        with pytest.raises(Error, match="cut short"):
            read(data[:length])
    with pytest.raises(Error, match="damaged"):
        read(data + b"?" + data[1:])


def test_paths_and_encodings_that_are_wrong(tmp_path):
    (tmp_path / "train.en.gz").write_bytes(b"")
    with pytest.raises(Error, match=r"does not exist. Did you mean .*train\.en\.gz"):
        next(read_lines(tmp_path / "train.en"))
    with pytest.raises(Error, match="is a folder"):
        next(read_lines(tmp_path))
    with pytest.raises(Error, match="Cannot read"):
        next(read_lines(tmp_path / "train.en.gz" / "inside"))
    with pytest.raises(Error, match="Unknown encoding 'hex'"):
        next(read_lines(tmp_path / "train.en.gz", "hex"))


def test_a_long_line_is_refused_cut_or_read(read, caplog):
    long = "a" + "é" * MAX_LINE_BYTES
    data = saved(["first", long, "last"], end="\r\n")
    with pytest.raises(Error, match="Line 2 .* longer than 1,048,576 bytes"):
        read(data)
    assert read(data, max_line_bytes=None) == ["first", long, "last"]
    assert read(data, max_line_bytes=10, truncate=True) == ["first", long[:5], "last"]
    assert caplog.text.count("Line 2") == 1


def test_a_line_of_just_the_limit_is_read(read, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    assert read(b"\n12345\r\n12345", max_line_bytes=5) == ["", "12345", "12345"]
    with pytest.raises(Error, match="Line 2"):
        read(b"\n123456", max_line_bytes=5)


class Feed:
    """A stream that hands out one piece for each read, and counts them."""

    def __init__(self, pieces):
        self.pieces, self.reads = iter(pieces), 0

    def read(self, size):
        self.reads += 1
        return next(self.pieces)


def test_an_endless_line_is_refused_at_the_limit():
    feed = Feed(iter(lambda: b"x" * 2**16, None))
    with pytest.raises(Error, match="longer than"):
        next(lines_from_stream(feed, "input"))
    assert feed.reads == 17


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16-le"])
def test_a_stream_yields_each_line_as_it_arrives(encoding):
    typed = ["a", "", "città"]
    feed = Feed(saved([line], encoding) for line in typed)
    lines = lines_from_stream(feed, "input")
    for count, line in enumerate(typed, 1):
        assert (next(lines), feed.reads) == (line, count)


def test_a_pipe_is_read_like_a_file_but_only_once():
    out, into = os.pipe()
    os.write(into, gzip.compress(saved(WESTERN, "cp1252")))
    os.close(into)
    assert list(read_lines(f"/dev/fd/{out}")) == WESTERN
    with pytest.raises(Error, match="only once"):
        next(read_lines(f"/dev/fd/{out}"))
    os.close(out)


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    (tmp_path / "text").write_bytes(b"line\n" * 200_000)
    lines = read_lines(tmp_path / "text")
    next(lines)
    os.truncate(tmp_path / "text", 500_000)
    with pytest.raises(Error, match="changed"):
        list(lines)


def test_memory_does_not_grow_with_the_file(tmp_path):
    (tmp_path / "text").write_bytes(gzip.compress(saved(["è " * 300] * 2000)) * 20)
    tracemalloc.start()
    count = sum(1 for _ in read_lines(tmp_path / "text"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 40_000 and peak < 5e6  # The text is 36 MB.
