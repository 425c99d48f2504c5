"""The bytes of a file or stream, in chunks of bounded size, decompressed by content."""

import bz2
import difflib
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from tfmgpu.errors import Error
from tfmgpu.files import PathLike

Chunks = Iterator[bytes]
CHUNK_BYTES = 2**18
_HEAD_BYTES = 512


class _Gunzip:
    """zlib's decompressor with the interface that bz2's and lzma's share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(output) < max_length
        return output


_COMPRESSIONS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b", _Gunzip),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMADecompressor),
}
_UNPACK = "Unpack it and name the files inside."
_SAVE = "Save it as text: a workbook as tab-delimited or Unicode text."
_NOT_TEXT = {
    rb"PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/|word/|mimetype)": (
        f"a workbook or an office document. {_SAVE}"
    ),
    rb"\xd0\xcf\x11\xe0": f"a workbook or an office document. {_SAVE}",
    rb"PK\x03\x04|PK\x05\x06": f"a zip archive. {_UNPACK}",
    rb".{257}ustar(\x0000|  \x00)": f"a tar archive. {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7z or rar archive. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Run unzstd on it; gz, bz2 and xz are read as is.",
    rb"%PDF-\d": "a PDF document. Export its text.",
    rb"PAR1\x15": "a Parquet table. Export it as tab-separated text.",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data.",
}


@contextmanager
def rereadable(path: PathLike) -> Iterator[Callable[[], Chunks]]:
    """Yield a function that reads `path` from its start each time, even if it is a pipe."""
    with _open(path) as file:
        if Path(path).expanduser().is_file():
            yield partial(_from_start, file)
            return
        if not file.peek(1):
            raise Error(f"Nothing came from {path}. A pipe can be read only once: use a file.")
        with tempfile.TemporaryFile() as copy:
            yield lambda: chain(_from_start(copy), _copying(file, copy))


def _open(path: PathLike) -> Any:
    try:
        return Path(path).expanduser().open("rb")
    except FileNotFoundError as error:
        raise Error(f"{path} does not exist. {_nearest_files(Path(path))}") from error
    except IsADirectoryError as error:
        raise Error(f"{path} is a folder. Name a text file inside it.") from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path and rights.") from error


def _nearest_files(path: Path) -> str:
    names = [neighbour.name for neighbour in path.expanduser().parent.glob("*")]
    if nearest := difflib.get_close_matches(path.name, names, cutoff=0.75):
        return f"Did you mean {' or '.join(str(path.with_name(name)) for name in nearest)}?"
    return "Check the path" + ("." if path.is_absolute() else f", which starts from {Path.cwd()}.")


def _from_start(file: IO[bytes]) -> Chunks:
    position = 0  # Kept here, so that passes over one file do not disturb each other.
    file.seek(position)
    while chunk := file.read(CHUNK_BYTES):
        yield chunk
        position = file.seek(position + len(chunk))


def _copying(pipe: IO[bytes], copy: IO[bytes]) -> Chunks:
    # Copied as it is read, so that an endless source of bad data is still refused at once.
    while chunk := pipe.read(CHUNK_BYTES):
        copy.write(chunk)
        yield chunk


def as_they_arrive(stream: IO[bytes]) -> Chunks:
    """Yield whatever a stream has, without waiting for a buffer to fill."""
    return iter(partial(getattr(stream, "read1", stream.read), CHUNK_BYTES), b"")


def peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    """Return the first bytes and all the chunks, never waiting beyond the first line."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _HEAD_BYTES or b"\n" in chunk:
            break
    return head, chain([head], chunks)


def unpacked(chunks: Chunks, name: str) -> Chunks:
    """Undo gzip, bzip2 or xz, and refuse archives and documents by what they are."""
    head, chunks = peek(chunks)
    for kind, (magic, decompressor) in _COMPRESSIONS.items():
        if re.match(magic, head):
            head, chunks = peek(_decompressed(chunks, decompressor, kind, name))
            break
    for magic, what in _NOT_TEXT.items():
        if re.match(magic, head, re.DOTALL):
            raise Error(f"{name} is not plain text: it is {what}")
    return chunks


def _decompressed(chunks: Chunks, new: Callable[[], Any], kind: str, name: str) -> Chunks:
    # The standard bz2 and lzma files take a damaged second member for the end of the data.
    member: Any = None
    for data in chunks:
        while data or (member and not member.needs_input):
            if member is None:
                data = data.lstrip(b"\0")  # Members may be padded.
                if not data:
                    break
                member = new()
            try:
                output, data = member.decompress(data, CHUNK_BYTES), b""
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise Error(
                    f"{name} is a damaged {kind} file ({error}). Download or copy it again."
                ) from error
            if member.eof:
                member, data = None, member.unused_data
            if output:
                yield output
    if member:
        raise Error(f"{name} is a {kind} file that is cut short. Download or copy it again.")
