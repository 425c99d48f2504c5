"""The kinds of problem. Importing this package registers the built-in ones.

The parts that a task is made of load on first use, as most of them import TensorFlow.
"""

import importlib
from typing import Any

from tfmgpu.tasks import images, series, text  # noqa: F401

_HOMES = {
    "Task": "tasks.task",
    "Objective": "models.objective",
    "Recipe": "models.common_hparams",
    "TrainingLength": "models.objective",
    "Run": "training.run",
    "TrainerPlugin": "training.plugin",
    "Reporter": "training.reporter",
    "Score": "training.reporter",
    "Section": "training.reporter",
    "Commands": "cli.task_commands",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfmgpu.{_HOMES[name]}"), name)
