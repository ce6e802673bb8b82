"""Lists a directory of images: which file has which class, and which files are for evaluation."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vitladder import console
from vitladder.console import UserError

IGNORED_NAMES = {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"}
IGNORED_NAMES |= {"thumbs.db", "desktop.ini"}
TRAIN_PATTERN = "train(ing)?"
# In order of preference: a test split beside a validation split is for the very end.
EVAL_PATTERNS = ("val|valid|validation|dev", "test(ing)?|eval(uation)?")
# A directory of this name is part of a data set's structure, not a class.
RESERVED_PATTERN = "(jpeg)?images|imgs|annotations|labels|masks"
VERSION_1_SUFFIXES = "jpg jpeg jpe jfif mpo png bmp gif tif tiff webp avif jp2 tga ppm pgm pbm pnm"

Listing = dict[str, list[str]]  # class name -> paths


@dataclass
class DirectoryNode:
    path: Path
    name: str
    files: list[str]
    subdirectories: list["DirectoryNode"]

    def list_files(self) -> list[str]:
        return self.files + [file for child in self.subdirectories for file in child.list_files()]

    def has_word(self, pattern: str) -> bool:
        return bool(re.search(f"(^|[^a-z])({pattern})(set|data)?($|[^a-z])", self.name.lower()))

    def skip_single_child(self) -> "DirectoryNode":
        """An archive often unpacks into one more directory."""
        if len(self.subdirectories) == 1 and self.subdirectories[0].subdirectories:
            return self.subdirectories[0].skip_single_child()
        return self


def scan_directory(path: Path, ancestors: tuple[Path, ...] = ()) -> DirectoryNode:
    """Without hidden files, system files, link cycles and our own output."""
    ancestors = (*ancestors, path.resolve())
    # macOS and Linux encode an accented letter differently.
    node = DirectoryNode(path, unicodedata.normalize("NFC", path.name), [], [])
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in IGNORED_NAMES:
            continue
        if not entry.is_dir():
            node.files.append(entry.path)
        elif Path(entry).resolve() not in ancestors:
            child = scan_directory(Path(entry), ancestors)
            if not is_output_directory(child):
                node.subdirectories.append(child)
    return node


def is_output_directory(node: DirectoryNode) -> bool:
    """A run, a directory of attention maps, or a directory that holds only those."""
    names = set(os.listdir(node.path))
    is_run = "config.json" in names and bool(names & {"log.jsonl", ".lock"})
    if is_run or "distance.json" in names:
        return True
    if node.subdirectories or (node.files and "report.md" not in names):
        return False
    visible = (name for name in names if name[0] != "." and name.lower() not in IGNORED_NAMES)
    return any((node.path / name).is_dir() for name in visible)


def match_class(name: str, classes: list[str]) -> str | None:
    """The class that a directory's name stands for, in any letter case."""
    if name in classes:
        return name
    return next((known for known in classes if known.casefold() == name.casefold()), None)


def list_classes(parents: list[DirectoryNode], is_literal: bool) -> Listing:
    """Unless `is_literal`, Cats and cats are one class, but A and a are two."""
    listing: Listing = {}
    directories = [child for parent in parents for child in parent.subdirectories]
    for directory in sorted(directories, key=lambda node: node.name):
        name = directory.name
        if not is_literal and len(name) > 2:
            name = match_class(name, list(listing)) or name
        if name in listing:
            console.print_note(f"{directory.path} joins the class {name}")
        listing.setdefault(name, []).extend(directory.list_files())
    return listing


def detect_splits(root: DirectoryNode) -> tuple[list[DirectoryNode], list[list[DirectoryNode]]]:
    """The directories that hold the training classes, and the candidates for evaluation."""
    children = root.subdirectories
    candidates = [[node for node in children if node.has_word(p)] for p in EVAL_PATTERNS]
    # A set of vehicles may have a class named train, but a split has classes or a sibling split.
    train = [
        node
        for node in children
        if node.has_word(TRAIN_PATTERN)
        and (len(node.skip_single_child().subdirectories) > 1 or any(candidates))
    ]
    if len({node.name.casefold() for node in train}) == 1 and (
        any(candidates) or children == train
    ):
        return [node.skip_single_child() for node in train], candidates
    name_counts = Counter(
        inner.name for node in children for inner in node.skip_single_child().subdirectories
    )
    if train or sum(count == len(children) for count in name_counts.values()) > 1:
        names = console.format_list([node.name for node in children], 4)
        raise UserError(
            f"cannot tell whether {names} are classes or splits. If classes, add --layout classes. "
            "If splits, name them train and val, or choose one with "
            f"--data {(train or children)[0].path}"
        )
    return [root], []


