"""The one exception for mistakes that a user can correct, and helpers that word it."""

import difflib
from collections.abc import Iterable

from tfmgpu.terminal import printable


class Error(Exception):
    """A mistake that the user can correct. The message names the cause and the fix."""

    def __str__(self) -> str:
        # A KeyError would put the message in quotes.
        message = Exception.__str__(self) if isinstance(self, KeyError) else super().__str__()
        return printable(message)


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> Error:
    """Return the error for a `name` that is not among `choices`, with the nearest ones."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(str(name).lower(), known)
    if nearest:
        return Error(f"Unknown {kind} {name!r}. Did you mean {' or '.join(nearest)}?")
    return Error(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")


def require_int(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise Error(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
