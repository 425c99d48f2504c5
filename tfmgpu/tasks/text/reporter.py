"""BLEU, and sample translations for the report."""

from collections.abc import Iterator
from typing import Any

from tfmgpu.training.reporter import Reporter, Score, Section


class TextReporter(Reporter):
    unit = "tokens"
    score = Score("bleu", "BLEU", ".1f")

    def sections(self, samples: dict[str, Any]) -> Iterator[Section]:
        if pairs := samples.get("translations"):
            rows = [(one["source"], one["output"], one["reference"]) for one in pairs]
            yield Section.table("Translations", ["Source", "Output", "Reference"], rows)
