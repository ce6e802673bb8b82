"""Stored files of earlier format versions, converted as they are loaded.

Version 1 cropped the central square of an image, and split a directory by file order.
Version 2 hashed only a directory's images, matched only identical copies, accepted any
directory as a class, and had other names for a few tensors.
"""

import re
from pathlib import Path
from typing import Any

from vitladder import console
from vitladder.files import JsonObject

FORMAT_VERSION = 3
STAGING_DIRECTORY = ".new"  # where version 2 kept an unfinished --overwrite
RENAMED_MODULES = {
    "resnet18": {"first": "conv1", "second": "conv2"},
    "crossvit": {"there": "proj_in", "back": "proj_out"},
}


def validate_format(stored: object, path: Path) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise console.UserError(f"{path} was not written by vitladder")
    if stored["format_version"] > FORMAT_VERSION:
        raise console.UserError(f"{path} was written by a newer vitladder: upgrade to read it")


def get_resize_mode(stored: JsonObject) -> str:
    """Version 1 has no `levels`, and they are null in such a run that version 2 finished."""
    return "center_crop" if stored.get("levels") is None else "squash"


def migrate_config(config: JsonObject) -> JsonObject:
    config = config | {"small_crop": config.get("small_crop", 0.0)}  # newer than version 3
    if config["format_version"] == FORMAT_VERSION:
        return config
    resize_mode = get_resize_mode(config)
    missing: JsonObject = {
        # Flags that did not exist yet, at the values that the code then had.
        "optimizer": "sgd" if config["model"] == "resnet18" else "adamw",
        "schedule": "cosine",
        "pflops": None,
        "layout": None,
        "flip": True,
        "alternate": False,
        "shift": 4,
        "magnitude": 9,
        "calm": 0.0,
        "mix_skip": 0.0,
        "progressive": 0.0,
        "eval_size": None,
        # Fields of RunConfig.
        "explicit_flags": [],
        "eval_digest": None,
        "levels": None,
        "resize_mode": resize_mode,
        "split_version": 1 if resize_mode == "center_crop" else 2,
        "git_commit": None,
        "attention_kernels": [],
        "overwrote": False,
        "replaces": [],
    }
    if config["model"] == "modern":
        missing |= {"whiten": False, "slim": False, "stem_width": 0}
    return config | {name: value for name, value in missing.items() if name not in config}


def rename_weights(weights: dict[str, Any], model: str) -> dict[str, Any]:
    for old_name, new_name in RENAMED_MODULES.get(model, {}).items():
        pattern = re.compile(rf"\.{old_name}\.")
        weights = {pattern.sub(f".{new_name}.", key): value for key, value in weights.items()}
    return weights


def migrate_model(stored: JsonObject) -> JsonObject:
    """The content of model.pt."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    return {
        "levels": None,
        **stored,
        "resize_mode": get_resize_mode(stored),
        "weights": rename_weights(stored["weights"], stored["model"]),
    }


def migrate_checkpoint(stored: JsonObject, model: str) -> JsonObject:
    """The content of checkpoint.pt."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    optimizers = [stored["optimizer"]]
    if "muon" in stored:
        states = stored["muon"]["state"]
        renamed = {index: {"momentum_buffer": state["average"]} for index, state in states.items()}
        optimizers.append({"state": renamed})
    weights = rename_weights(stored["weights"], model)
    return stored | {"weights": weights, "optimizers": optimizers, "registered": {}}
