"""The options of periodic averaging."""

import dataclasses
import math
import numbers
from collections.abc import Callable

from tfmgpu.errors import Error, require_int


@dataclasses.dataclass
class LocalSGDSettings:
    """The arguments of `PeriodicAveragingStrategy`, which describes them.

    Attributes:
        is_auto: Whether the frequency is measured. `averaging_frequency` then holds the latest.
        round_up: Turns the smallest frequency that would do into the one to use.
    """

    averaging_frequency: int | str
    warmup_steps: int
    average_optimizer_state: bool
    outer_learning_rate: float
    outer_momentum: float
    report_score_after_averaging: bool

    def __post_init__(self) -> None:
        self.round_up: Callable[[int], int] = int
        self.is_auto = self.averaging_frequency == "auto"
        if not self.is_auto:
            require_int('averaging_frequency, unless "auto",', self.averaging_frequency)
        require_int("warmup_steps", self.warmup_steps, minimum=0)
        rate, momentum = self.outer_learning_rate, self.outer_momentum
        if not (isinstance(rate, numbers.Real) and 0 < rate < math.inf):
            raise Error(f"outer_learning_rate must be above 0, got {rate!r}.")
        if not (isinstance(momentum, numbers.Real) and 0 <= momentum < 1):
            raise Error(f"outer_momentum must be at least 0 and below 1, got {momentum!r}.")
        self.outer_learning_rate, self.outer_momentum = float(rate), float(momentum)
