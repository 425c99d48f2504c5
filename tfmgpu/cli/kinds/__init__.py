"""What the commands read and print for each kind of problem.

Each module has `predict(options, output)`, `evaluate(options, test)`, `scores(result)` and
`data(summary)`.
"""

import importlib
from typing import Any


def of(kind: str) -> Any:
    """Return the module for a `Problem.kind`."""
    return importlib.import_module(f"{__name__}.{kind}")
