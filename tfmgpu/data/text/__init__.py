"""Text: readers, vocabularies, data generation and batches."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmgpu.data.text.batches import evaluation_batches

__all__ = ["evaluation_batches"]


def __getattr__(name: str) -> Any:
    if name == "evaluation_batches":  # On first use, since it imports TensorFlow.
        from tfmgpu.data.text.batches import evaluation_batches

        return evaluation_batches
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
