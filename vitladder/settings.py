"""The config dataclasses, the models and presets, and settings as command-line flags.

A flag in train.py fills the field of its name in one of these dataclasses, or else the keyword of
its name in the model's constructor. training/flags.py has the precedence of the defaults.
This module does not import torch, so that reports start at once.
"""

import dataclasses
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

FlagValues = dict[str, Any]  # by flag name, as argparse returns them. A fork adds to them

# Each model's constructor, as module.Class, and the defaults that it overrides.
MODELS: dict[str, tuple[str, FlagValues]] = {
    "vit": ("vit.ViT", dict(drop_path=0.1)),
    "resnet18": ("resnet.ResNet18", dict(optimizer="sgd")),
    "crossvit": ("crossvit.CrossViT", dict(drop_path=0.1, optimizer="muon", lr=0.004)),
    "modern": ("modern.ModernViT", dict(optimizer="muon", schedule="linear")),
}
PRESETS: dict[str, FlagValues] = {
    "demo": dict(
        data="shapes", patch=8, width=96, depth=3, heads=3, drop_path=0.0,
        epochs=12, batch_size=128, lr=1.5e-3, mix=False,
    ),
    "cpu": dict(
        model="modern", width=96, depth=4, heads=2, stem_width=56, whiten=True,
        rope=False, qk_norm=False, slim=True,
        epochs=18, batch_size=256, lr=0.016, warmup=0.8, eval_size=1000,
        augment="crop", alternate=True, shift=2, small_crop=0.75, mix=False,
    ),
    "photos": dict(model="modern", width=64, depth=5, heads=2),  # the rest depends on the data
    "fast": dict(
        model="modern", width=160, depth=4, heads=5, stem_width=96, whiten=True,
        epochs=42, batch_size=512, lr=0.016, alternate=True, shift=2, calm=0.1, mix_skip=0.6,
    ),
    "best": dict(model="modern", width=192, heads=6, epochs=125, batch_size=1024),
}  # fmt: skip
MAX_COUNT = 10**7  # of any count, such as the images in an epoch


