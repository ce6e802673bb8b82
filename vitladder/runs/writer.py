"""The files that a run writes as it trains. Under torchrun, only rank 0 touches them."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from vitladder import console, files, settings
from vitladder.data.duplicates import ImageIndex
from vitladder.files import JsonObject
from vitladder.runs import checkpoint, directory, migrate
from vitladder.runs.config import RunConfig, write_config
from vitladder.runtime import distributed


class RunWriter:
    def __init__(self, path: Path, config: RunConfig, parent_images: ImageIndex) -> None:
        self.path = path
        self.config = config
        self.parent_images = parent_images  # checkpointed, so that --resume needs no parent
        self.checkpoints = checkpoint.CheckpointWriter(path / "checkpoint.pt")
        self.log: list[JsonObject] = []  # one entry for each finished epoch
        self.compile_seconds = 0.0

    def is_finished(self) -> bool:
        status, _ = distributed.run_on_rank_zero(lambda: directory.read_status(self.path))
        return status is directory.Status.FINISHED

    def read_result(self) -> JsonObject:
        return distributed.run_on_rank_zero(lambda: files.read_json(self.path / "result.json"))

    def update_config(self, config: RunConfig) -> None:
        self.config = config
        if distributed.get_rank() == 0:
            write_config(self.path, config)

    def record_change(self, change: str) -> None:
        console.print_note(change)
        if change not in self.config.changes:
            self.update_config(replace(self.config, changes=[*self.config.changes, change]))

    def load_checkpoint(self, state: checkpoint.TrainState) -> None:
        """Restore `state` and the log, if the run was interrupted."""
        path = self.checkpoints.path
        if distributed.run_on_rank_zero(path.exists):
            stored = distributed.run_on_rank_zero(lambda: checkpoint.load_tensors(path))
            try:
                stored = migrate.migrate_checkpoint(stored, self.config.settings["model"])
                state.load_state_dict(stored)
            except (KeyError, ValueError, RuntimeError) as error:
                reason = " ".join(str(error).split())[:200]
                raise console.UserError(f"{path} does not fit this code: {reason}") from None
            self.log = stored["log"]
            console.print_rank_zero(f"resuming after epoch {len(self.log)}")
        if distributed.get_rank() == 0:  # a killed run may have logged beyond its checkpoint
            lines = "".join(json.dumps(entry) + "\n" for entry in self.log)
            files.write_atomic(self.path / "log.jsonl", lines.encode())

    def save_checkpoint(self, state: checkpoint.TrainState, entry: JsonObject) -> None:
        """Append `entry` to the log. The checkpoint reaches the disk once a minute."""
        self.log.append(entry)
        if distributed.get_rank() == 0:
            progress = {
                "log": list(self.log),
                "seen": self.parent_images.hashes,
                "seen_sketches": self.parent_images.sketches,
            }
            self.checkpoints.update(state.state_dict() | progress)
            with open(self.path / "log.jsonl", "a") as file:
                file.write(json.dumps(entry) + "\n")

    def save_result(self, model_state: checkpoint.StateDict, result: JsonObject) -> None:
        if distributed.get_rank() == 0:
            checkpoint.save_tensors(self.path / "model.pt", model_state)
            files.write_json(self.path / "result.json", result)  # last: it marks a finished run
            self.checkpoints.remove()


@contextmanager
def open_run(
    config: RunConfig,
    options: settings.RunOptions,
    parent_images: ImageIndex,
    restart: bool = False,
) -> Iterator[RunWriter]:
    """Lock the run's directory. On any stop, the last finished epoch is written to it."""
    with ExitStack() as exit_stack:

        def acquire_directory() -> tuple[Path, RunConfig]:
            path = Path(options.resume or options.out or directory.get_default_directory(config))
            if restart and not options.out:
                path = directory.find_unused_path(path)
            directory.unstage_overwrite(path)
            exit_stack.enter_context(files.lock_directory(path))
            return path, directory.prepare_directory(path, config, options, restart)

        path, stored_config = distributed.run_on_rank_zero(acquire_directory)
        writer = RunWriter(path, stored_config, parent_images)
        with writer.checkpoints.flush_on_error():
            yield writer
        if writer.is_finished():
            distributed.run_on_rank_zero(lambda: directory.remove_backups(path, writer.config))
