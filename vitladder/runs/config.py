"""config.json: a run's settings, and the code, data and machine that produced it."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from vitladder import console, files, settings
from vitladder.files import JsonObject
from vitladder.runs import migrate
from vitladder.settings import DataConfig, FlagValues


@dataclass(frozen=True)
class RunConfig:
    """On disk, the settings are at the top level, beside the other fields."""

    settings: FlagValues  # the final value of each flag
    explicit_flags: list[str]  # the names of those that were given, if that is known
    # With the settings, these identify the run.
    code_files: dict[str, str]  # a hash of each source file
    code_digest: str
    data_digest: str | None  # of the training and evaluation tensors
    init_digest: str | None  # of the weights of --init
    # How its images were read and split.
    eval_digest: str | None  # of the evaluation images and labels, in any order and at any size
    mean: list[float]
    std: list[float]
    levels: dict[str, list[float]] | None
    resize_mode: str
    split_version: int
    # Provenance. A run may be resumed where this differs.
    git_commit: str | None
    torch_version: str
    device_name: str
    processes: int
    attention_kernels: list[str]  # for each attention layer: triton, pytorch or formula
    changes: list[str]  # what changed while it ran
    overwrote: bool
    replaces: list[str]  # the backup directories that --overwrite removes once this run finishes

    def to_json(self) -> JsonObject:
        fields = dataclasses.asdict(self)
        return {"format_version": migrate.FORMAT_VERSION, **fields.pop("settings"), **fields}

    def get_identity_fields(self) -> FlagValues:
        """Two runs are the same if these agree. Data and --init count by content, not by path."""
        identity = settings.omit_keys(self.settings, "data_dir", "init")
        if not settings.is_builtin_name(identity["data"]):
            del identity["data"]
        for name in ("code_digest", "data_digest", "init_digest"):
            identity[name] = getattr(self, name)
        return settings.drop_none(identity)

    def compute_run_id(self) -> str:
        return hash_json(self.get_identity_fields())[:8]

    def get_data_config(self) -> DataConfig:
        versions = {"resize_mode": self.resize_mode, "split_version": self.split_version}
        return settings.build_config(DataConfig, self.settings | versions)


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def parse_config(stored: JsonObject, path: Path) -> RunConfig:
    """From the content of a config.json of any format version."""
    migrate.validate_format(stored, path)
    names = [name for name in settings.get_field_names(RunConfig) if name != "settings"]
    try:
        values = migrate.migrate_config(stored)
        run_settings = settings.omit_keys(values, "format_version", *names)
        return RunConfig(run_settings, **{name: values[name] for name in names})
    except KeyError as error:
        raise console.UserError(f"{path} is damaged: it lacks the key {error}") from None


def read_config(directory: Path) -> RunConfig:
    return parse_config(files.read_json(directory / "config.json"), directory / "config.json")


def write_config(directory: Path, config: RunConfig) -> None:
    files.write_json(directory / "config.json", config.to_json())


def diff_configs(old: RunConfig, new: RunConfig) -> dict[str, str]:
    """A description of each identity field that differs."""
    differences = {}
    old_identity, new_identity = old.get_identity_fields(), new.get_identity_fields()
    for name in old_identity | new_identity:
        old_value, new_value = old_identity.get(name), new_identity.get(name)
        if old_value == new_value:
            continue
        if name == "code_digest":
            edited_files = [
                file
                for file in old.code_files | new.code_files
                if old.code_files.get(file) != new.code_files.get(file)
            ]
            differences[name] = f"the code changed ({console.format_list(edited_files, 5)})"
        elif name == "init_digest":
            differences[name] = "the weights of --init changed"
        elif name == "data_digest":
            if old_value:  # format versions 1 and 2 did not hash a built-in data set
                differences[name] = "the images or labels changed"
        elif name in old.settings:  # a flag that is newer than the run counts as a code change
            differences[name] = f"{settings.to_flag_name(name)} was {old_value}, now {new_value}"
    return differences
