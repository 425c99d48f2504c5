"""The libraries of the extra `export`."""

import importlib
from typing import Any

from tfmgpu.errors import Error


def require(module: str) -> Any:
    """Import a module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"This export needs {module}, which cannot be imported ({error}). "
            'In a clone of tfmgpu, run: pip install ".[export]"'
        ) from error
