# For type checkers, which do not follow __init__.py to the root of a checkout.
from pathlib import Path
from types import ModuleType

import augment as augment
import classifier as classifier
import mix as mix
import muon as muon
import optim as optim
import train as train
import vit as vit

PACKAGE_DIRECTORY: Path
ROOT: Path

def import_module(name: str) -> ModuleType: ...
