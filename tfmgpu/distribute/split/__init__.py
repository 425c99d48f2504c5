"""Model parallelism, and the estimate of memory that it is planned with."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    # On first use, because the step that the strategy builds on imports this package.
    if name == "LayerSplitStrategy":
        return importlib.import_module(f"{__name__}.strategy").LayerSplitStrategy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