@dataclass(frozen=True)
class TrainConfig:
    """The model and its training recipe."""

    model: str
    model_kwargs: Mapping[str, object]
    epochs: int
    batch_size: int
    epoch_size: int | None
    pflops: float | None
    eval_size: int | None
    optimizer: str
    schedule: str
    lr: float
    weight_decay: float
    warmup: float
    clip: float
    augment: str
    flip: bool
    alternate: bool
    shift: int
    magnitude: int
    calm: float
    progressive: float
    small_crop: float
    label_smoothing: float
    mix: bool
    mix_skip: float
    seed: int

    def get_image_sizes(self, image_size: int) -> list[int]:
        """Of each epoch's training images."""
        if self.small_crop and self.augment != "none":
            small_count, half_size_count = round(self.small_crop * self.epochs), 0
        else:
            small_count = round(self.progressive * self.epochs)
            half_size_count = small_count // 3
        sizes = [image_size // 2] * half_size_count
        sizes += [3 * image_size // 4] * (small_count - half_size_count)
        return sizes + [image_size] * (self.epochs - small_count)


@dataclass(frozen=True)
class DataConfig:
    """Which images to load, and how to split them."""

    data: str  # a built-in data set's name, or an absolute path
    data_dir: str = "data"
    data_url: str | None = None
    layout: str | None = None
    image_size: int = 32
    train_size: int | None = None
    val_size: float | None = None
    # Not flags: a stored run keeps those that it started with. See runs/migrate.py.
    resize_mode: str = "squash"
    split_version: int = 3


@dataclass(frozen=True)
class RuntimeOptions:
    """As requested: "auto" and None leave the choice to the machine. May change on --resume."""

    device: str
    precision: str
    compile: bool | None
    cuda_graphs: bool | None


@dataclass(frozen=True)
class RunOptions:
    """Where a run is stored, and what it starts from."""

    out: str | None = None
    resume: str | None = None
    init: str | None = None
    overwrite: bool | None = None
    keep_old: bool | None = None


Config = TypeVar("Config", TrainConfig, DataConfig, RuntimeOptions, RunOptions)


def get_field_names(*config_classes: type) -> list[str]:
    return [field.name for cls in config_classes for field in dataclasses.fields(cls)]


def build_config(config_class: type[Config], values: FlagValues) -> Config:
    names = get_field_names(config_class)
    return config_class(**{name: values[name] for name in names if name in values})


RUNTIME_KEYS = get_field_names(RuntimeOptions)
CONFIG_KEYS = ["preset", *get_field_names(TrainConfig, DataConfig, RuntimeOptions, RunOptions)]


def is_builtin_name(data: str) -> bool:
    """Whether a stored --data is a built-in data set's name, not a path."""
    return bool(re.fullmatch(r"[\w-]+", data))


def omit_keys(values: Mapping[str, object], *names: str) -> FlagValues:
    return {name: value for name, value in values.items() if name not in names}


def drop_none(values: Mapping[str, object]) -> FlagValues:
    return {name: value for name, value in values.items() if value is not None}


def find_inactive_flags(values: FlagValues) -> dict[str, str]:
    """The flags that cannot change a run with these settings, each with the flags that cause it."""
    inactive: dict[str, str] = {}

    def mark_inactive(names: list[str], causes: list[str]) -> None:
        cause = " ".join(to_argv({name: values[name] for name in causes}))
        for name in names:
            inactive.setdefault(name, cause)

    calm_epochs = round(values["calm"] * values["epochs"])
    if values["augment"] == "none":
        mark_inactive(["flip", "alternate", "shift", "small_crop"], ["augment"])
    if values["augment"] != "rand":
        mark_inactive(["magnitude"], ["augment"])
    if not values["flip"]:
        mark_inactive(["alternate"], ["flip"])
    if not values["mix"]:
        mark_inactive(["mix_skip"], ["mix"])
    if values["calm"] and values["augment"] != "rand" and not values["mix"]:
        mark_inactive(["calm"], ["augment", "mix"])
    if values["calm"] and calm_epochs == 0:
        mark_inactive(["calm"], ["epochs"])
    if values["progressive"] and round(values["progressive"] * values["epochs"]) == 0:
        mark_inactive(["progressive"], ["epochs"])
    small_crop_epochs = round(values["small_crop"] * values["epochs"])
    if values["small_crop"] and small_crop_epochs == 0:
        mark_inactive(["small_crop"], ["epochs"])
    if small_crop_epochs == values["epochs"]:
        mark_inactive(["shift"], ["small_crop", "epochs"])
    if calm_epochs == values["epochs"]:
        mark_inactive(["magnitude", "mix", "mix_skip"], ["calm", "epochs"])
    if values["warmup"] == values["epochs"]:
        mark_inactive(["schedule"], ["warmup", "epochs"])
    if values.get("conv_stem") is False:
        mark_inactive(["whiten", "stem_width"], ["conv_stem"])
    if values.get("patch") == 1:  # the stem then has no pooled convolution
        mark_inactive(["stem_width"], ["patch"])
    if values["model"] in ("vit", "modern") and values["depth"] == 1 and values["drop_path"]:
        mark_inactive(["drop_path"], ["depth"])  # the first block's rate is always 0
    if is_builtin_name(values["data"]) or values["data"].endswith(".npz"):
        mark_inactive(["layout"], ["data"])
    if not values["data"].startswith("cifar"):
        mark_inactive(["data_url"], ["data"])
    return inactive


def to_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def to_argv(values: Mapping[str, object]) -> list[str]:
    """{"lr": 0.1, "mix": False} -> --lr 0.1 --no-mix"""
    argv = []
    for name, value in drop_none(values).items():
        if value is True:
            argv.append(to_flag_name(name))
        elif value is not False:
            argv += [to_flag_name(name), format_value(value)]
        elif name not in ("overwrite", "keep_old"):  # these two have no --no- form
            argv.append(to_flag_name(f"no_{name}"))
    return argv


def format_command(values: FlagValues) -> str:
    """The command that trains these settings again, on any machine and with any --seed."""
    portable = omit_keys(values, *RUNTIME_KEYS, "data_dir", "seed", *find_inactive_flags(values))
    return shlex.join(["python", "train.py", *to_argv(portable)])
