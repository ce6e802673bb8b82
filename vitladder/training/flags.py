"""From a command line to the final value of every flag: the defaults and their precedence."""

import argparse
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from vitladder import classifier, console, settings
from vitladder.console import FlagError
from vitladder.data.sources import BUILTIN_DATASETS
from vitladder.runs import config as run_config
from vitladder.runs import directory
from vitladder.runtime import distributed
from vitladder.settings import FlagValues, drop_none, omit_keys, to_flag_name
from vitladder.training.optimizers import OPTIMIZERS

MIN_TOTAL_STEPS = 500  # of a run whose --epochs is not explicit
OPTIMIZER_KEYS = ("lr", "weight_decay", "clip", "warmup")


@dataclass(frozen=True)
class Flags:
    defaults: FlagValues  # train.py's; None where the default depends on other flags
    stored: FlagValues  # from the run of --resume or --init
    explicit: FlagValues

    def merge_layers(self, derived_defaults: FlagValues) -> FlagValues:
        chosen = self.stored | self.explicit
        preset = settings.PRESETS.get(chosen.get("preset", ""), {})
        # A preset's shape suits only its own model, and its learning rate only its own optimizer.
        model = (self.defaults | preset | chosen)["model"]
        preset_model = (self.defaults | preset)["model"]
        if model != preset_model:
            preset = omit_keys(
                preset, *classifier.get_default_kwargs(preset_model), *OPTIMIZER_KEYS
            )
        model_defaults = get_model_defaults(model)
        default_optimizer = (self.defaults | model_defaults | preset)["optimizer"]
        optimizer = chosen.get("optimizer", default_optimizer)
        if optimizer != default_optimizer:
            preset = omit_keys(preset, *OPTIMIZER_KEYS)
        if optimizer != (self.defaults | model_defaults)["optimizer"]:
            model_defaults = omit_keys(model_defaults, *OPTIMIZER_KEYS)
        if optimizer not in OPTIMIZERS:
            raise FlagError(
                f"--optimizer {optimizer} is unknown: choose from {', '.join(OPTIMIZERS)}"
            )

        return (  # each later layer wins
            self.defaults
            | OPTIMIZERS[optimizer].defaults
            | model_defaults
            | preset
            | derived_defaults
            | self.stored
            | self.explicit
        )

    def resolve(self, image_count: int | None = None) -> FlagValues:
        """Every flag's value. Some defaults depend on the number of training images."""
        derived = {}
        if image_count is not None and "resume" not in self.explicit:
            derived = get_dataset_size_defaults(self.merge_layers({}), self.explicit, image_count)
        values = self.merge_layers(derived | get_dependent_defaults(self.merge_layers(derived)))
        if image_count is not None:
            validate_flags_are_active(self, values)
        return values


def get_model_defaults(model: str) -> FlagValues:
    return classifier.get_default_kwargs(model) | settings.MODELS[model][1]


def get_dependent_defaults(values: FlagValues) -> FlagValues:
    defaults: FlagValues = {}
    if values["flip"] is None:
        defaults["flip"] = values["data"] in BUILTIN_DATASETS
    if values["warmup"] is None:
        defaults["warmup"] = min(10.0, values["epochs"] / 10)
    if values["preset"] == "photos" and values["patch"]:
        defaults["patch"] = get_photos_patch(values["image_size"])
    return defaults


def get_photos_patch(image_size: int) -> int:
    """The power of two that leaves from 8 x 8 to 15 x 15 tokens."""
    return 2 ** max(image_size.bit_length() - 4, 0)


def uses_small_data_recipe(values: FlagValues) -> bool:
    if values["preset"]:
        return values["preset"] == "photos"
    return bool(values["init"]) and values["data"] not in BUILTIN_DATASETS


