"""Sentence pairs from a tab-separated file, as a script or a spreadsheet wrote it."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from tfmgpu.data.text.lines import MAX_LINE_BYTES, TextFile, say_once
from tfmgpu.errors import Error

Row = tuple[int, list[str]]  # The number of its first line, and its cells.

_SAMPLE_ROWS = 200
_TOLERATED_WITHOUT_TAB = 0.1
_CELL = re.compile(r'"((?:[^"]++|"")*+)"(?=\t|\Z)|([^\t"]*+)(?=\t|\Z)')
_NOT_A_SENTENCE = re.compile(r"[-+]?\d*([.,]\d+)?|https?://\S+")
_HEADINGS = """
    source target src tgt trg input inputs output outputs targets text sentence sentences
    translation original reference lang language
    ar arabic bg bulgarian cs czech da danish de deu ger german el greek en eng english
    es spa spanish et estonian fa persian fi finnish fr fra fre french he hebrew hi hin hindi
    hu hungarian id indonesian it ita italian ja jpn japanese ko korean nl dutch no norwegian
    pl polish pt por portuguese ro romanian ru rus russian sv swedish th thai tr turkish
    uk ukrainian vi vietnamese zh zho chinese us gb br cn
    deutsch español français italiano português
""".split()  # noqa: SIM905


class _BareQuote(Exception):
    """Carries the number of a line that no spreadsheet would have written."""


def read_tsv(text: TextFile) -> Iterator[tuple[str, str]]:
    """Yield the first two cells of each row, after checking the whole table."""
    rows = _quoted_rows if _has_quoted_cells(text) else _bare_rows
    _check_widths(text, rows(text))
    sample = list(islice((row for row in rows(text) if _filled(row[1]) > 1), _SAMPLE_ROWS))
    _check_columns(text, [cells for _, cells in sample])
    header = _header_line(text, sample[0]) if sample else None
    for number, cells in rows(text):
        if number != header:
            yield cells[0].strip(), cells[1].strip() if len(cells) > 1 else ""


def _numbered_lines(text: TextFile) -> Iterator[tuple[int, str]]:
    return enumerate(islice(text.lines(), text.last_filled_line), 1)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _bare_rows(text: TextFile) -> Iterator[Row]:
    return ((number, line.split("\t")) for number, line in _numbered_lines(text))


def _records(text: TextFile) -> Iterator[tuple[int, str]]:
    """Yield each row's text as a spreadsheet reads it, where quotes can hold line breaks."""
    lines = _numbered_lines(text)
    for number, record in lines:
        quotes = record.count('"')
        while quotes % 2:
            _, line = next(lines, (0, None))
            if line is None or len(record) > MAX_LINE_BYTES:
                raise _BareQuote(number)
            record += f"\n{line}"
            quotes += line.count('"')
        yield number, record


def _cells(number: int, record: str) -> Iterator[re.Match[str]]:
    """Yield a match for each cell, with a quoted one's text in group 1 and another's in 2."""
    position = 0
    while position <= len(record):
        cell = _CELL.match(record, position)
        if cell is None:
            raise _BareQuote(number)
        yield cell
        position = cell.end() + 1


def _quoted_rows(text: TextFile) -> Iterator[Row]:
    for number, record in _records(text):
        if '"' in record:
            cells = (cell[1] or cell[2] or "" for cell in _cells(number, record))
            yield number, [cell.replace('""', '"').replace("\n", " ") for cell in cells]
        else:
            yield number, record.split("\t")


def _has_quoted_cells(text: TextFile) -> bool:
    """Whether quotes around cells are a spreadsheet's rather than part of the sentences.

    They are if every quote in the file follows a spreadsheet's rules, and something shows
    that a program put them there.
    """
    seen: Counter[str] = Counter()
    try:
        for number, record in _records(text):
            if '"' in record:
                seen.update(_kind_of(cell, record) for cell in _cells(number, record))
            elif record:
                seen["bare with comma" if "," in record else "bare"] = 1
    except _BareQuote as bare:
        if _quoted_by_a_program(seen):
            say_once(
                f"{text.name} has quoted cells as a spreadsheet writes them, but line {bare} has "
                "a bare quote, so all its quotes are kept as text. To have them removed, put that "
                "cell in quotes and double the quotes inside it."
            )
        return False
    if _quoted_by_a_program(seen):
        say_once(f"{text.name} has quoted cells as a spreadsheet writes them. They are unquoted.")
        return True
    if seen["quoted"] or seen["quoted with comma"]:
        say_once(f"{text.name} has whole cells in quotes. The quotes are kept as text.")
    return False


