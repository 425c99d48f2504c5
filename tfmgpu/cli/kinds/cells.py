"""Users' names as cells of a command's output."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(name: str) -> str:
    """Spell out control characters, and the bytes of a file name that are not UTF-8."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
