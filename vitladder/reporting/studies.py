"""Groups runs into rows and tables. Only runs that differ in nothing but the seed share a row.

ladder.sh writes STUDY.tsv beside a study's directory. Its first line is the study's title, and each
other line is a rung: its name, title, reference accuracy and baseline, separated by tabs.
"""

import os
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from vitladder import settings
from vitladder.reporting.results import RunRecord, UnusableRun, find_runs
from vitladder.runs.config import RunConfig, hash_json
from vitladder.settings import FlagValues


@dataclass(frozen=True)
class Rung:
    name: str
    title: str
    reference: str = ""  # the article's accuracy
    baseline: str = ""  # the rung over which its gain is counted

    @property
    def reference_accuracy(self) -> float | None:
        match = re.match(r"\d+(\.\d+)?", self.reference)
        return float(match[0]) if match else None


@dataclass(frozen=True)
class RunGroup:
    rung: Rung
    runs: list[RunRecord]  # one for each seed

    @property
    def config(self) -> RunConfig:
        return self.runs[0].config

    @property
    def mean(self) -> float:
        return statistics.fmean(run.accuracy for run in self.runs)

    @property
    def std(self) -> float | None:
        return statistics.stdev(run.accuracy for run in self.runs) if len(self.runs) > 1 else None

    @property
    def pflops(self) -> float:
        return self.runs[0].result["pflops"]


@dataclass
class Table:
    title: str
    directory: Path
    is_study: bool
    groups: list[RunGroup] = field(default_factory=list)
    missing_rungs: list[Rung] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def get_conditions(config: RunConfig) -> FlagValues:
    return {
        "device_name": config.device_name,
        "processes": config.processes,
        "torch_version": config.torch_version,
        "precision": config.settings.get("precision"),
        "changes": config.changes,
    }


def get_group_key(config: RunConfig) -> FlagValues:
    """Everything that must agree for two runs to be averaged."""
    return settings.omit_keys(config.get_identity_fields(), "seed") | get_conditions(config)


def find_differing_keys(configs: list[RunConfig]) -> list[str]:
    keys = [get_group_key(config) for config in configs]
    names = dict.fromkeys(name for key in keys for name in key)
    return [name for name in names if any(key.get(name) != keys[0].get(name) for key in keys)]


def group_by_config(runs: list[RunRecord]) -> list[list[RunRecord]]:
    """A seed that occurs twice starts another group."""
    groups: dict[tuple[str, int], list[RunRecord]] = {}
    occurrences: Counter[tuple[str, int]] = Counter()
    for run in runs:
        key = hash_json(get_group_key(run.config))
        occurrences[key, run.seed] += 1
        groups.setdefault((key, occurrences[key, run.seed]), []).append(run)
    return list(groups.values())


def format_relative_path(path: Path, directory: Path) -> str:
    return path.name if path == directory else Path(os.path.relpath(path, directory)).as_posix()


def format_unusable_run(run: UnusableRun, directory: Path) -> str:
    return f"`{format_relative_path(run.path, directory)}` is left out: {run.reason}."


def get_manifest_path(study_directory: Path) -> Path:
    return Path(f"{study_directory}.tsv")


def read_manifest(study_directory: Path) -> tuple[str, list[Rung]]:
    text = get_manifest_path(study_directory).read_text("utf-8-sig", errors="replace")
    title, *lines = text.splitlines() or [study_directory.name]
    rows = [line.split("\t")[:4] for line in lines if "\t" in line]
    return title, [Rung(*(value.strip() for value in row)) for row in rows]


def build_study_table(directory: Path, runs: list[RunRecord | UnusableRun]) -> Table:
    title, rungs = read_manifest(directory)
    table = Table(title, directory, is_study=True)
    runs_by_rung: dict[str, list[RunRecord]] = {rung.name: [] for rung in rungs}
    for run in runs:
        if isinstance(run, UnusableRun):
            table.notes.append(format_unusable_run(run, directory))
        else:
            runs_by_rung.setdefault(run.path.parent.name, []).append(run)

    for name, rung_runs in runs_by_rung.items():
        rung = next((rung for rung in rungs if rung.name == name), Rung(name, name))
        groups = group_by_config(rung_runs)
        if not groups:
            table.missing_rungs.append(rung)
        elif len(groups) == 1:
            table.groups.append(RunGroup(rung, groups[0]))
        else:
            for number, group in enumerate(groups, 1):
                table.groups.append(
                    RunGroup(replace(rung, title=f"{rung.title} ({number})"), group)
                )
            keys = find_differing_keys([run.config for run in rung_runs])
            reason = f"differ in {', '.join(keys)}" if keys else "repeat a seed"
            table.notes.append(f"The runs of `{name}` {reason}, so they are not averaged together.")
    return table


def load_tables(root: Path) -> list[Table]:
    """A table for each STUDY/RUNG/seedN tree under `root`, and one for all the other runs."""
    root = Path(os.path.abspath(root))
    runs_by_study: dict[Path, list[RunRecord | UnusableRun]] = {}
    other_runs, notes = [], []
    for run in find_runs(root):
        study_directory = run.path.parent.parent
        if run.path.name.startswith("seed") and get_manifest_path(study_directory).is_file():
            runs_by_study.setdefault(study_directory, []).append(run)
        elif isinstance(run, UnusableRun):
            notes.append(format_unusable_run(run, root))
        else:
            other_runs.append(run)

    tables = [build_study_table(directory, runs) for directory, runs in runs_by_study.items()]
    if other_runs or notes:
        table = Table("Runs", root, is_study=False, notes=notes)
        for group in group_by_config(other_runs):
            name = format_relative_path(
                group[0].path, root.with_suffix("") if root.is_file() else root
            )
            table.groups.append(RunGroup(Rung(name, name), group))
        tables.append(table)
    return tables
