"""Writing files so that a crash never leaves half of one, and versioned JSON."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tfmgpu.errors import Error

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name to write to, which becomes `path` if the block succeeds."""
    path = Path(path)
    # The name keeps its ending, because Keras and NumPy choose formats by it.
    temporary = path.with_name(f".tmp-{os.getpid()}-{path.name}")
    try:
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Delete what `replacing` left in a process that was killed. The caller holds a lock."""
    for file in folder.glob(".tmp-[0-9]*-*"):
        if file.is_file():
            file.unlink()


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turn a full disk or a forbidden folder into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            fix = "What was saved before is whole. Make room and run the command again."
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            fix = "Change its permissions, or choose another place."
        else:
            raise
        raise Error(
            f"Cannot use {error.filename or 'the disk'}: {error.strerror}. {fix}"
        ) from error


def make_folder(path: PathLike) -> Path:
    """Create a folder and its parents if they are missing."""
    path = Path(path).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot make the folder {path}: {error.strerror}. Choose another place."
        ) from error
    return path


def write_json(path: PathLike, content: dict[str, Any], format_version: int) -> None:
    """Write a JSON object that carries its format version."""
    text = json.dumps({"format_version": format_version, **content}, indent=2, ensure_ascii=False)
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: PathLike, format_version: int) -> dict[str, Any]:
    """Read what `write_json` wrote, refusing a format newer than `format_version`."""
    try:
        content = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        found = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(
            f"{path} is damaged or was not written by tfmgpu. Restore it, or use another folder."
        ) from error
    check_format(path, found, format_version)
    return content


def check_format(path: PathLike, found: int, newest_known: int) -> None:
    """Refuse a file from a later release rather than misread it."""
    if found > newest_known:
        raise Error(
            f"{path} has format version {found}, and this tfmgpu reads up to {newest_known}. "
            "Upgrade tfmgpu."
        )
