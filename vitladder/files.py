"""Atomic writes and directory locks, so that files survive a crash, a full disk or a second run."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock

from vitladder import console

JsonObject = dict[str, Any]  # as read from a file, to which a fork may have added keys

# From 3.30 on, filelock can be kept from using a marker file, which would outlive a killed run.
FILELOCK_KWARGS: dict = (
    {"fallback_to_soft": False} if hasattr(filelock.BaseFileLock, "fallback_to_soft") else {}
)


def write_atomic(path: Path, content: bytes) -> None:
    """Afterwards `path` holds all of the old content or all of the new, whatever happens."""
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with open(temporary_path, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for delay in (0.05, 0.2, 1, 3):  # Windows refuses while a virus scanner has the file open
            with suppress(PermissionError):
                return os.replace(temporary_path, path)
            time.sleep(delay)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, object]) -> None:
    write_atomic(path, (json.dumps(content, indent=1) + "\n").encode())


def read_json(path: Path) -> JsonObject:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise console.UserError(f"{path} is damaged: it is not a JSON object") from None


def lock_directory(directory: Path, wait: bool = False) -> AbstractContextManager:
    """Keep other processes out, if the file system has locks. A lock ends with its process."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(directory / ".lock", **FILELOCK_KWARGS).acquire(blocking=wait)
    except filelock.Timeout:
        raise console.UserError(f"another process is training in {directory}") from None
    except (OSError, NotImplementedError):  # as on many clusters
        return nullcontext()
