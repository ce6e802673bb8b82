"""Tables, verdicts and figures of finished runs. Training never imports this package."""

import importlib
import importlib.util
from types import ModuleType

from vitladder import console


def import_figures(name: str) -> ModuleType:
    """One of this package's modules that need matplotlib, which is optional."""
    if not importlib.util.find_spec("matplotlib"):
        raise console.UserError("figures need matplotlib: pip install matplotlib")
    return importlib.import_module(f"vitladder.reporting.{name}")
