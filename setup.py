"""A wheel holds the root's modules inside vitladder/, so that no `train` lands in site-packages."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

DEVELOPMENT_PREFIXES = ("test_", "conftest.", "setup.", "bench.")
PACKAGE_MODULES = {path.stem for path in Path("vitladder").iterdir()}  # these take precedence
ROOT_MODULES = [
    path.name
    for path in Path().glob("*.py")
    if not path.name.startswith(DEVELOPMENT_PREFIXES) and path.stem not in PACKAGE_MODULES
]


class BuildWithRoot(build_py):
    def get_source_files(self) -> list[str]:  # for the source distribution
        return [*super().get_source_files(), *ROOT_MODULES]

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "vitladder")
        for name in ROOT_MODULES:
            self.copy_file(name, str(package / name))
        (package / "__init__.pyi").unlink(missing_ok=True)


setup(cmdclass={"build_py": BuildWithRoot})
