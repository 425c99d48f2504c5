"""Encoded sentence pairs on disk: the shards, and an index of them by length.

Pairs with the same two lengths form a class. Batches are planned over classes and only then
filled with pairs, so planning costs no more for a large corpus than for a small one.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfmgpu.data.folder import DataFolder
from tfmgpu.data.shards import Records, map_file, split_file, write_shards
from tfmgpu.data.shuffle import mix, permute
from tfmgpu.data.text.vocabulary import EOS_ID

EncodedPair = tuple[Sequence[int], Sequence[int]]
_NUMBER = np.dtype("<u4")
_CHUNK = 1 << 16
_READ_AT_ONCE = 1024
_LENGTHS = struct.Struct("<II")
pack_lengths = _LENGTHS.pack


def write_examples(
    pairs: Iterable[EncodedPair], at_most: int, folder: Path, name: str, split: str, shards: int
) -> tuple[dict[str, int], str]:
    """Write a split's pairs of ids. Returns their totals, and a hash of them."""

    def records() -> Iterator[bytes]:
        example = tf.train.Example()
        inputs, targets = (example.features.feature[k].int64_list for k in ("inputs", "targets"))
        with (folder / split_file(name, split, "lengths")).open("wb") as lengths:
            for source, target in pairs:
                inputs.value[:], targets.value[:] = source, target
                lengths.write(pack_lengths(len(source), len(target)))
                yield example.SerializeToString(deterministic=True)

    digest = write_shards(records(), at_most, folder, name, split, shards)
    return index_lengths(folder, name, split), digest


def index_lengths(folder: Path, name: str, split: str) -> dict[str, int]:
    """Return the totals of a split's file of lengths. For training, list the classes too."""
    path = folder / split_file(name, split, "lengths")
    classes: Counter[tuple[int, int]] = Counter()
    with path.open("rb") as lengths:
        while chunk := lengths.read(_LENGTHS.size * _CHUNK):
            classes.update(_LENGTHS.iter_unpack(chunk))
    if split == "train":
        table = sorted(((*key, n) for key, n in classes.items()), key=lambda c: (max(c[:2]), c))
        np.array(table, _NUMBER).tofile(folder / split_file(name, split, "classes"))
        _sort_by_class(path, table, folder / split_file(name, split, "members"))
    return {
        "examples": classes.total(),
        "input_tokens": sum(source * count for (source, _), count in classes.items()),
        "target_tokens": sum(target * count for (_, target), count in classes.items()),
    }


def _sort_by_class(lengths_path: Path, classes: list[tuple[int, int, int]], path: Path) -> None:
    """List the examples' numbers class by class: a counting sort, from disk to disk."""
    next_place, total = {}, 0
    for source, target, count in classes:
        next_place[source + (target << 32)] = total
        total += count
    with lengths_path.open("rb") as lengths, path.open("wb", buffering=0) as members:
        for start in range(0, total, _CHUNK):
            keys = np.frombuffer(lengths.read(8 * _CHUNK), "<u8")
            order = np.argsort(keys, kind="stable")
            found, firsts = np.unique(keys[order], return_index=True)
            for key, numbers in zip(found.tolist(), np.split(order, firsts[1:]), strict=True):
                members.seek(next_place[key] * _NUMBER.itemsize)
                members.write((start + numbers).astype(_NUMBER).tobytes())
                next_place[key] += len(numbers)


def read_lengths(folder: DataFolder, split: str) -> np.ndarray:
    """Return the source and target length of each example."""
    return _read_numbers(folder, split, "lengths").reshape(-1, 2)[:, folder.sides]


def read_classes(folder: DataFolder) -> np.ndarray:
    """Return the source length, target length and size of each training class, shortest first."""
    classes = _stored_classes(folder)
    # Copying a side makes one class of all that agree in that side's length.
    firsts = np.flatnonzero(np.diff(classes[:, :2], axis=0, prepend=-1).any(axis=1))
    return np.column_stack([classes[firsts, :2], np.add.reduceat(classes[:, 2], firsts)])


def _stored_classes(folder: DataFolder) -> np.ndarray:
    """Return each stored class's lengths as they are read, its size, and its first member."""
    stored = _read_numbers(folder, "train", "classes").reshape(-1, 3).astype(np.int64)
    lengths, sizes = stored[:, folder.sides], stored[:, 2]
    order = np.lexsort((lengths[:, 1], lengths[:, 0], lengths.max(axis=1)))
    return np.column_stack([lengths, sizes, np.cumsum(sizes) - sizes])[order]


class Examples:
    """The pairs of one split, by their number."""

    def __init__(self, folder: DataFolder, split: str) -> None:
        self._records = Records(folder, split)
        self._count = folder.manifest()["summary"]["splits"][split]["examples"]
        self._keys = [("inputs", "targets")[side] for side in folder.sides]
        self._may_lack_eos = "borrowed" in folder.manifest()

    def read(self, numbers: np.ndarray) -> list[EncodedPair]:
        """Return the ids of these pairs, each side with its EOS."""
        parse, (source, target) = tf.train.Example.FromString, self._keys
        features = [parse(record).features.feature for record in self._records.read(numbers)]
        pairs = [(f[source].int64_list.value, f[target].int64_list.value) for f in features]
        return [(_ended(s), _ended(t)) for s, t in pairs] if self._may_lack_eos else pairs

    def __iter__(self) -> Iterator[EncodedPair]:
        for start in range(0, self._count, _READ_AT_ONCE):
            yield from self.read(np.arange(start, min(start + _READ_AT_ONCE, self._count)))


def _ended(ids: Sequence[int]) -> Sequence[int]:
    return ids if ids and ids[-1] == EOS_ID else [*ids, EOS_ID]


class Ranking:
    """The training pairs from shortest to longest, each class in a new order every epoch."""

    def __init__(self, folder: DataFolder) -> None:
        self._sizes = read_classes(folder)[:, 2]
        self._starts = np.cumsum(self._sizes) - self._sizes
        stored_sizes, first_members = _stored_classes(folder)[:, 2:].T
        self._stored_starts = np.cumsum(stored_sizes) - stored_sizes
        self._shifts = first_members - self._stored_starts
        self._members = _read_numbers(folder, "train", "members")

    def numbers(self, ranks: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the examples at these ranks, in the epochs that `keys` stand for."""
        classes = np.searchsorted(self._starts, ranks, side="right") - 1
        starts = self._starts[classes]
        places = starts + permute(ranks - starts, self._sizes[classes], mix(keys, classes))
        stored = np.searchsorted(self._stored_starts, places, side="right") - 1
        return self._members[places + self._shifts[stored]]


def _read_numbers(folder: DataFolder, split: str, ending: str) -> np.ndarray:
    return np.frombuffer(map_file(folder.file(split_file(folder.name, split, ending))), _NUMBER)
