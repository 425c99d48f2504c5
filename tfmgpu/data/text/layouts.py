"""Which pairs go in which batch, and in which row of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfmgpu.data.share import Share
from tfmgpu.data.shuffle import mix, permute
from tfmgpu.data.text.examples import Ranking
from tfmgpu.data.text.packing import Packing, row_length
from tfmgpu.errors import require_int
from tfmgpu.hparams import HParams


class Layout(NamedTuple):
    """One batch, before its pairs are read."""

    numbers: np.ndarray  # Of the pairs, row after row.
    pairs_per_row: np.ndarray
    widths: tuple[int, int]  # Of the source rows and the target rows.

    def part(self, share: Share) -> "Layout":
        """Return the rows that `share` picks."""
        rows, starts = share(len(self.pairs_per_row)), np.cumsum([0, *self.pairs_per_row])
        numbers = self.numbers[starts[rows.start] : starts[rows.stop]]
        return Layout(numbers, self.pairs_per_row[rows.start : rows.stop], self.widths)


@dataclass(frozen=True)
class BatchSize:
    """What the hparams say of a batch. Sizes are in tokens, padding included."""

    per_device: int
    in_all: int  # 0 where it follows from the number of devices.
    replicas: int
    max_length: int
    packed: bool

    @classmethod
    def of(cls, hparams: HParams, replicas: int) -> "BatchSize":
        """Read and check the hparams."""
        in_all, max_length = hparams.get("global_batch_size", 0), hparams.get("max_length", 0)
        require_int("batch_size", hparams.batch_size)
        require_int("global_batch_size", in_all, minimum=0)
        require_int("max_length", max_length, minimum=0)
        require_int("num_replicas", replicas)
        packed = bool(hparams.get("pack_sequences", False))
        return cls(hparams.batch_size, in_all, replicas, max_length, packed)

    @property
    def widest_row(self) -> int:
        """The longest row that a batch has room for."""
        return min(self.per_device, self.in_all or self.per_device)

    @property
    def longest_pair(self) -> int:
        """The length of the longest pair to train on."""
        return min(self.widest_row, self.max_length or self.widest_row)

    def rows(self, width: int) -> int:
        """Return the number of rows of this width in a global training batch."""
        return self.in_all // width if self.in_all else self.per_device // width * self.replicas

    def evaluation_rows(self, width: int) -> int:
        """Like `rows`, but never more than the devices take in one pass, and at least one."""
        return max(1, self.widest_row // width * (1 if self.in_all else self.replicas))


class PackedBatches:
    """Training batches of one shape: an endless stream of packed rows, cut into equal parts."""

    def __init__(self, packing: Packing, size: BatchSize) -> None:
        self._packing = packing
        self.rows = size.rows(max(packing.widths))
        self.widths = packing.widths
        self.steps_per_epoch = packing.rows / self.rows

    def layout(self, step: int, seed: int, ranking: Ranking) -> Layout:
        """Return the batch of a step."""
        epochs, places = np.divmod(step * self.rows + np.arange(self.rows), self._packing.rows)
        keys = mix(seed, epochs)
        ranks, counts = self._packing.contents(permute(places, self._packing.rows, keys))
        return Layout(ranking.numbers(ranks, np.repeat(keys, counts)), counts, self.widths)


class _Bucket(NamedTuple):
    first_rank: int
    pairs: int
    rows: int
    widths: tuple[int, int]


class BucketedBatches:
    """Training batches of one pair a row, each of pairs that are about equally long."""

    def __init__(self, classes: np.ndarray, size: BatchSize) -> None:
        ends = np.cumsum(classes[:, 2])
        starts, longer = ends - classes[:, 2], classes[:, :2].max(axis=1)
        self._buckets: list[_Bucket] = []
        end = int(ends[-1])
        # From the longest down, each bucket tops up its last batch with shorter pairs, so that
        # rare lengths make no tiny batches.
        while end:
            bound = _bucket_bound(int(longer[np.searchsorted(ends, end)]))
            rows = _round_rows(size, min(bound, size.longest_pair))
            shorter = next(n for n in range(bound - 1, -1, -1) if _bucket_bound(n) < bound)
            own = end - int(starts[np.searchsorted(longer, shorter, side="right")])
            start = max(0, end - -(-own // rows) * rows)
            source, target = classes[(ends > start) & (starts < end), :2].max(axis=0).tolist()
            self._buckets.append(_Bucket(start, end - start, rows, (source, target)))
            end = start
        self._first_batches = np.cumsum([0, *(-(-b.pairs // b.rows) for b in self._buckets)])
        self.steps_per_epoch = int(self._first_batches[-1])
        self.widths = max(self._buckets[0].widths), max(self._buckets[0].widths)

    def layout(self, step: int, seed: int, ranking: Ranking) -> Layout:
        """Return the batch of a step."""
        epoch, place = divmod(step, self.steps_per_epoch)
        key = mix(seed, epoch)
        batch = int(permute(place, self.steps_per_epoch, key)[0])
        number = int(np.searchsorted(self._first_batches, batch, side="right")) - 1
        bucket = self._buckets[number]
        first = (batch - self._first_batches[number]) * bucket.rows
        places = np.arange(first, min(first + bucket.rows, bucket.pairs))
        ranks = bucket.first_rank + permute(places, bucket.pairs, mix(key, -1, number))
        return Layout(ranking.numbers(ranks, key), np.ones(len(ranks), np.int64), bucket.widths)


def evaluation_layouts(lengths: np.ndarray, size: BatchSize) -> list[Layout]:
    """Put every pair in a batch, in order. Pairs too long to train on get wider rows."""
    return list((_packed_in_order if size.packed else _padded_in_order)(lengths, size))


def _packed_in_order(lengths: np.ndarray, size: BatchSize) -> Iterator[Layout]:
    longer = lengths.max(axis=1, initial=0)
    usual = min(
        row_length(int(longer[longer <= size.longest_pair].max(initial=1))), size.widest_row
    )
    first, width, counts = 0, usual, list[int]()
    source_room = target_room = 0
    for number, (source, target) in enumerate(lengths.tolist()):
        if source > source_room or target > target_room:
            needed = usual if max(source, target) <= usual else row_length(max(source, target))
            if counts and (needed != width or len(counts) == size.evaluation_rows(width)):
                yield Layout(np.arange(first, number), np.array(counts), (width, width))
                first, counts = number, []
            width = source_room = target_room = needed
            counts.append(0)
        counts[-1] += 1
        source_room, target_room = source_room - source, target_room - target
    if counts:
        yield Layout(np.arange(first, len(lengths)), np.array(counts), (width, width))


def _padded_in_order(lengths: np.ndarray, size: BatchSize) -> Iterator[Layout]:
    bounds = [_bucket_bound(length) for length in lengths.max(axis=1, initial=0).tolist()]
    first = 0
    while first < len(bounds):
        end, width = first + 1, bounds[first]
        while end < len(bounds) and end - first < size.evaluation_rows(max(width, bounds[end])):
            end, width = end + 1, max(width, bounds[end])
        yield Layout(np.arange(first, end), np.ones(end - first, np.int64), (width, width))
        first = end


def _bucket_bound(length: int) -> int:
    """Round up to 1, ..., 8, 10, 12, 14, 16, 20, ...: few shapes to compile, little padding."""
    step = _last_of_three_bits(length)
    return -(-length // step) * step


def _round_rows(size: BatchSize, width: int) -> int:
    # Rounding to three bits gives twice the rows for twice the tokens, so that the batches
    # stay the same when a batch_size is split over 2, 4 or 8 devices.
    rows = (size.in_all or size.per_device) // width
    return (rows - rows % _last_of_three_bits(rows)) * (1 if size.in_all else size.replicas)


def _last_of_three_bits(number: int) -> int:
    return 1 << max(0, number.bit_length() - 3)
