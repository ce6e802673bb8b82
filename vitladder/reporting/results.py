"""Reads runs from run directories and from JSON Lines files, and writes the latter.

A line of such a file is one run: its `name` (the path of its directory), `config`, `result`, `log`,
`timing` and `git_commit`. FILE.jsonl stands for the directory FILE, and can be read in its place.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vitladder import console, files
from vitladder.files import JsonObject
from vitladder.runs.config import RunConfig, parse_config


@dataclass(frozen=True)
class RunRecord:
    path: Path  # of its directory, which need not exist
    config: RunConfig
    stored_config: JsonObject  # as it was written, before any migration
    result: JsonObject
    log: list[JsonObject]
    timing: str  # from timing.txt: "shared" or "upper bound", if it did not have its device alone
    git_commit: str | None

    @property
    def accuracy(self) -> float:
        return get_accuracy(self.result)

    @property
    def seed(self) -> int:
        return self.config.settings["seed"]


@dataclass(frozen=True)
class UnusableRun:
    """One that is unfinished, failed or damaged."""

    path: Path
    reason: str


def get_accuracy(metrics: JsonObject) -> float:
    return metrics["val_acc"] if "val_acc" in metrics else metrics["test_acc"]


def has_metrics(metrics: object, *names: str) -> bool:
    if not isinstance(metrics, dict):
        return False
    names += ("val_acc" if "val_acc" in metrics else "test_acc",)
    return all(isinstance(metrics.get(name), int | float) for name in names)


def parse_run(path: Path, stored: JsonObject) -> RunRecord:
    """Raises UserError if something that a report needs is missing."""
    config = parse_config(stored.get("config", {}), path / "config.json")
    has_result = has_metrics(stored.get("result"), "params", "pflops", "train_seconds")
    if not has_result or not {"model", "data", "seed"} <= config.settings.keys():
        raise console.UserError("its files are incomplete")
    # A fork may log more than epochs.
    log = [
        entry for entry in stored.get("log", []) if has_metrics(entry, "train_loss", "train_acc")
    ]
    git_commit = stored.get("git_commit") or config.git_commit
    timing = stored.get("timing", "")
    return RunRecord(path, config, stored["config"], stored["result"], log, timing, git_commit)


def read_run_directory(directory: Path) -> RunRecord | UnusableRun:
    try:
        stored: JsonObject = {"config": files.read_json(directory / "config.json"), "log": []}
        if not (directory / "result.json").exists():
            return UnusableRun(directory, "it is unfinished, or has failed")
        stored["result"] = files.read_json(directory / "result.json")
        for line in (directory / "log.jsonl").read_bytes().splitlines():
            with suppress(ValueError):
                stored["log"].append(json.loads(line))
        if (directory / "timing.txt").exists():
            stored["timing"] = (directory / "timing.txt").read_text("utf-8-sig").strip()
        return parse_run(directory, stored)
    except UnicodeError:
        return UnusableRun(directory, "its timing.txt is not UTF-8 text")
    except (console.UserError, OSError) as error:
        return UnusableRun(directory, console.format_error(error))


def read_packed_file(path: Path) -> Iterator[RunRecord | UnusableRun]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            stored = json.loads(line)
            yield parse_run(path.with_suffix("") / stored["name"], stored)
        except (console.UserError, ValueError, KeyError, TypeError):
            yield UnusableRun(path, f"its line {number} is not a finished run")


def is_packed_file(path: Path) -> bool:
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    with open(path, "rb") as file:
        return b'"config"' in file.readline()  # unlike a log, or predict.py's output


def find_runs(root: Path) -> Iterator[RunRecord | UnusableRun]:
    """Every run under `root`, through links too, each once."""
    if not root.is_dir():
        # FILE.jsonl, or a path into it such as FILE/RUNG.
        root = root.with_suffix("") if root.suffix == ".jsonl" else root
        for directory in (root, *root.parents):
            if is_packed_file(Path(f"{directory}.jsonl")):
                runs = read_packed_file(Path(f"{directory}.jsonl"))
                yield from (
                    run for run in runs if directory == root or run.path.is_relative_to(root)
                )
        return
    visited = set()
    for directory_name, subdirectories, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        if directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if "config.json" in file_names:
            yield read_run_directory(directory)
        for name in sorted(file_names):
            if name.endswith(".jsonl") and name != "log.jsonl" and is_packed_file(directory / name):
                yield from read_packed_file(directory / name)


def pack_runs(runs: dict[str, RunRecord], path: Path) -> bytes:
    """The content of the file `path` with `runs` added, by name. A stored run is never replaced."""
    lines = {}
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            lines[json.loads(line)["name"]] = line
            continue
        if line.strip():
            raise console.UserError(f"{path} has a line that is not a run: repair it first")
    for name, run in runs.items():
        if name in lines and json.loads(lines[name]).get("result") != run.result:
            raise console.UserError(f"{path} holds another run named {name}: remove its line first")
        record = {
            "name": name,
            "git_commit": run.git_commit,
            "timing": run.timing,
            "result": run.result,
            "config": run.stored_config | {"data_dir": "data"},  # not this machine's path
            "log": run.log,
        }
        lines.setdefault(name, json.dumps(record, separators=(",", ":")).encode())
    return b"".join(lines[name] + b"\n" for name in sorted(lines))
