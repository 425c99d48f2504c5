"""What `--decode_hparams` may set."""

from typing import Any

from tfmgpu.errors import Error, unknown_name
from tfmgpu.hparams import HParams
from tfmgpu.models import common_hparams
from tfmgpu.models.search import LENGTH_PENALTIES

_SEARCH: common_hparams.Table = {
    "beam_size": (4, "Hypotheses kept for each sentence; 1 is greedy."),
    "alpha": (0.6, "Strength of the length penalty; more favours longer output."),
    "length_penalty": ("smoothed", "What alpha raises: smoothed is (5 + n) / 6, and plain is n."),
    "early_stopping": (False, "Stop once beam_size hypotheses have ended, though one may yet win."),
    "extra_length": (100, "Most tokens that an output may have beyond its input's."),
}
_TEXT: common_hparams.Table = {
    "batch_size": (64, "Most sentences that a device takes at a time."),
    "max_input_size": (
        0,
        "Longer inputs are truncated, with a warning; 0 is max_length, or 256 if more.",
    ),
    "remove_bpe": (False, "Join each token that ends in @@ to the next."),
}
_MAX_BEAM_SIZE = 256


def decode_settings(overrides: str | dict[str, Any] | None = None) -> HParams:
    """Return the decoding hparams with `overrides` applied and checked."""
    settings = common_hparams.declare(HParams(), _SEARCH | _TEXT).update(overrides)
    common_hparams.require_ints(settings, ("beam_size", "batch_size"), 1)
    common_hparams.require_ints(settings, ("extra_length", "max_input_size"), 0)
    common_hparams.require_range(settings, ["alpha"])
    if settings.beam_size > _MAX_BEAM_SIZE:
        raise Error(f"beam_size can be at most {_MAX_BEAM_SIZE}, got {settings.beam_size}.")
    if settings.length_penalty not in LENGTH_PENALTIES:
        raise unknown_name("length_penalty", settings.length_penalty, LENGTH_PENALTIES)
    return settings


def search_options(settings: HParams) -> dict[str, Any]:
    """Return the keywords for `beam_search`."""
    return {name: settings.get(name) for name in _SEARCH}


def longest_input(settings: HParams, max_length: int) -> int:
    """Return how many tokens of a sentence are read, by a model trained on `max_length`."""
    return settings.max_input_size or max(max_length, 256)