def get_dataset_size_defaults(
    values: FlagValues, explicit: FlagValues, image_count: int
) -> FlagValues:
    defaults = {name: values[name] for name in ("batch_size", "epochs")}
    epoch_size = values["epoch_size"] or image_count
    if uses_small_data_recipe(values):
        # A small data set is repeated very often, so it needs the strongest regularization.
        passes = explicit.get("epochs", 10_000 / image_count**0.5)
        defaults["augment"] = "rand" if passes > 30 else "crop"
        defaults["mix"] = passes > 100
        defaults["batch_size"] = 64 if image_count < 5000 else 128
        defaults["epochs"] = math.ceil(min(passes, 30))
        if not explicit.keys() & {"epochs", "epoch_size"}:
            epoch_size = round(passes * image_count / defaults["epochs"])
            defaults["epoch_size"] = None if values["pflops"] else epoch_size
        if values["optimizer"] == "muon" and values["init"]:
            defaults["lr"] = 0.001  # Muon's default would overwrite the pretrained features
        elif values["optimizer"] == "muon" and passes > 100:
            defaults["weight_decay"] = 0.3

    # Halve the batch until an epoch has 8 steps, or the batch is 16.
    min_batch_size, divisor = max(epoch_size / 8, 16), 2 * distributed.get_world_size()
    while defaults["batch_size"] > min_batch_size and defaults["batch_size"] % divisor == 0:
        defaults["batch_size"] //= 2
    steps = max(epoch_size // explicit.get("batch_size", defaults["batch_size"]), 1)
    min_epochs = max(MIN_TOTAL_STEPS / steps, explicit.get("warmup", 0))
    defaults["epochs"] = math.ceil(max(defaults["epochs"], min_epochs))
    return defaults


def build_train_config(values: FlagValues) -> settings.TrainConfig:
    model_kwargs = {name: values[name] for name in classifier.get_default_kwargs(values["model"])}
    return settings.build_config(settings.TrainConfig, values | {"model_kwargs": model_kwargs})


def parse_flags(parser: argparse.ArgumentParser, argv: list[str] | None = None) -> Flags:
    """Raises FlagError for every mistake that shows before the data is loaded."""
    defaults = vars(parser.parse_args([]))
    empty = argparse.Namespace(**dict.fromkeys(defaults))  # so that argparse fills in no default
    explicit = drop_none(vars(parser.parse_args(argv, empty)))
    for name in explicit.keys() & {"data", "data_dir", "init", "out", "resume"}:
        explicit[name] = normalize_path(name, explicit[name])
    if explicit.get("val_size", 0.5) % 1 == 0:  # a count, not a fraction
        explicit["val_size"] = int(explicit["val_size"])
    defaults["data_dir"] = os.path.abspath(defaults["data_dir"])
    flags = Flags(defaults, read_stored_flags(explicit), explicit)
    values = flags.resolve()
    validate_flags_are_read(flags, values["model"])
    validate_values(values)
    validate_model_kwargs(values)
    if not uses_small_data_recipe(values):  # otherwise the augmentation depends on the data
        validate_flags_are_active(flags, values)
    return flags


def normalize_path(name: str, value: str) -> str:
    if not value:
        raise FlagError(f"{to_flag_name(name)} is empty")
    if name == "data" and value in BUILTIN_DATASETS:
        return value
    path = os.path.expanduser(value)
    # The others are stored, so they must not depend on the working directory.
    return path if name in ("out", "resume") else os.path.abspath(path)


def read_stored_flags(explicit: FlagValues) -> FlagValues:
    """What --resume or --init takes from the run that it names."""
    source = "resume" if "resume" in explicit else "init"
    if source not in explicit:
        return {}
    try:
        if source == "resume":
            stored, overridable_keys = read_resume_flags(explicit)
        else:
            stored, overridable_keys = read_init_flags(explicit), ["image_size"]
    except (console.UserError, OSError) as error:
        raise FlagError(f"--{source}: {console.format_error(error)}") from None
    for name, value in omit_keys(stored, *overridable_keys).items():
        if explicit.get(name, value) != value:
            raise FlagError(
                f"{to_flag_name(name)} {explicit[name]} conflicts with --{source}: "
                f"that run has {value}"
            )
    return drop_none(stored)


def read_init_flags(explicit: FlagValues) -> FlagValues:
    path = Path(explicit["init"]).resolve()
    if "out" in explicit and Path(explicit["out"]).resolve() == (
        path.parent if path.name == "model.pt" else path
    ):
        raise FlagError("--out must be another directory")
    config = classifier.load(path).config
    model_kwargs = omit_keys(config.model_kwargs, "drop_path")
    return {"model": config.model, "image_size": config.image_size, **model_kwargs}


def read_resume_flags(explicit: FlagValues) -> tuple[FlagValues, list[str]]:
    """The stored flags, and the names of those that an explicit flag may change."""
    for name in ("out", "overwrite", "keep_old", "preset"):
        if name in explicit:
            raise FlagError(f"it cannot be combined with {to_flag_name(name)}")
    if console.is_rank_zero():
        directory.unstage_overwrite(Path(explicit["resume"]))
    config = run_config.read_config(Path(explicit["resume"]))
    model = config.settings["model"]
    if model not in settings.MODELS:
        raise FlagError(f"that run's model, {model}, is not in this code")
    stored = classifier.get_default_kwargs(model) | config.settings  # for keywords newer than it
    stored |= {"resize_mode": config.resize_mode, "split_version": config.split_version}
    if "device" in explicit:  # another device chooses its own precision and compiler
        stored = omit_keys(stored, *settings.RUNTIME_KEYS)
    overridable_keys = [*settings.RUNTIME_KEYS, "data_dir"]
    if not settings.is_builtin_name(stored["data"]):
        overridable_keys.append("data")  # it may have moved
    return stored, overridable_keys


def validate_flags_are_read(flags: Flags, model: str) -> None:
    """A flag that nothing receives would train the baseline under another name."""
    class_name, keywords = settings.MODELS[model][0], classifier.get_default_kwargs(model)
    preset = settings.PRESETS.get(flags.explicit.get("preset", ""), {})
    is_preset_model = (flags.defaults | preset)["model"] == model
    given = settings.MODELS[model][1] | flags.explicit
    for name in omit_keys(drop_none(flags.defaults), *settings.CONFIG_KEYS):
        is_other_models = any(name in get_model_defaults(other) for other in settings.MODELS)
        if name in keywords or not is_other_models:
            given.setdefault(name, flags.defaults[name])
    for name in omit_keys(given | (preset if is_preset_model else {}), *settings.CONFIG_KEYS):
        if name not in keywords:
            raise FlagError(
                f"{to_flag_name(name)} has no use with --model {model}: {class_name} takes no "
                f"keyword {name}, and settings.TrainConfig has no such field"
            )
        if flags.defaults.get(name) not in (None, keywords[name]):
            raise FlagError(
                f"{to_flag_name(name)} has two defaults: keep only that of {class_name}"
            )


def validate_flags_are_active(flags: Flags, values: FlagValues) -> None:
    for name, cause in settings.find_inactive_flags(values).items():
        if name in flags.explicit and name not in flags.stored:
            given = " ".join(settings.to_argv({name: flags.explicit[name]}))
            raise FlagError(f"{given} has no effect with {cause}")


def is_data_path(path: str) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and path.lower().endswith(".npz"))


