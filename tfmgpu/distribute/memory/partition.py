"""Cutting a row of units into stages whose memory is even."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from tfmgpu.distribute.memory import lifetimes
from tfmgpu.distribute.memory.profile import Unit

KINDS = ("weights", "gradients", "slots", "activations")
_WORTH_A_CUT = 1.1  # A nested model stays whole unless cutting it gains this much.


@dataclasses.dataclass(frozen=True)
class Costs:
    """What a device needs to train some units."""

    micro_batches: int = 1
    recompute: bool = False

    def of_stage(self, units: Sequence[Unit]) -> np.ndarray:
        """Return the bytes of each of `KINDS`."""
        return self.of_prefixes(_table(units))[-1]

    def peak_activations(self, units: Sequence[Unit]) -> int:
        """Return a stage's activations from the lifetime of each, copies from others included."""
        if self.recompute:  # The trace does not show those lifetimes.
            return int(self.of_stage(units)[-1])
        last_uses = lifetimes.joined(unit.last_uses or {} for unit in units)
        kept = lifetimes.kept_bytes(last_uses)
        return kept + (lifetimes.peak_bytes(last_uses) - kept) // self.micro_batches

    def of_prefixes(self, table: np.ndarray) -> np.ndarray:
        """Return the bytes of each of `KINDS` for the first 0, 1, 2, ... rows of `table`.

        The activations are a sum over units, which is quick enough to try every cut.
        """
        table = np.vstack([np.zeros(table.shape[1]), table])
        weights, gradients, slots, kept, passed_on, _ = np.cumsum(table, axis=0).T
        *_, most_kept, _, in_use = np.maximum.accumulate(table, axis=0).T
        if self.recompute:
            count = np.maximum(np.arange(len(table)), 1)
            length = segment_length(count)
            in_use = in_use + np.maximum(kept * length / count, most_kept)
            kept = passed_on / length
        return np.stack([weights, gradients, slots, kept + in_use / self.micro_batches], axis=1)


def segment_length(layers: np.ndarray | int) -> np.ndarray:
    """Return how many layers to recompute at a time; the square root needs the least memory."""
    return np.maximum(np.round(np.sqrt(layers)), 1).astype(int)


def loads(
    units: Sequence[Unit], devices: Sequence[str], capacity: Mapping[str, int], costs: Costs
) -> np.ndarray:
    """Return the fraction of each device's capacity in use, if unit i is on `devices[i]`."""
    stages = by_device(units, devices)
    return np.array([costs.of_stage(stages.get(d, [])).sum() / capacity[d] for d in capacity])


def by_device(units: Sequence[Unit], devices: Sequence[str]) -> dict[str, list[Unit]]:
    """Return the units on each device that has any."""
    stages: dict[str, list[Unit]] = {}
    for unit, device in zip(units, devices, strict=True):
        stages.setdefault(device, []).append(unit)
    return stages


def partition(units: Sequence[Unit], capacity: Mapping[str, int], costs: Costs) -> list[str]:
    """Return each unit's device: consecutive stages, around those that the user has placed."""
    fixed: dict[Unit, str] = {}
    for before, unit in itertools.pairwise([None, *units]):
        if unit and unit.pinned_to:
            fixed[unit] = unit.pinned_to
        elif unit and before in fixed and not unit.has_weights:
            fixed[unit] = fixed[before]
    free = [unit for unit in units if unit not in fixed]
    taken = loads(list(fixed), list(fixed.values()), capacity, costs)
    depths = [0, *itertools.starmap(_shared_depth, itertools.pairwise(free)), 0][: len(free) + 1]

    table, needs = _table(free), np.full((len(free) + 1, len(free) + 1), np.inf)
    for start in range(len(free) + 1):
        needs[start, start:] = costs.of_prefixes(table[start:]).sum(axis=1)
    weighted = np.cumsum([0, *(unit.has_weights for unit in free)])
    if weighted[-1] >= len(capacity) and not fixed:  # Then no device need be without weights.
        needs[weighted[:, None] == weighted] = np.inf

    plans = []
    for depth in range(max(depths) + 1):
        allowed = np.where(np.array(depths) <= depth, needs, np.inf)
        stages = [
            allowed / size + load for size, load in zip(capacity.values(), taken, strict=True)
        ]
        peak, _ = _cheapest_cuts(stages, np.maximum)
        # Among the plans with the lowest peak, the most even one.
        squares = [
            np.where(stage <= peak, stage**2 * size, np.inf)
            for stage, size in zip(stages, capacity.values(), strict=True)
        ]
        plans.append((peak, _cheapest_cuts(squares, np.add)[1]))
    cuts = next(cuts for peak, cuts in plans if peak <= _WORTH_A_CUT * plans[-1][0])
    for device, (start, end) in zip(capacity, itertools.pairwise(cuts), strict=True):
        fixed |= dict.fromkeys(free[start:end], device)
    return [fixed[unit] for unit in units]


def _cheapest_cuts(stages: list[np.ndarray], combine: np.ufunc) -> tuple[float, list[int]]:
    """Return the least cost and its cuts; `stages[d][i, j]` is that of units i:j on device d."""
    best = np.where(np.arange(len(stages[0])) == 0, 0, np.inf)
    starts = []
    for stage in stages:
        totals = combine(best[:, None], stage)
        # The last of equals, which leaves the last devices idle and not the first.
        starts.append(len(best) - 1 - totals[::-1].argmin(axis=0))
        best = totals.min(axis=0)
    cuts = [len(best) - 1]
    for start in reversed(starts):
        cuts.insert(0, int(start[cuts[0]]))
    return float(best[-1]), cuts


def _shared_depth(first: Unit, second: Unit) -> int:
    """Return through how many nested models a cut between two units goes."""
    return len(set(first.containers) & set(second.containers))


def _table(units: Sequence[Unit]) -> np.ndarray:
    rows = [(u.weights, u.gradients, u.slots, u.kept, u.passed_on, u.working) for u in units]
    return np.array(rows, float).reshape(-1, 6)
