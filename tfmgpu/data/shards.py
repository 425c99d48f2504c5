"""TFRecord shards under tensor2tensor's names, with an index that finds any record at once."""

import collections
import functools
import hashlib
import logging
import mmap
import os
import resource
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfmgpu.data.folder import DataFolder, FileVersion
from tfmgpu.errors import Error

_INDEX = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("size", "<u4")])
_INDEX_ENTRY = struct.Struct("<IQI")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # A record's length with its checksum; the data's checksum.
_SPARE_FILES = 1024


def split_file(name: str, split: str, ending: str) -> str:
    """Name a file that goes with a split's shards, so that their glob does not match it."""
    return f"{name}.{_label(split)}.{ending}"


def shard_names(name: str, split: str, shards: int) -> list[str]:
    """Name a split's shards as tensor2tensor does."""
    return [f"{name}-{_label(split)}-{number:05d}-of-{shards:05d}" for number in range(shards)]


def write_shards(
    records: Iterable[bytes], at_most: int, folder: Path, name: str, split: str, shards: int
) -> str:
    """Write `at_most` records or fewer, in order, over even shards. Returns their hash."""
    records = iter(records)
    digest = hashlib.sha256()
    with (folder / split_file(name, split, "index")).open("wb") as index:
        for number, shard in enumerate(shard_names(name, split, shards)):
            share = len(range(number, at_most, shards)) if number < shards - 1 else None
            offset = _HEADER_BYTES
            try:
                with tf.io.TFRecordWriter(os.fsencode(folder / shard)) as writer:
                    for record in islice(records, share):
                        writer.write(record)
                        digest.update(record)
                        index.write(_INDEX_ENTRY.pack(number, offset, len(record)))
                        offset += len(record) + _FOOTER_BYTES + _HEADER_BYTES
            except tf.errors.OpError as error:
                raise Error(
                    f"Cannot write the shard {folder / shard}: {error.message}. "
                    "Free some space, or choose another --data_dir."
                ) from error
    return digest.hexdigest()


def read_shard(path: Path) -> Iterator[bytes]:
    """Yield a shard's records, having checked their checksums."""
    try:
        # Unlike tf.data this reader starts no device, so we keep quiet that it is deprecated.
        level = tf.get_logger().level
        tf.get_logger().setLevel(logging.ERROR)
        try:
            records = tf.compat.v1.io.tf_record_iterator(os.fsencode(path))
        finally:
            tf.get_logger().setLevel(level)
        unread = path.stat().st_size
        for record in records:
            unread -= _HEADER_BYTES + len(record) + _FOOTER_BYTES
            yield record
    except tf.errors.OpError as error:
        raise _unreadable(path, f"{error.message:.100}") from error
    if unread:  # The reader takes half a record for the end.
        raise _unreadable(path, f"its last {unread:,} bytes are no whole record")


def _unreadable(path: Path, reason: str) -> Error:
    return Error(
        f"Cannot read the shard {path}: {reason}. It is cut short, damaged or compressed. "
        "Copy it again, or generate the data in an empty --data_dir."
    )


def index_shards(
    paths: Sequence[Path], folder: Path, name: str, split: str
) -> Iterator[tuple[Path, bytes]]:
    """Yield each record of existing shards after its path, while writing their index."""
    with (folder / split_file(name, split, "index")).open("wb") as index:
        for number, path in enumerate(paths):
            offset = _HEADER_BYTES
            for record in read_shard(path):
                index.write(_INDEX_ENTRY.pack(number, offset, len(record)))
                offset += len(record) + _FOOTER_BYTES + _HEADER_BYTES
                yield path, record


def checked_shards(folder: DataFolder, split: str) -> list[Path]:
    """Return a split's shards, or refuse them if a checksum is wrong."""
    if borrowed := folder.borrowed(split):
        for path in borrowed:
            _check_records(FileVersion.of(path))
        return borrowed
    count = folder.manifest()["summary"]["splits"][split]["shards"]
    return folder.files(shard_names(folder.name, split, count))


@functools.cache
def _check_records(shard: FileVersion) -> None:
    """Check another program's shard. The manifest has no checksum of it, but each record has."""
    collections.deque(read_shard(shard.path), maxlen=0)


class Records:
    """The records of one split, by their number.

    The files are mapped, not loaded: the system keeps in memory what it can spare, and a
    reader goes on undisturbed if the folder is generated anew.
    """

    def __init__(self, folder: DataFolder, split: str) -> None:
        paths = checked_shards(folder, split)
        _allow_open_files(2 * len(paths) + _SPARE_FILES)
        self._index = np.frombuffer(
            map_file(folder.file(split_file(folder.name, split, "index"))), _INDEX
        )
        self._shards = [map_file(path) for path in paths]

    def read(self, numbers: np.ndarray) -> list[bytes]:
        """Return the serialized records with these numbers."""
        return [
            self._shards[shard][offset : offset + size]
            for shard, offset, size in self._index[numbers].tolist()
        ]


def map_file(path: Path) -> mmap.mmap | bytes:
    """Return a file's bytes without reading them."""
    if not path.stat().st_size:
        return b""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _label(split: str) -> str:
    return "dev" if split == "eval" else split


def _allow_open_files(count: int) -> None:
    # Each mapping holds a descriptor, and the usual soft limit is only 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