def validate_values(values: FlagValues) -> None:
    data, val_size, world_size = values["data"], values["val_size"], distributed.get_world_size()
    if values["pflops"] and values["epoch_size"]:
        raise FlagError("--pflops and --epoch-size both set an epoch's size")
    if values["progressive"] and values["small_crop"]:
        raise FlagError("--progressive and --small-crop both shrink the images: set one to 0")
    if val_size and val_size > 1 and val_size % 1:
        raise FlagError(f"--val-size {val_size} is neither a count nor a fraction below 1")
    if values["warmup"] > values["epochs"]:
        raise FlagError(f"--warmup {values['warmup']:g} is longer than --epochs {values['epochs']}")
    if data not in BUILTIN_DATASETS and not is_data_path(data):
        advice = f"try {', '.join(BUILTIN_DATASETS)}"
        if values["resume"]:
            advice = "add --data with its new path"
        raise FlagError(f"--data {data} is neither a directory nor an .npz file: {advice}")
    size, patch = values["image_size"], values["patch"]
    if values["preset"] == "photos" and patch == get_photos_patch(size) and size % patch:
        smaller = size // patch * patch
        raise FlagError(
            f"--image-size {size} is not a multiple of this preset's patch, {patch}: "
            f"use {smaller} or {smaller + patch}"
        )
    if values["out"] and os.path.isfile(values["out"]):
        raise FlagError(f"--out {values['out']} is a file, not a directory")
    if values["batch_size"] % world_size:
        raise FlagError(
            f"--batch-size {values['batch_size']} does not divide among {world_size} processes"
        )


def validate_model_kwargs(values: FlagValues) -> None:
    """Build the model with no memory, and report its ValueError with the flags that caused it."""
    config, size = build_train_config(values), values["image_size"]
    try:
        with torch.device("meta"):
            network = classifier.build_network(config.model, config.model_kwargs, size, 2)
            if config.batch_size == 1:  # BatchNorm may be left with a single value
                network(torch.empty(1, 3, size, size))
    except ValueError as error:
        names = ("model", "image_size", *config.model_kwargs, "batch_size")
        argv = settings.to_argv({name: values[name] for name in names})
        raise FlagError(f"{error} ({' '.join(argv)})") from None
    for small_size in set(config.get_image_sizes(size)) - {size}:
        try:
            network.eval()(torch.empty(2, 3, small_size, small_size, device="meta"))
        except (RuntimeError, ValueError):
            flag = "--small-crop" if config.small_crop else "--progressive"
            raise FlagError(
                f"{flag} needs a model that takes images of {small_size} pixels too: resnet18, "
                f"or modern with --no-rope and --depthwise. To train without it, add {flag} 0"
            ) from None


class DefaultsHelpFormatter(argparse.HelpFormatter):
    """Ends a flag's help with its default, or with each model's or optimizer's."""

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        owners = {"": {action.dest: action.default}}
        owners |= {name: entry.defaults for name, entry in OPTIMIZERS.items()}
        owners |= {model: get_model_defaults(model) for model in settings.MODELS}
        defaults = [
            f"{owner} {settings.format_value(values[action.dest])}".strip()
            for owner, values in owners.items()
            if values.get(action.dest) not in (None, argparse.SUPPRESS)
        ]
        if not defaults or "default" in text:
            return text
        return f"{text} (default: {', '.join(defaults)})"

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return "N" if action.type else "NAME"
