"""Finds the encoding of text from its bytes, and says so or refuses when it cannot be sure.

Unicode is recognised, and so is Western text in Latin-1 or Windows-1252. Any other code
page has to be named, because a wrong guess garbles text without any error.
"""

import codecs
import re
from itertools import chain

from tfmgpu.data.chunks import Chunks, peek
from tfmgpu.errors import Error

WESTERN = "cp1252"  # Has every printable character of Latin-1 at the same place.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_ASCII = bytes(range(128))
_STRAY_BYTES = re.compile(r"[\udc80-\udcff]+")
# Accented letters, punctuation and the byte-order mark, which no Western text has by chance.
_SURELY_UTF8 = re.compile(rb"\xc3[\x80-\xbf]|\xc2[\xa0-\xbf]|\xe2[\x80-\x82].|\xef\xbb\xbf")
# What other code pages look like when they are read as the Western one.
_NOT_WESTERN = re.compile(
    r"""(?=[^\x00-\x7f])(?:
        [À-ÿ]{4,} | (?<![a-zA-Z])[À-ÿ]{3}(?![a-zA-Z])   # Cyrillic, Greek, Arabic, Hebrew
      | [\ufffdýþðÝÞÐšž¤ƒˆ˜] | õ(?!e)                   # Central European, Turkish, Baltic
      | (?<=[a-zß-ÿ])[À-ÖØ-ÞŠŽŒŸ‚] | [ŠŽ](?!\w)         # Macintosh and DOS
      | (?<=[a-zA-Z])[¡-¬®-³µ¶¸-º¼-¿×÷†‡‰•™„](?=[a-zß-ÿ])  # A sign inside a word
      | [¢¥¦¨¬¯±³¶¸¹¼½¾](?=[a-zß-ÿ]{2})                 # or at its start
    )""",
    re.VERBOSE,
)
_TOLERATED = 0.03  # Of the characters beyond ASCII: foreign names and slips.
_SAMPLE_BYTES = 2**16


def checked(encoding: str | None) -> str | None:
    """Return Python's name for an encoding that the user gave."""
    if encoding is None:
        return None
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError, UnicodeError) as error:
        raise Error(
            f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252, cp1251 or gb18030."
        ) from error


def _is_wide(encoding: str | None) -> bool:
    return encoding is not None and "\n".encode(encoding) != b"\n"


def ascii_compatible(chunks: Chunks, name: str, encoding: str | None) -> Chunks:
    """Drop a byte-order mark and turn UTF-16 and UTF-32 into UTF-8, so that b"\\n" ends lines."""
    head, chunks = peek(chunks)
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    found = _MARKS.get(mark) or _unmarked_wide_encoding(head)
    if not found and _is_wide(encoding) and (b"\0" in head or not _begins_as_utf8(head)):
        found = encoding
    first = next(chunks)[len(mark) :]
    if not _is_wide(found):
        yield first
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(str(found))()
    line = 1
    try:
        for chunk in chain([first], chunks):
            text = decoder.decode(chunk)
            line += text.count("\n")
            yield text.encode()
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(str(found), "replace").count("\n")
        raise Error(
            f"{name} begins as {found}, but line {line} is not valid in it. The file is cut "
            "short, damaged or joined from files in different encodings. Save it again as UTF-8."
        ) from error


