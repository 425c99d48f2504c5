"""The lines of a text file or stream, however it was compressed and encoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import IO

from tfmgpu.data import chunks as sources
from tfmgpu.data.chunks import Chunks
from tfmgpu.data.encoding import Decoder, ascii_compatible, checked
from tfmgpu.errors import Error
from tfmgpu.files import PathLike
from tfmgpu.log import log

MAX_LINE_BYTES = 2**20
_MARK = "\ufeff"
_DOS_END_OF_FILE = b"\x1a"


def read_lines(
    path: PathLike,
    encoding: str | None = None,
    *,
    max_line_bytes: int | None = MAX_LINE_BYTES,
    truncate: bool = False,
) -> Iterator[str]:
    """Yield every line of a file, blank ones included, without its line end.

    The whole file is checked before the first line is yielded.

    Args:
        path: A file or pipe, which may be compressed with gzip, bzip2 or xz.
        encoding: How to read text that is not Unicode.
        max_line_bytes: The longest line allowed, or None for any that fits in memory.
        truncate: Cut a longer line short, with a notice, rather than refuse the file.
    """
    with open_text(path, encoding, max_line_bytes, truncate) as text:
        yield from text.lines()


def lines_from_stream(
    binary_stream: IO[bytes],
    name: str,
    encoding: str | None = None,
    *,
    max_line_bytes: int | None = MAX_LINE_BYTES,
    truncate: bool = False,
) -> Iterator[str]:
    """Like `read_lines`, but yield each line as soon as it has arrived.

    The encoding is judged on what has come so far. `name` is for messages.
    """
    encoding = checked(encoding)
    decoder = Decoder(name, encoding)
    cutter = _LineCutter(name, encoding, max_line_bytes, truncate)
    noticed = False
    for first_line, block in cutter.blocks(sources.as_they_arrive(binary_stream)):
        decoder.study(block, first_line)
        if (notice := decoder.conclude()) and not noticed:
            noticed = True
            log.warning(notice)
        yield from _split(decoder.decode(block, first_line))


@cache
def say_once(notice: str | None) -> None:
    """Log a notice about a file, which may be read many times over."""
    if notice:
        log.warning(notice)


class TextFile:
    """A file that has been checked and counted, and can be read any number of times."""

    def __init__(self, read: Callable[[], Chunks], cutter: "_LineCutter") -> None:
        self.name = cutter.name
        self.line_count = 0
        self.last_filled_line = 0  # Only blank lines follow it.
        self._blocks = lambda: cutter.blocks(read())
        self._decoder = Decoder(cutter.name, cutter.encoding)
        lone_returns = 0
        for first_line, block in self._blocks():
            self._decoder.study(block, first_line)
            if b"\r" in block:
                lone_returns += block.count(b"\r", 0, -1) - block.count(b"\r\n")
            self.line_count = first_line + block.count(b"\n")
            text = block.decode(errors="replace").replace(_MARK, "")
            if filled := len(text.rstrip()):
                self.last_filled_line = self.line_count - text.count("\n", filled)
        if lone_returns >= 2 * self.line_count > 0:
            raise _carriage_returns(self.name)
        say_once(self._decoder.conclude())

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(self._batches())

    def _batches(self) -> Iterator[list[str]]:
        count = 0
        for first_line, block in self._blocks():
            lines = _split(self._decoder.decode(block, first_line))
            count += len(lines)
            if count > self.line_count:
                break
            yield lines
        if count != self.line_count:
            raise Error(f"{self.name} changed while it was read. Run again once it is complete.")


@contextmanager
def open_text(
    path: PathLike,
    encoding: str | None = None,
    max_line_bytes: int | None = MAX_LINE_BYTES,
    truncate: bool = False,
) -> Iterator[TextFile]:
    """Open and check a text file. The arguments are those of `read_lines`."""
    cutter = _LineCutter(str(path), checked(encoding), max_line_bytes, truncate)
    with sources.rereadable(path) as read:
        yield TextFile(read, cutter)


def check_text(read: Callable[[], Chunks], name: str, encoding: str | None) -> TextFile:
    """Do what `open_text` does, for a file that `chunks.rereadable` has opened."""
    return TextFile(read, _LineCutter(name, checked(encoding), MAX_LINE_BYTES, truncate=False))


def _split(text: str) -> list[str]:
    if _MARK in text:  # `cat` and `paste` leave the marks of the files that they join.
        text = text.lstrip(_MARK).replace(f"\n{_MARK}", "\n").replace(f"\t{_MARK}", "\t")
    lines = text.split("\n")
    return [line.rstrip("\r") for line in lines] if "\r" in text else lines


def _carriage_returns(name: str) -> Error:
    return Error(
        f"{name} ends its lines with carriage returns alone, and only a line feed ends a line. "
        "Save it with Unix or Windows line ends, or convert it with: tr '\\r' '\\n'"
    )


@dataclass
class _LineCutter:
    """Cuts bytes at line ends. Working on blocks of many lines is what makes reading fast."""

    name: str
    encoding: str | None
    limit: int | None
    truncate: bool
    _last_reported: int = 0

    def blocks(self, raw: Chunks) -> Iterator[tuple[int, bytes]]:
        """Yield whole lines, without the last line feed, after the number of the first."""
        number, unfinished = 1, bytearray()
        for chunk in ascii_compatible(sources.unpacked(raw, self.name), self.name, self.encoding):
            if (zero := chunk.find(0)) >= 0:
                raise self._binary(number + chunk.count(b"\n", 0, zero))
            lines, line_feed, rest = chunk.rpartition(b"\n")
            if line_feed:
                block = self._within_limit(b"".join((unfinished, lines)), number)
                yield number, block
                number += block.count(b"\n") + 1
                unfinished.clear()
            unfinished += rest
            if self.limit is not None and len(unfinished) > self.limit + 2:
                self._overlong(unfinished, number)
                del unfinished[self.limit + 2 :]  # Still too long, so that it is cut later.
        if last := bytes(unfinished).removesuffix(_DOS_END_OF_FILE):
            if number == 1 and b"\r" in last.strip():
                raise _carriage_returns(self.name)
            yield number, self._within_limit(last, number)

    def _within_limit(self, block: bytes, first_line: int) -> bytes:
        if self.limit is None or len(block) <= self.limit:
            return block
        lines = block.split(b"\n")
        for index, line in enumerate(lines):
            if len(line.removesuffix(b"\r")) > self.limit:
                self._overlong(line, first_line + index)
                lines[index] = _shortened(line, self.limit)
        return b"\n".join(lines)

    def _overlong(self, line: bytes | bytearray, number: int) -> None:
        if number == 1 and line.count(b"\r") > 2:
            raise _carriage_returns(self.name)
        problem = f"Line {number} of {self.name} is longer than {self.limit:,} bytes"
        if not self.truncate:
            raise Error(f"{problem}, the limit. Put one sentence on each line.")
        if number > self._last_reported:
            self._last_reported = number
            log.warning(f"{problem}. Only its start is read.")

    def _binary(self, line: int) -> Error:
        return Error(
            f"{self.name} is not text: line {line} has a zero byte. It is a binary file, or is "
            "damaged, or has UTF-16 in it. Name a text file, or save this one again as UTF-8."
        )


def _shortened(line: bytes, limit: int) -> bytes:
    """Cut a line at a space near the limit, or else between two UTF-8 characters."""
    end = line.rfind(b" ", max(limit - 100, 1), limit + 1)
    if end < 0:
        end = limit
        while end > max(limit - 3, 0) and 0x80 <= line[end] < 0xC0:
            end -= 1
    return line[:end]
