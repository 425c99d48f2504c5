"""Choosing an averaging frequency from measured times."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfmgpu.distribute.exchange import Exchange
from tfmgpu.distribute.tf_internals import copies

COMMUNICATION_SHARE = 0.1
TIMED_RUNS = 5
_NEGLIGIBLE_SECONDS = 1e-3  # Less than this is lost in the noise of launching a step.


def choose_frequency(step: float, gradient_exchange: float, averaging: float) -> int:
    """Return the smallest frequency that keeps communication under its share of the time.

    Args:
        step: Seconds for a synchronous step, its exchange included.
        gradient_exchange: Seconds for that exchange, which frequency 1 pays in every step.
        averaging: Seconds for an averaging, which a higher frequency pays once a round.
    """
    if gradient_exchange < max(COMMUNICATION_SHARE * step, _NEGLIGIBLE_SECONDS):
        return 1
    compute = max(step - gradient_exchange, COMMUNICATION_SHARE * step)
    return max(2, math.floor(averaging / compute * (1 / COMMUNICATION_SHARE - 1)) + 1)


def announcement(chosen: int, step: float, gradient_exchange: float, averaging: float) -> str:
    """Return the notice for a choice, and the times that it was made from."""
    return (
        f"Chose averaging_frequency={chosen}: a synchronous step takes {step * 1e3:.1f} ms, its "
        f"exchange {gradient_exchange * 1e3:.1f} ms, and an averaging {averaging * 1e3:.1f} ms."
    )


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the function's result, and the seconds until all devices had finished."""
    start = time.perf_counter()
    result = function()
    tf.test.experimental.sync_devices()
    return result, time.perf_counter() - start


def time_exchange(exchange: Exchange, variables: Sequence[Any], compress: bool) -> float:
    """Return the seconds that summing these variables over the devices takes. They stay as is."""
    replicas = range(len(exchange.devices))

    def read() -> dict[int, list[tf.Tensor]]:
        values = {}
        for replica in replicas:
            with tf.device(exchange.devices[replica]):
                values[replica] = [copies(variable)[replica].read_value() for variable in variables]
        return values

    def fastest(function: Callable[[], Any]) -> float:
        graph = tf.function(function, autograph=False).get_concrete_function()
        return min(timed(graph)[1] for _ in range(TIMED_RUNS))

    if not variables:
        return 0.0
    return max(
        0.0, fastest(lambda: exchange.sum(read(), replicas, compress=compress)) - fastest(read)
    )