def _start_of(head: bytes, encoding: str) -> str | None:
    """Decode bytes that may end within a character; None if they are not text."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head[:_SAMPLE_BYTES])
    except UnicodeError:
        return None
    return None if _CONTROL.search(text) else text


def _begins_as_utf8(head: bytes) -> bool:
    return _start_of(head, "utf-8") is not None


def _unmarked_wide_encoding(head: bytes) -> str | None:
    head = head[:_SAMPLE_BYTES]
    zeros = head.count(0) / max(len(head), 1)
    if not zeros or (zeros < 0.25 and _begins_as_utf8(head.replace(b"\0", b""))):
        return None
    scores = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = _start_of(head, encoding)
        # Any bytes make some Chinese in UTF-16, but not with spaces or line ends in it.
        if text and (zeros > 0.05 or 2 * text.count("\n") >= head.count(b"\n") > 0):
            scores[encoding] = (text.count("\n") + text.count(" "), sum(map(str.isascii, text)))
    return max(scores, key=scores.__getitem__, default=None)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _excerpt(line: bytes, encoding: str) -> str:
    """The part of a line around its first byte that is not UTF-8."""
    stray = _STRAY_BYTES.search(line.decode(errors="surrogateescape"))
    start = line.rfind(b" ", 0, max(stray.start() - 15, 0)) + 1 if stray else 0
    return repr(line[start : start + 240].decode(encoding, "replace").strip()[:60])


class Decoder:
    """Gathers evidence from blocks of whole lines, then decodes by it.

    A file is all studied before any of it is decoded. A stream is studied block by block.
    """

    def __init__(self, name: str, encoding: str | None) -> None:
        self._name = name
        self._given = None if _is_wide(encoding) else encoding
        self._utf8_lines = self._other_lines = 0  # Of those beyond ASCII.
        self._surely_utf8 = False
        self._first_other = 0  # A line number.
        self._sample: list[bytes] = []
        self._sample_bytes = 0
        self._high_bytes = self._odd_characters = 0
        self._latin9 = False

    def study(self, block: bytes, first_line: int) -> None:
        """Take note of a block whose first line has the number `first_line`."""
        if block.isascii():
            return
        lines = block.split(b"\n")
        if _is_utf8(block):
            self._utf8_lines += len(lines) - sum(map(bytes.isascii, lines))
            self._surely_utf8 = self._surely_utf8 or bool(_SURELY_UTF8.search(block))
            return
        others = []
        for number, line in enumerate(lines, first_line):
            if line.isascii():
                continue
            if _is_utf8(line):
                self._utf8_lines += 1
                self._surely_utf8 = self._surely_utf8 or bool(_SURELY_UTF8.search(line))
            else:
                self._first_other = self._first_other or number
                others.append(line)
        self._study_others(others)

    def _study_others(self, lines: list[bytes]) -> None:
        self._other_lines += len(lines)
        joined = b"\n".join(lines)
        if self._sample_bytes < _SAMPLE_BYTES:
            self._sample += lines
            self._sample_bytes += len(joined)
        self._surely_utf8 = self._surely_utf8 or _has_utf8_in_it(joined)
        if self._given is None:
            text = joined.decode(WESTERN, "replace")
            self._high_bytes += len(joined.translate(None, _ASCII))
            self._odd_characters += sum(map(len, _NOT_WESTERN.findall(text)))
            self._latin9 |= "½u" in text  # French "œu" in ISO-8859-15.

    @property
    def _mixed(self) -> bool:
        # Short lines in Asian encodings are now and then valid UTF-8 by chance.
        western = self._given in (None, WESTERN, "iso8859-1", "iso8859-15")
        return self._utf8_lines >= self._other_lines or (western and self._surely_utf8)

    def conclude(self) -> str | None:
        """Refuse text whose encoding is in doubt, and return a notice if one was inferred."""
        if not self._other_lines or self._given:
            return None
        where = f"{self._name} is not UTF-8 in line {self._first_other}"
        looks_western = self._odd_characters <= _TOLERATED * self._high_bytes and not self._latin9
        if self._utf8_lines >= self._other_lines or (self._surely_utf8 and looks_western):
            raise Error(
                f"{where} ({_excerpt(self._sample[0], 'utf-8')}), though it is elsewhere. It is "
                "damaged or joined from files in different encodings. Mend it, or say how to read "
                f"the parts that are not UTF-8, such as --encoding={WESTERN}."
            )
        if not looks_western:
            raise Error(
                f"{where}, and its encoding is in doubt. Save it as UTF-8, or name the encoding: "
                f"{'; '.join(self._readings())}."
            )
        return (
            f"{where}, so it is read as Latin-1 (Windows-1252): "
            f"{_excerpt(self._sample[0], WESTERN)}. If that is wrong, give --encoding."
        )

    def _readings(self) -> list[str]:
        import charset_normalizer

        guesses = charset_normalizer.from_bytes(b"\n".join(self._sample))
        names = [guess.encoding for guess in guesses if not _is_wide(guess.encoding)][:3]
        names = [*(["iso8859_15"] if self._latin9 else names), WESTERN]
        return [
            f"--encoding={name} gives {_excerpt(self._sample[0], name)}"
            for name in dict.fromkeys(names)
        ]

    def decode(self, block: bytes, first_line: int) -> str:
        """Decode a block that has been studied."""
        if not self._other_lines:
            # Some encodings, such as ISO-2022-JP, hide in ASCII behind escape codes.
            escaped = self._given and not self._utf8_lines and b"\x1b" in block
            return self._strictly(block, first_line, self._given if escaped else "utf-8")
        if not self._mixed:
            return self._strictly(block, first_line, self._given)
        lines = enumerate(block.split(b"\n"), first_line)
        return "\n".join(self._decode_mixed(line, number) for number, line in lines)

    def _decode_mixed(self, line: bytes, number: int) -> str:
        if not (_is_utf8(line) or _has_utf8_in_it(line)):
            return self._strictly(line, number, self._given)
        return _STRAY_BYTES.sub(
            lambda stray: self._strictly(
                stray[0].encode(errors="surrogateescape"), number, self._given
            ),
            line.decode(errors="surrogateescape"),
        )

    def _strictly(self, data: bytes, first_line: int, encoding: str | None) -> str:
        try:
            return data.decode(encoding or WESTERN)
        except UnicodeDecodeError as error:
            line = first_line + data.count(b"\n", 0, error.start)
            raise Error(
                f"{self._name} has the byte {data[error.start]:#x} in line {line}, which is not "
                f"valid in {encoding or WESTERN}. Mend the line, or name another --encoding "
                "(latin-1 accepts every byte)."
            ) from error


def _has_utf8_in_it(line: bytes) -> bool:
    """Whether bytes that are not valid UTF-8 are partly so, and not by chance."""
    text = line.decode(errors="surrogateescape")
    strays = sum(map(len, _STRAY_BYTES.findall(text)))
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return beyond_ascii > 2 * strays or bool(_SURELY_UTF8.search(line))
