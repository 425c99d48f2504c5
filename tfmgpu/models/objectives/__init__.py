"""What training a model means for each kind of problem."""

import importlib

from tfmgpu.errors import unknown_name
from tfmgpu.models.objectives.base import Course, Objective

__all__ = ["Course", "Objective", "objective_for"]
_KINDS = ("text", "series", "images")


def objective_for(kind: str) -> Objective:
    """Return the objective for a `Problem.kind`."""
    if kind not in _KINDS:
        raise unknown_name("kind of problem", kind, _KINDS)
    return importlib.import_module(f"{__name__}.{kind}").OBJECTIVE
