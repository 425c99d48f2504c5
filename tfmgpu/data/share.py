"""The part of each training batch that one worker of a cluster prepares."""

from collections.abc import Callable

Share = Callable[[int], range]
"""Given the number of rows in a global batch, returns the consecutive ones to prepare."""

WHOLE: Share = range
