"""A hash of the source files that a run imports, so that any edit starts a new run.

A file is hashed whole, as its syntax tree. Only comments, docstrings and layout do not count.
"""

import ast
import hashlib
import os
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def serialize_node(node: object) -> str:
    """Like ast.dump, but the same on every Python version: empty fields are left out."""
    if isinstance(node, list):
        return ",".join(filter(None, map(serialize_node, node)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""  # a docstring
    if isinstance(node, ast.JoinedStr):  # some versions pad an f-string with empty strings
        parts = [part for part in node.values if getattr(part, "value", None) != ""]
        return f"JoinedStr({serialize_node(parts)})"
    if isinstance(node, ast.AST):
        fields = [(name, serialize_node(value)) for name, value in ast.iter_fields(node)]
        arguments = [f"{name}=[{text}]" for name, text in fields if text not in ("", "None")]
        return f"{type(node).__name__}({','.join(arguments)})"
    return ascii(node)


def find_module_files(module: str, directories: list[Path]) -> Iterator[Path]:
    """The files that importing a.b.c runs. The last part may be a name in a module."""
    for part in filter(None, module.split(".")):
        candidates = [
            d / name for d in directories for name in (f"{part}/__init__.py", f"{part}.py")
        ]
        yield from [path for path in candidates if path.is_file()][:1]
        directories = [directory / part for directory in directories if (directory / part).is_dir()]


@cache
def hash_content(source: bytes) -> str:
    return hashlib.sha256(serialize_node(ast.parse(source)).encode()).hexdigest()[:12]


@cache
def list_imports(source: bytes) -> list[tuple[str, int]]:
    """Each imported name, with its level: the number of leading dots."""
    imports = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                imports += [(alias.name, 0) for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                imports += [(f"{module or ''}.{alias.name}", level) for alias in aliases]
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    imports.append((name, 0))
    return imports


def hash_sources(entry_files: list[Path], root: Path, package: Path) -> dict[str, str]:
    """A hash of each entry file, and of every project file that they import, by relative path."""
    hashes, pending = {}, list(entry_files)
    search_path = list(dict.fromkeys([root, *(path.parent for path in entry_files)]))
    while pending:
        path = pending.pop()
        if path in hashes:
            continue
        source = path.read_bytes()
        hashes[path] = hash_content(source)
        for name, level in list_imports(source):
            if level:
                pending += find_module_files(name, [path.parents[level - 1]])
            elif name.startswith("vitladder."):  # as in vitladder/__init__.py
                pending += find_module_files(name.removeprefix("vitladder."), [package, root])
            else:
                pending += find_module_files(name, search_path)
    return {Path(os.path.relpath(path, root)).as_posix(): hashes[path] for path in sorted(hashes)}


def get_git_commit(root: Path) -> str | None:
    """With the suffix -dirty if tracked files have changed. None outside a git checkout."""
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    except OSError:  # git is not installed
        return None
