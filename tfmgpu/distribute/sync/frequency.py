"""Choosing an averaging frequency from measured times."""

import math

COMMUNICATION_SHARE = 0.1
TIMED_STEPS = 5
_SLOW_SECONDS = 0.25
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


class Timings:
    """The times from which "auto" chooses. The link's are measured first, and then some steps'.

    Attributes:
        exchange: Seconds for an exchange of gradients between the groups.
        averaging: Seconds for an averaging.
        steps: Seconds that each step so far would have taken synchronously.
    """

    def __init__(self, exchange: float, averaging: float) -> None:
        self.exchange, self.averaging = exchange, averaging
        self.steps: list[float] = []

    @property
    def is_link_slow(self) -> bool:
        """Whether steps are better timed without the exchange."""
        return self.exchange > _SLOW_SECONDS

    def announcement(self, chosen: int, step: float) -> str:
        return (
            f"Chose averaging_frequency={chosen}: a synchronous step takes {step * 1e3:.1f} ms, "
            f"its exchange {self.exchange * 1e3:.1f} ms, and an averaging "
            f"{self.averaging * 1e3:.1f} ms."
        )
