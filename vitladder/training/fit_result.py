"""What train.fit returns."""

import json
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vitladder import classifier, files
from vitladder.files import JsonObject

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class FitResult:
    folder: Path
    result: JsonObject
    log: list[JsonObject] = field(repr=False)
    model: classifier.Classifier = field(repr=False)

    def plot(self) -> "Figure":
        """The loss and the accuracy by epoch."""
        # Resolved only now: matplotlib is optional, and plotting code is no part of a run's hash.
        return pkgutil.resolve_name("vitladder.reporting.plots:plot_log")(self.log)


def load_fit_result(directory: Path) -> FitResult:
    log = [json.loads(line) for line in (directory / "log.jsonl").read_bytes().splitlines()]
    result = files.read_json(directory / "result.json")
    return FitResult(directory, result, log, classifier.load(directory))
