"""One problem's files in a data folder, and the manifest that lists them."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from tfmgpu.errors import Error
from tfmgpu.files import PathLike, make_folder, read_json, write_json
from tfmgpu.log import log

FORMAT_VERSION = 1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DataFolder:
    """The files of the problem `name` in `path`, which other problems and files may share."""

    sides = (0, 1)  # Of stored pairs: the one to read as the input, and as the target.

    def __init__(self, path: PathLike, name: str, keep: bool = False) -> None:
        self._keep = keep
        self.path = Path(path).expanduser().absolute()
        self.name = name
        self._manifest_path = self.path / f"{name}.manifest.json"
        self._manifest: dict[str, Any] = {}

    def exists(self) -> bool:
        """Say whether the data has been generated to the end."""
        return "summary" in self._stored()

    def manifest(self) -> dict[str, Any]:
        """Return the description of the generated data."""
        if "summary" not in self._manifest:
            self._manifest = self._stored()
        if "summary" not in self._manifest:
            raise Error(
                f"{self.path} holds no data for the problem {self.name}. Run `tfmgpu datagen` "
                "or the problem's generate_data, or give the right --data_dir."
            )
        return self._manifest

    def file(self, name: str) -> Path:
        """Return the path of a generated file, after a quick check that it is whole."""
        path = self.path / name
        if not path.is_file() or path.stat().st_size != self.manifest()["files"][name]["bytes"]:
            raise Error(f"{path} is missing or damaged. Run `tfmgpu datagen` to write it again.")
        return path

    def written(self) -> list[str]:
        """Return the names of the files that we wrote, even if that was broken off."""
        return list(self._stored().get("files", {}))

    def borrowed(self, split: str) -> list[Path] | None:
        """Return a split's shards if another program wrote them, checked as `file` does."""
        if not (borrowed := self.manifest().get("borrowed")):
            return None
        home = self.path / borrowed["folder"]
        for name, size in borrowed["shards"][split].items():
            if not (home / name).is_file() or (home / name).stat().st_size != size:
                raise Error(f"The shard {home / name} is missing or has changed. Restore it.")
        return [home / name for name in borrowed["shards"][split]]

    def is_current(self, fingerprint: str) -> bool:
        """Say whether the data was made from what `fingerprint` stands for, and is intact."""
        manifest = self._stored()
        if "summary" not in manifest:
            return False
        if manifest["fingerprint"] != fingerprint:
            if self._keep:
                raise Error(
                    f"The corpus or its settings have changed since the data in {self.path} was "
                    "made, and a run may depend on it. Undo that, or choose another --data_dir. To "
                    "fine-tune on new data, train in a new --output_dir with --init_from."
                )
            log.info("The corpus or its settings have changed, so the data is generated again.")
            return False
        for name, expected in manifest["files"].items():
            path = self.path / name
            if not path.is_file() or _describe(path) != expected:
                log.warning("%s is missing or damaged, so the data is generated again.", path)
                return False
        borrowed = manifest.get("borrowed", {"shards": {}})
        names = (name for shards in borrowed["shards"].values() for name in shards)
        return all((self.path / borrowed["folder"] / name).is_file() for name in names)

    @contextmanager
    def locked(self) -> Iterator[Path]:
        """Keep other processes from generating this problem here. Yields a place for scratch."""
        if not os.access(make_folder(self.path), os.W_OK):
            yield Path(tempfile.gettempdir())  # A read-only folder serves while it is up to date.
            return
        lock = filelock.FileLock(self.path / f".{self.name}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Waiting for another process that is generating data in %s.", self.path)
            lock.acquire()
        try:
            yield self.path
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise Error(
                f"Cannot write the data in {self.path}: {error.strerror}. "
                "Free some space, or choose another --data_dir."
            ) from error
        finally:
            lock.release()

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield an empty folder to write the new files in. Call it under the lock."""
        path = self.path / f".{self.name}.staging"
        shutil.rmtree(path, ignore_errors=True)  # What a killed process left.
        make_folder(path)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, staging: Path, fingerprint: str, **content: Any) -> None:
        """Put the staged files in place of the old ones, with `content` in the manifest."""
        old = self._stored().get("files", {})
        new = {path.name: _describe(path, sync=True) for path in sorted(staging.iterdir())}
        for name in sorted(new.keys() - old.keys()):
            if os.path.lexists(self.path / name):
                raise Error(
                    f"{self.path / name} is in the way, and tfmgpu did not write it. "
                    "Move it, or choose another --data_dir."
                )
        # A manifest without a summary tells readers that there is no data, and tells the
        # next run, should this one be killed now, which files it may replace.
        write_json(self._manifest_path, {"files": old | new}, FORMAT_VERSION)
        for name in old.keys() - new.keys():
            (self.path / Path(name).name).unlink(missing_ok=True)
        for name in new:
            (staging / name).replace(self.path / name)
        self._manifest = {"fingerprint": fingerprint, **content, "files": new}
        write_json(self._manifest_path, self._manifest, FORMAT_VERSION)

    def _stored(self) -> dict[str, Any]:
        if not self._manifest_path.is_file():
            return {}
        return read_json(self._manifest_path, FORMAT_VERSION)


def _describe(path: Path, sync: bool = False) -> dict[str, Any]:
    with path.open("rb") as file:
        if sync:
            os.fsync(file.fileno())
        digest = hashlib.file_digest(file, "sha256")
    return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}
