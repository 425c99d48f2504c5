"""Unpacking tar and zip archives, into one folder and nowhere else."""

import filecmp
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from tfmgpu.data.chunks import CHUNK_BYTES
from tfmgpu.data.download import locked
from tfmgpu.errors import Error
from tfmgpu.files import PathLike, explaining_os_errors, make_folder
from tfmgpu.log import log

_Member = tuple[str, Callable[[], IO[bytes] | None]]
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
_NAMES_SHOWN = 8


def unpack(
    archive: PathLike, folder: PathLike, patterns: Sequence[str] | None = None
) -> list[Path]:
    """Write an archive's files in `folder`, and return their paths.

    Files appear only once the whole archive has been read. No file is replaced, and no link
    is made: a link in a tar archive becomes a copy of the member that it names.

    Args:
        archive: A zip file, or a tar file that may be compressed.
        folder: Is created if it is missing.
        patterns: Globs for the files to take, each of which must match one. By default, all.
    """
    archive, folder = Path(archive).expanduser(), make_folder(folder)
    if not archive.is_file():
        raise Error(f"The archive {archive} does not exist. Put it there, or check the path.")
    log.info(f"Unpacking {archive}.")
    with explaining_os_errors(), _staging(folder, archive) as staging:
        try:
            staged = _stage(archive, staging, patterns)
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # The disk's fault, not the archive's.
                raise
            reason = str(error).partition("\n")[0].rstrip(":")
            raise Error(
                f"{archive} is damaged, cut short, or no tar or zip archive ({reason}). "
                "Delete it, and download or copy it again."
            ) from error
        places = {folder / name: path for name, path in staged.items()}
        for place, path in places.items():
            if place.exists() and not filecmp.cmp(place, path, shallow=False):
                raise Error(
                    f"{place} is not the file of that name in {archive}. Move it away, or "
                    "choose another --tmp_dir."
                )
        for place, path in places.items():
            if not place.exists():
                make_folder(place.parent)
                shutil.move(path, place)
    return list(places)


@contextmanager
def _staging(folder: Path, archive: Path) -> Iterator[Path]:
    path = folder / f".{archive.name}.unpacking"
    with locked(folder / archive.name):
        shutil.rmtree(path, ignore_errors=True)  # What a killed process left.
        try:
            yield make_folder(path)
        finally:
            shutil.rmtree(path, ignore_errors=True)


def _stage(archive: Path, staging: Path, patterns: Sequence[str] | None) -> dict[str, Path]:
    """Copy the wanted members to files that are named by number, not by the archive."""
    staged = {}
    shown: list[str] = []
    for number, (stored_name, open_member) in enumerate(_members(archive)):
        name = PurePosixPath(stored_name)
        if name.is_absolute() or ".." in name.parts:
            raise Error(
                f"{archive} holds {stored_name!r}, which would land outside the folder, so "
                "nothing was unpacked. Get the files from a source that you trust."
            )
        shown = [*shown, str(name)][: _NAMES_SHOWN + 1]
        wanted = patterns is None or any(_matches(str(name), pattern) for pattern in patterns)
        if wanted and (member := open_member()):
            staged[str(name)] = path = staging / str(number)
            with member, path.open("wb") as file:
                shutil.copyfileobj(member, file, CHUNK_BYTES)
    for pattern in patterns or ():
        if not any(_matches(name, pattern) for name in staged):
            listing = ", ".join(shown[:_NAMES_SHOWN]) + (", ..." if shown[_NAMES_SHOWN:] else "")
            raise Error(
                f"{archive} has no file {pattern}; it holds {listing or 'nothing'}. "
                "Check the name, or delete the archive if it is the wrong one."
            )
    return staged


def _matches(name: str, pattern: str) -> bool:
    parts, globs = PurePosixPath(name).parts, PurePosixPath(pattern).parts
    return len(parts) == len(globs) and all(map(fnmatchcase, parts, globs))


def _members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not (entry.is_dir() or stat.S_ISLNK(entry.external_attr >> 16)):
                    yield entry.filename.replace("\\", "/"), partial(_open_zipped, zipped, entry)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() or member.issym() or member.islnk():
                yield member.name, partial(_open_tarred, tar, member)
        while tar.fileobj.read(CHUNK_BYTES):  # The checksum of compressed data is at its end.
            pass


def _open_zipped(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return zipped.open(entry)
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise Error(
            f"Cannot unpack {entry.filename} from {zipped.filename}: {error}. Unpack it yourself."
        ) from error


def _open_tarred(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes] | None:
    try:
        return tar.extractfile(member)
    except (KeyError, RecursionError):  # A link to nothing in the archive.
        return None