def validate_class_directories(parents: list[DirectoryNode]) -> None:
    """A class directory holds its images directly, and is not named like a split or annotations."""
    for directory in (child for parent in parents for child in parent.subdirectories):
        nested = [child.name for child in directory.subdirectories if child.list_files()]
        if nested:
            problem = f"holds the directories {console.format_list(nested, 3)}"
        elif re.fullmatch(RESERVED_PATTERN, directory.name.lower()):
            problem = "is named like images or their annotations"
        elif any(directory.has_word(pattern) for pattern in EVAL_PATTERNS):
            problem = "is named like a split"
        else:
            continue
        raise UserError(
            f"{directory.path} {problem}, so it may not be a class. If it is one, add --layout "
            "nested. If not, move it away, or point --data at the directory that holds the classes"
        )


def list_eval_split(splits: list[DirectoryNode], classes: list[str]) -> Listing | None:
    """None if it has none of the classes, like an unlabelled test split on Kaggle."""
    directories = [child for split in splits for child in split.subdirectories]
    if not any(match_class(directory.name, classes) for directory in directories):
        return None
    listing: Listing = {name: [] for name in classes}
    for directory in directories:
        name = match_class(directory.name, classes)
        if name is None:
            raise UserError(f"{directory.path} is a class that the training split lacks")
        listing[name] += directory.list_files()
    return listing


def list_splits(path: Path, layout: str | None) -> tuple[Listing, Listing | None]:
    """The training files, and the evaluation files if the directory has such a split."""
    root, is_literal = scan_directory(path), layout == "classes"
    parents, candidates = ([root], []) if is_literal else detect_splits(root.skip_single_child())
    if layout not in ("classes", "nested"):
        validate_class_directories(parents)
    for node in (root, *parents):
        for file in node.files:
            if not os.path.exists(file):
                raise UserError(f"{file} is a broken link, and may be a class: fix or remove it")
    train = list_classes(parents, is_literal)
    if not train:
        raise UserError(f"{parents[0].path} has no class directories: make one for each class")
    if len(train) < 2:
        raise UserError(f"{parents[0].path} has only the class {min(train)}: two are needed")

    evaluation = None
    for splits in candidates:
        for directories in (splits, [split.skip_single_child() for split in splits]):
            evaluation = evaluation or list_eval_split(directories, list(train))
    used = {file for part in (train, evaluation or {}) for paths in part.values() for file in paths}
    unused = [file for file in root.list_files() if file not in used]
    if unused:
        console.print_note(
            f"{len(unused):,} files are skipped, in no class or in a further split: "
            f"{console.format_list(unused, 2)}"
        )
    return train, evaluation


def list_version_1_splits(path: Path) -> tuple[Listing, Listing | None]:
    """The files of a stored run whose split_version is 1, in its order."""

    def list_split(split: DirectoryNode) -> Listing:
        listing = {}
        for directory in sorted(split.subdirectories, key=lambda node: node.name):
            paths = sorted(directory.list_files(), key=lambda file: Path(file).parts)
            paths = [p for p in paths if Path(p).suffix[1:].lower() in VERSION_1_SUFFIXES.split()]
            if paths:
                listing[directory.name] = paths
        return listing

    root = scan_directory(path)
    children = {node.name.lower(): node for node in root.subdirectories}
    train = children.get("train") or children.get("training")
    eval_names = [n for n in ("val", "valid", "validation", "test", "testing") if n in children]
    if not train or not (eval_names or len(children) == 1):
        return list_split(root), None
    listing = list_split(train)
    if not eval_names:
        return listing, None
    evaluation: Listing = {name: [] for name in listing}
    for name, paths in list_split(children[eval_names[0]]).items():
        evaluation.setdefault(match_class(name, list(listing)) or "", []).extend(paths)
    return listing, evaluation
