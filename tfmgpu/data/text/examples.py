"""Encoded sentence pairs on disk: the shards, and an index of them by length.

Pairs with the same two lengths form a class. Batches are planned over classes and only then
filled with pairs, so planning costs no more for a large corpus than for a small one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfmgpu.data.folder import DataFolder
from tfmgpu.data.shards import Records, map_file, split_file, write_shards
from tfmgpu.data.shuffle import mix, permute

EncodedPair = tuple[Sequence[int], Sequence[int]]
_NUMBER = np.dtype("<u4")
_CHUNK = 1 << 16


def write_examples(
    pairs: Iterable[EncodedPair], at_most: int, folder: Path, name: str, split: str, shards: int
) -> tuple[dict[str, int], str]:
    """Write a split's pairs of ids. Returns their totals, and a hash of them."""
    classes: Counter[tuple[int, int]] = Counter()
    lengths_path = folder / split_file(name, split, "lengths")

    def records() -> Iterator[bytes]:
        example = tf.train.Example()
        inputs, targets = (example.features.feature[k].int64_list for k in ("inputs", "targets"))
        with lengths_path.open("wb") as lengths:
            for source, target in pairs:
                inputs.value[:], targets.value[:] = source, target
                classes[len(source), len(target)] += 1
                lengths.write(len(source).to_bytes(4, "little") + len(target).to_bytes(4, "little"))
                yield example.SerializeToString(deterministic=True)

    digest = write_shards(records(), at_most, folder, name, split, shards)
    if split == "train":
        table = sorted(((*key, n) for key, n in classes.items()), key=lambda c: (max(c[:2]), c))
        np.array(table, _NUMBER).tofile(folder / split_file(name, split, "classes"))
        _sort_by_class(lengths_path, table, folder / split_file(name, split, "members"))
    totals = {
        "examples": classes.total(),
        "input_tokens": sum(source * count for (source, _), count in classes.items()),
        "target_tokens": sum(target * count for (_, target), count in classes.items()),
    }
    return totals, digest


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
    return _read_numbers(folder, split, "lengths").reshape(-1, 2)


def read_classes(folder: DataFolder) -> np.ndarray:
    """Return the source length, target length and size of each training class, shortest first."""
    return _read_numbers(folder, "train", "classes").reshape(-1, 3).astype(np.int64)


class Examples:
    """The pairs of one split, by their number."""

    def __init__(self, folder: DataFolder, split: str) -> None:
        shards = folder.manifest()["summary"]["splits"][split]["shards"]
        self._records = Records(folder, split, shards)

    def read(self, numbers: np.ndarray) -> list[EncodedPair]:
        """Return the ids of these pairs, each side with its EOS."""
        parse = tf.train.Example.FromString
        features = [parse(record).features.feature for record in self._records.read(numbers)]
        return [(f["inputs"].int64_list.value, f["targets"].int64_list.value) for f in features]


class Ranking:
    """The training pairs from shortest to longest, each class in a new order every epoch."""

    def __init__(self, folder: DataFolder) -> None:
        self._sizes = read_classes(folder)[:, 2]
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._members = _read_numbers(folder, "train", "members")

    def numbers(self, ranks: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the examples at these ranks, in the epochs that `keys` stand for."""
        classes = np.searchsorted(self._starts, ranks, side="right") - 1
        starts = self._starts[classes]
        places = permute(ranks - starts, self._sizes[classes], mix(keys, classes))
        return self._members[starts + places]


def _read_numbers(folder: DataFolder, split: str, ending: str) -> np.ndarray:
    return np.frombuffer(map_file(folder.file(split_file(folder.name, split, ending))), _NUMBER)