def _kind_of(cell: re.Match[str], record: str) -> str:
    quoted, bare = cell.groups()
    if quoted is None:
        if _NOT_A_SENTENCE.fullmatch(bare):
            return "number"
        return "bare with comma" if "," in bare else "bare"
    # Two lone quotes in different cells also look like one cell with a tab or a line break.
    # But then every line has a tab of its own, or the row is left with a single cell.
    if ("\n" in quoted or cell[0] == record) and all("\t" in line for line in record.split("\n")):
        return "spans cells"
    if re.search(r'["\t\n]', quoted):
        return "escaped"
    return "quoted with comma" if "," in quoted else "quoted"


def _quoted_by_a_program(seen: Counter[str]) -> bool:
    if seen["escaped"]:
        return True
    if seen["spans cells"] or seen["bare with comma"]:
        return False
    all_are_quoted = not seen["bare"] and seen["quoted"] + seen["quoted with comma"] > 4
    as_excel_does = seen["quoted with comma"] > 2 and not seen["quoted"]
    return all_are_quoted or as_excel_does


def _check_widths(text: TextFile, rows: Iterator[Row]) -> None:
    counts: Counter[int] = Counter()
    first: dict[int, Row] = {}
    for row in rows:
        width = len(row[1])
        if width > 1 or row[1][0].strip():
            counts[width] += 1
            first.setdefault(width, row)
    if counts[1] > counts.total() / 2:
        raise _not_a_table(text, first[1][1][0])
    if counts[1]:
        problem = f"{text.name} has {counts[1]} line(s) without a tab, first line {first[1][0]}"
        if counts[1] > _TOLERATED_WITHOUT_TAB * counts.total():
            raise Error(f"{problem}. Put a sentence, a tab and its translation on every line.")
        say_once(f"{problem}. Each is read as a pair with no translation.")
    if counts[2] > counts.total() / 2 and (wider := [first[w][0] for w in first if w > 2]):
        say_once(
            f"{text.name} mostly has two columns, but line {min(wider)} has more. Only the first "
            "two are read, so check that no sentence has a tab in it."
        )


def _not_a_table(text: TextFile, line: str) -> Error:
    lines = list(islice(filter(None, text.lines()), _SAMPLE_ROWS))
    fix = "Give the file of translations after it, or put a tab between the two sentences."
    for separator in ("|||", "|", ";", ","):
        if sum(separator in line for line in lines) > 0.9 * len(lines):
            fix = (
                f"If it is CSV or has {separator!r} between the sentences, save it with tabs "
                "instead. If it is one language, give the file of translations after it."
            )
            break
    return Error(f"{text.name} is the only file, but is not tab-separated: {line[:60]!r}. {fix}")


def _check_columns(text: TextFile, sample: list[list[str]]) -> None:
    """Refuse a table whose sentences come after ids, scores, addresses or language codes."""
    rows = sample[1:] or sample  # The first may be a header.
    with_sentences = []
    for number, column in enumerate(zip(*rows, strict=False), 1):
        values = {cell.strip() for cell in column}
        is_label = len(values) == 1 and len(rows) > 1 and values <= set(_HEADINGS)
        if not is_label and not all(map(_NOT_A_SENTENCE.fullmatch, values)):
            with_sentences.append(number)
    if len(with_sentences) > 1 and with_sentences[:2] != [1, 2]:
        first, second = with_sentences[:2]
        raise Error(
            f"The pair is read from the first two columns of {text.name}, but its sentences seem "
            f"to be in columns {first} and {second}: {[cell[:30] for cell in rows[0][:second]]}. "
            f"Keep the two that you want, for example with: cut -f{first},{second}"
        )


def _header_line(text: TextFile, row: Row) -> int | None:
    number, cells = row
    names = [re.findall(r"[^\W\d_]+", cell.lower()) for cell in cells[:2]]
    # Sentences such as "No." are made of the same words, but end as sentences do.
    is_sentence = any(re.search(r"[.!?]", cell) for cell in cells[:2])
    if is_sentence or cells[0].lower() == cells[1].lower():
        return None
    if not all(0 < len(words) <= 3 and set(words) <= set(_HEADINGS) for words in names):
        return None
    say_once(
        f"Line {number} of {text.name} is skipped as a header. "
        f"The source is {cells[0].strip()!r} and the target is {cells[1].strip()!r}."
    )
    return number
