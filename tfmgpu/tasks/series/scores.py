"""A model's forecast errors, beside those of the naive forecast: the last value, repeated."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_FEWEST_PERIODS, _MOST_PERIODS = 3, 20
_LEAST_GAIN = 0.01


def score(
    results: Iterable[Sequence[np.ndarray]], names: Sequence[str], units: np.ndarray, horizon: int
) -> dict[str, Any]:
    """Return the scores over all targets, and under "targets" those of each.

    Args:
        results: `(x, y, sample_weight, forecast)` for the windows in the order of time.
        names: The targets.
        units: For each target, what its standardised errors are multiplied by.
        horizon: The rows that a window predicts.
    """
    sums = np.concatenate([_sums(result, units) for result in results], axis=1)
    each = {
        name: _summarise(sums[..., n], horizon)
        for n, name in enumerate(names)
        if sums[0, :, n].any()
    }
    return {**_summarise(sums.sum(axis=-1), horizon), "examples": sums.shape[1], "targets": each}


def verdict(scores: dict[str, Any]) -> str:
    """Say in words how the model compares with the naive forecast."""
    mse, baseline = scores["mse"], scores["baseline_mse"]
    naive = "the naive forecast, which repeats the last value"
    if not baseline:
        return f"The model is no better than {naive} and is exact here."
    change = f"Its squared error is {abs(mse / baseline - 1):.1%}"
    if scores["beats_baseline"]:
        return f"The model is better than {naive}. {change} lower."
    detail = "higher" if mse >= baseline else "lower, which may well be chance"
    return (
        f"The model is no better than {naive}. {change} {detail}. "
        "That is usual for share prices, and for whatever moves like a random walk."
    )


def _sums(result: Sequence[np.ndarray], units: np.ndarray) -> np.ndarray:
    """Return the count and the four errors, each [windows, targets] and summed over the horizon."""
    x, y, weights, forecast = result
    error, naive = ((guess - y) * units for guess in (forecast, x[:, -1:, : y.shape[-1]]))
    terms = np.stack([np.ones_like(error), error**2, abs(error), naive**2, abs(naive)])
    return (terms * weights).sum(axis=2)


def _summarise(sums: np.ndarray, horizon: int) -> dict[str, Any]:
    count, squared, _, naive_squared, _ = sums
    means = map(float, sums[1:].sum(axis=1) / count.sum())
    scores = dict(zip(("mse", "mae", "baseline_mse", "baseline_mae"), means, strict=True))
    is_lower = scores["mse"] < (1 - _LEAST_GAIN) * scores["baseline_mse"]
    return scores | {"beats_baseline": is_lower and _is_steady(naive_squared - squared, horizon)}


def _is_steady(gains: np.ndarray, horizon: int) -> bool:
    """Say whether the windows' mean gain stands out from its spread over time.

    Neighbouring windows overlap and err alike, so periods of several horizons are compared.
    """
    periods = min(max(len(gains) // (2 * horizon), _FEWEST_PERIODS), _MOST_PERIODS, len(gains))
    if periods < 2:
        return False
    means = np.array([period.mean() for period in np.array_split(gains, periods)])
    threshold = 2 + 4 / (periods - 1)  # Near Student's t at 97.5%.
    return bool(means.mean() > threshold * means.std(ddof=1) / np.sqrt(periods))
