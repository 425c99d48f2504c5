"""The `tfmgpu` logger: notices for the user, shown on standard error by default."""

import contextlib
import logging
import sys
from collections.abc import Iterator


class _DefaultHandler(logging.Handler):
    """Prints notices, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up for each record: progress bars and notebooks replace sys.stderr.
        if not (log.propagate and logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("tfmgpu")
log.setLevel(logging.INFO)
log.addHandler(_DefaultHandler())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide all but errors."""
    level = log.level
    log.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        log.setLevel(level)
