"""The constants of `layers.modalities` and `utils.metrics`, which problems only pass around."""

from tfmgpu.t2t.imports import OWN_PROBLEM, NotProvided

__all__ = ["Metrics", "ModalityType", "SymbolModality"]


class _Metrics:
    def __getattr__(self, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name.lower()


class _Modalities:
    SYMBOL = "symbol"

    def __getattr__(self, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        raise NotProvided(f"tfmgpu has no modality {name}. {OWN_PROBLEM}")


Metrics, ModalityType, SymbolModality = _Metrics(), _Modalities(), _Modalities.SYMBOL
