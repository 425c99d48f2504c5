"""Downloads that show progress, resume, and take their name only when they are whole."""

import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
from rich import filesize, progress
from rich.console import Console

from tfmgpu.errors import Error
from tfmgpu.files import PathLike, explaining_os_errors, make_folder
from tfmgpu.log import log
from tfmgpu.version import __version__

_CHUNK_BYTES = 1 << 18
_TIMEOUT_SECONDS = 30
_FRUITLESS_TRIES = 3  # In a row; a try that brings new bytes is not counted.
_PAUSE_SECONDS = 1.0
_LOG_SECONDS = 10.0
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


class _Interrupted(Exception):
    """The transfer broke off, and is worth another try."""


class _Refused(Exception):
    """The file cannot be had from there."""


def is_url(location: object) -> bool:
    """Say whether `download` can fetch this."""
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def file_name(url: str) -> str:
    """Return the name that a download gets by default: the last part of the URL's path."""
    if not is_url(url):
        return url.rpartition("/")[2]
    path, _, query = url.partition("#")[0].partition("?")
    is_a_path = "/" in query and "&" not in query  # As in OPUS's download.php?f=Books/en-it.zip.
    return (query if is_a_path else path).rpartition("/")[2]


def download(
    url: str, folder: PathLike, filename: str | None = None, *, sha256: str | None = None
) -> Path:
    """Return the path of the file in `folder`, having fetched it unless it is there.

    Args:
        url: An http or https address.
        folder: Is created if it is missing.
        filename: By default, the last part of the URL's path.
        sha256: What a fetched file's hash must be. A file that is there already is trusted.
    """
    path = Path(folder).expanduser().absolute() / (filename or file_name(url))
    if path.is_file():
        return path
    if not is_url(url):
        raise Error(f"{path} does not exist, and {url!r} is no http or https URL. Put it there.")
    if path.is_dir():
        raise Error(f"Cannot save {url} as {path}, which is a folder. Give the URL of a file.")
    make_folder(path.parent)
    with explaining_os_errors(), locked(path):
        if not path.is_file():
            try:
                _fetch(url, path, sha256)
            except (_Refused, _Interrupted) as error:
                raise Error(
                    f"Cannot download {url}: {error}. Try again, or fetch the file some other "
                    f"way and save it as {path}."
                ) from error
    return path


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from fetching or unpacking `path` at the same time."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another process that is busy with %s.", path.name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _fetch(url: str, path: Path, sha256: str | None) -> None:
    part = _Part(path, url)
    log.info(f"{'Resuming the download of' if part.size else 'Downloading'} {url} to {path}.")
    most, failures = part.size, 0
    with _progress(path.name) as show:
        while True:
            try:
                _transfer(url, part, show)
                break
            except _Interrupted:
                failures = 0 if part.size > most else failures + 1
                most = max(most, part.size)
                if failures == _FRUITLESS_TRIES:
                    raise
                time.sleep(failures * _PAUSE_SECONDS)
    try:
        _check(part.path, path.name, sha256)
        part.path.replace(path)
    except _Refused:
        part.discard()
        raise
    part.discard()
    log.info(f"Downloaded {path.name}: {filesize.decimal(path.stat().st_size)}.")


class _Part:
    """The bytes that have come so far, with a note of which version of which file they are."""

    def __init__(self, final: Path, url: str) -> None:
        self.path = final.with_name(f".{final.name}.part")
        self._note, self._url = final.with_name(f".{final.name}.source"), url
        noted = self._note.read_text("utf-8", "replace") if self._note.exists() else ""
        source, _, self.version = noted.partition("\n")
        if source != url:
            self.discard()

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def begin(self, version: str) -> None:
        self.path.write_bytes(b"")
        self._note.write_text(f"{self._url}\n{version}", "utf-8")
        self.version = version

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)


def _transfer(url: str, part: _Part, show: Callable[[int, int | None], None]) -> None:
    with _request(url, part) as response:
        # Whatever the server says about the file tells its versions apart.
        tags = [response.headers.get(name, "") for name in ("ETag", "Last-Modified")]
        if response.status == http.HTTPStatus.PARTIAL_CONTENT:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            total = int(span[2]) if span else None
            if not span or int(span[1]) != part.size or part.version != str([total, *tags]):
                part.discard()
                raise _Interrupted("the file changed on the server")
        else:
            total = response.length
            part.begin(str([total, *tags]))
        with part.path.open("ab") as file:
            while chunk := _read(response):
                file.write(chunk)
                show(file.tell(), total)
    if total is not None and part.size != total:
        raise _Interrupted(f"the connection closed after {part.size:,} of {total:,} bytes")


def _request(url: str, part: _Part) -> http.client.HTTPResponse:
    headers = {"User-Agent": f"tfmgpu/{__version__}"}
    if part.size:
        headers["Range"] = f"bytes={part.size}-"
    try:
        address = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(address, headers=headers)
        return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()
        answer = f"the server answered {error.code} {error.reason}"
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.discard()
        elif error.code < http.HTTPStatus.INTERNAL_SERVER_ERROR:
            raise _Refused(answer) from error
        raise _Interrupted(answer) from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        # With nothing fetched there is most likely no network, and no point in waiting.
        failure = _Interrupted if part.size else _Refused
        raise failure(getattr(error, "reason", error)) from error


def _read(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read1(_CHUNK_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise _Interrupted(f"the connection broke off ({error})") from error


def _check(path: Path, name: str, sha256: str | None) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if _WEB_PAGE.match(file.read(512)) and not name.endswith((".html", ".htm")):
            raise _Refused("the server sent a web page in place of the file")
        file.seek(0)
        if sha256 and (found := hashlib.file_digest(file, "sha256").hexdigest()) != sha256.lower():
            raise _Refused(f"its SHA-256 is {found}, not {sha256}")


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function of the bytes done and in all: a bar on a terminal, lines in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = progress.BarColumn, progress.DownloadColumn, progress.TimeRemainingColumn
        with progress.Progress(
            *(column() for column in columns), console=console, redirect_stdout=False
        ) as bar:
            task = bar.add_task(name, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    shown_at = time.monotonic()

    def show(done: int, total: int | None) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LOG_SECONDS:
            shown_at = time.monotonic()
            whole = f" of {filesize.decimal(total)} ({done / total:.0%})" if total else ""
            log.info(f"{name}: {filesize.decimal(done)}{whole}")

    yield show
