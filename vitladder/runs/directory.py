"""A run's directory: whether a command may train in it, and what happens to the run already there.

The same command finds the same directory and resumes. Any other gets another directory or an error,
so that a result is never shown for settings, code or data that did not produce it.
"""

import enum
import itertools
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vitladder import console, files, settings
from vitladder.console import UserError
from vitladder.runs import migrate
from vitladder.runs.config import RunConfig, diff_configs, hash_json, read_config, write_config

OUTPUT_FILES = ("result.json", "model.pt", "checkpoint.pt")
RUN_FILES = (*OUTPUT_FILES, "log.jsonl", "timing.txt", "config.json")  # in the order of deletion


class Status(enum.Enum):
    EMPTY = enum.auto()  # nothing to lose
    UNFINISHED = enum.auto()
    FINISHED = enum.auto()
    MISSING_MODEL = enum.auto()
    DAMAGED_CONFIG = enum.auto()


def is_truncated_config(content: bytes) -> bool:
    text, prefix = re.sub(rb"[\s\0]", b"", content), b'{"format_version":'
    return text.startswith(prefix) or prefix.startswith(text)


def read_status(directory: Path) -> tuple[Status, RunConfig | None]:
    """Raises UserError if files that have a run's names belong to something else."""
    present = [name for name in RUN_FILES if (directory / name).exists()]
    if "config.json" not in present:
        if present:
            raise UserError(f"{directory} holds {present[0]} but no run: choose another --out")
        return Status.EMPTY, None
    try:
        files.read_json(directory / "config.json")
    except UserError:
        if is_truncated_config((directory / "config.json").read_bytes()):
            return Status.DAMAGED_CONFIG, None
        raise
    config = read_config(directory)
    if "result.json" in present and "model.pt" in present:
        return Status.FINISHED, config
    if "result.json" in present and "checkpoint.pt" not in present:
        return Status.MISSING_MODEL, config
    return Status.UNFINISHED if set(present) & set(OUTPUT_FILES) else Status.EMPTY, config


def find_unused_path(path: Path) -> Path:
    """`path`, or else PATH-2, PATH-3, ..."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(option for option in itertools.chain([path], numbered) if not option.exists())


def get_default_directory(config: RunConfig) -> Path:
    model, run_id = config.settings["model"], config.compute_run_id()
    for directory in Path("runs").glob(f"{model}-*-{run_id}"):  # the data may have been renamed
        return directory
    for path in sorted(Path("runs").glob("*/checkpoint.pt")):
        with suppress(UserError, OSError):
            print_resume_hint(path.parent, config)
    data_name = re.sub(r"[^\w.-]+", "_", Path(config.settings["data"]).name).strip("_")
    return Path("runs", f"{model}-{data_name}-{run_id}")


def print_resume_hint(directory: Path, config: RunConfig) -> None:
    differences = diff_configs(read_config(directory), config)
    if differences.keys() == {"code_digest"} and (directory / "checkpoint.pt").exists():
        console.print_note(
            f"{directory} is this run, unfinished, but {differences['code_digest']}. "
            f"To continue it under the new code: --resume {shlex.quote(str(directory))}"
        )


def remove_run(directory: Path) -> None:
    """Only a run's own files are deleted."""
    for name in RUN_FILES:
        (directory / name).unlink(missing_ok=True)


def move_run(source: Path, target: Path) -> None:
    """All files are copied before any is deleted, so an interruption leaves one whole run."""
    target.mkdir(exist_ok=True)
    for name in reversed(RUN_FILES):
        if (source / name).exists():
            files.write_atomic(target / name, (source / name).read_bytes())
    remove_run(source)


def remove_if_empty(directory: Path) -> None:
    if [path.name for path in directory.iterdir()] in ([], [".lock"]):
        shutil.rmtree(directory)


def get_backup_path(directory: Path, run_id: str) -> Path:
    return directory.resolve().with_name(f"{directory.resolve().name}-{run_id}")


def backup_run(directory: Path, config: RunConfig | None) -> Path:
    """Move the run to the sibling directory RUN-ID."""
    run_id = config.compute_run_id() if config else hash_json(None)[:8]
    backup = find_unused_path(get_backup_path(directory, run_id))
    move_run(directory, backup)
    return backup


