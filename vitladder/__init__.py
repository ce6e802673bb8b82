"""The infrastructure. The concepts and the commands are at the root of the repository.

`from vitladder import vit` works wherever vit.py is. In a wheel, setup.py has copied the root's
modules into this package. In a checkout, this file finds them in the parent directory.
"""

import importlib
import importlib.util
import pkgutil
from pathlib import Path
from types import ModuleType

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
IS_INSTALLED = (PACKAGE_DIRECTORY / "train.py").exists()
ROOT = PACKAGE_DIRECTORY if IS_INSTALLED else PACKAGE_DIRECTORY.parent
__path__ = [str(PACKAGE_DIRECTORY), str(ROOT)]  # the package's own modules come first

PACKAGE_MODULES = {module.name for module in pkgutil.iter_modules([str(PACKAGE_DIRECTORY)])}
DEVELOPMENT_PREFIXES = ("test_", "conftest.", "setup.", "bench.")


def import_module(name: str) -> ModuleType:
    """Where `import vit` would find the root's vit.py, `vitladder.vit` is that same module."""
    if name not in PACKAGE_MODULES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() == ROOT / f"{name}.py":
            return importlib.import_module(name)
    return importlib.import_module(f"vitladder.{name}")


def __getattr__(name: str) -> ModuleType:
    path = ROOT / f"{name}.py"
    if name in PACKAGE_MODULES or (
        path.exists() and not path.name.startswith(DEVELOPMENT_PREFIXES)
    ):
        return import_module(name)
    raise AttributeError(f"vitladder has no module {name}")