def remove_backups(directory: Path, config: RunConfig) -> None:
    """Complete an --overwrite, once its run has finished."""
    for name in config.replaces:
        backup = directory.resolve().with_name(name)
        if backup.is_dir() and name.startswith(f"{directory.resolve().name}-"):
            remove_run(backup)
            remove_if_empty(backup)
    if config.replaces:
        write_config(directory, replace(config, replaces=[]))


def unstage_overwrite(directory: Path) -> None:
    """Bring an unfinished --overwrite of format version 2 out of its staging directory."""
    staging = directory / migrate.STAGING_DIRECTORY
    if any((staging / name).exists() for name in OUTPUT_FILES):
        with files.lock_directory(directory):
            config = read_config(staging)
            backup = backup_run(directory, read_status(directory)[1])
            move_run(staging, directory)
            write_config(directory, replace(config, replaces=[backup.name]))
            remove_if_empty(staging)


def prepare_directory(
    directory: Path, config: RunConfig, options: settings.RunOptions, restart: bool
) -> RunConfig:
    """Make a locked directory ready for this run, and return its config as stored there.

    With `restart`, a run that is already there is never continued, even if it is the same.
    """
    status, old = read_status(directory)
    differences = diff_configs(old, config) if old else {}
    is_same_run = old is not None and not differences and not restart
    # Repeating an --overwrite command resumes it, or finds it finished.
    is_repeated = is_same_run and old is not None and old.overwrote
    replaces = old.replaces if old and options.overwrite else []

    match status:
        case Status.EMPTY:
            remove_run(directory)
        case Status.UNFINISHED | Status.FINISHED if old and options.overwrite and is_repeated:
            return resume_run(directory, old, config, status)
        case _ if options.overwrite:
            replaces = [*replaces, backup_run(directory, old).name]
        case _ if restart or (options.keep_old and differences):
            backup = backup_run(directory, old)
            reasons = [*differences.values(), f"the old run moved to {backup}"]
            console.print_note("; ".join(reasons))
            if old:
                print_resume_hint(backup, config)
        case Status.UNFINISHED if old and options.resume and can_resume(config, differences):
            return resume_run(directory, old, config, status)
        case Status.UNFINISHED | Status.FINISHED if old and is_same_run:
            return resume_run(directory, old, config, status)
        case Status.MISSING_MODEL if is_same_run or options.resume:
            raise UserError(
                f"{directory} is finished, but its model.pt is missing. To train it again: "
                f"{settings.format_command(config.settings)} --seed {config.settings['seed']} "
                f"--out {shlex.quote(str(directory))} --overwrite"
            )
        case Status.DAMAGED_CONFIG:
            raise UserError(f"{directory}/config.json is damaged: replace the run with --overwrite")
        case _:
            print_resume_hint(directory, config)
            raise UserError(
                f"{directory} holds a different run: {'; '.join(differences.values())}. "
                "Choose another --out, or replace it with --out and --overwrite"
            )

    backup = get_backup_path(directory, config.compute_run_id())
    if (
        options.keep_old
        and not (restart or options.overwrite)
        and (backup / "config.json").exists()
    ):
        move_run(backup, directory)  # this run was moved aside earlier
        remove_if_empty(backup)
        return prepare_directory(directory, config, options, restart)
    config = replace(config, overwrote=bool(options.overwrite), replaces=replaces)
    write_config(directory, config)
    return config


def can_resume(config: RunConfig, differences: dict[str, str]) -> bool:
    """--resume accepts other code or hardware, which can also round built-in images differently."""
    return "data_digest" not in differences or settings.is_builtin_name(config.settings["data"])


def resume_run(directory: Path, old: RunConfig, new: RunConfig, status: Status) -> RunConfig:
    if status is Status.FINISHED:
        return old
    changes = list(diff_configs(old, new).values())
    for name in ("device_name", "processes"):
        if getattr(old, name) != getattr(new, name):
            changes.append(f"{name} was {getattr(old, name)}, now {getattr(new, name)}")
    if changes:
        console.print_note(f"since this run started, {'; '.join(changes)}")
    config = replace(
        new,
        explicit_flags=old.explicit_flags,
        changes=old.changes + changes,
        overwrote=old.overwrote,
        replaces=old.replaces,
    )
    if config != old:
        write_config(directory, config)
    return config
