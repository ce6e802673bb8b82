"""Runs of format version 1 must open in every later release. Never edit what is stored here.

The files are spelt out below, with a formula in place of trained weights, and are written by plain
json and torch calls, so that no change to vitladder's own writers can change them.
"""

import json
import math
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import classifier
import report
import train
from conftest import (
    MODERN_PARTS,
    capture_error_message,
    create_trainer,
    read_config,
    read_log,
    read_result,
    run_predict,
)
from vitladder.data import splits
from vitladder.reporting import (
    results,
)
from vitladder.runs import config as run_config

CONFIG = {
    "format_version": 1, "model": "vit", "patch": 4, "width": 4, "depth": 1, "heads": 2,
    "drop_path": 0.1, "epochs": 2, "batch_size": 10, "lr": 0.01, "weight_decay": 0.05,
    "warmup": 0.2, "clip": 1.0, "augment": "none", "label_smoothing": 0.1, "mix": False,
    "data": "shapes", "data_dir": "data", "image_size": 8, "train_size": 10, "val_size": None,
    "epoch_size": None, "device": "cpu", "precision": "fp32", "compile": False,
    "cuda_graphs": False, "seed": 0, "init": None, "code_digest": "0",
    "code_files": {"vit.py": "0"}, "data_digest": None, "init_digest": None,
    "torch_version": "2.14.1", "device_name": "a CPU", "processes": 1, "changes": [],
    "mean": [0.3, 0.4, 0.5], "std": [0.2, 0.25, 0.3],
}  # fmt: skip
ENTRY = {
    "epoch": 1, "lr": 0.01, "train_loss": 2.5, "train_acc": 10.0, "test_acc": 12.5,
    "attention_entropy": [0.9], "seconds": 1.0,
}  # fmt: skip
RESULT = {
    "test_acc": 12.5, "params": 522, "train_seconds": 2.0, "compile_seconds": 0.0,
    "images_per_second": 10.0, "pflops": 1e-10, "peak_memory_mb": 500.0,
}  # fmt: skip
VIT_MATRICES = {
    "patch_embed.proj": (4, 3, 4, 4), "blocks.0.norm1": (4,), "blocks.0.attn.qkv": (12, 4),
    "blocks.0.attn.proj": (4, 4), "blocks.0.norm2": (4,), "blocks.0.mlp.fc1": (16, 4),
    "blocks.0.mlp.fc2": (4, 16), "norm": (4,), "head": (10, 4),
}  # fmt: skip
VIT_SHAPES = {"cls_token": (1, 1, 4), "pos_embed": (1, 5, 4)} | {
    f"{layer}.{part}": shape if part == "weight" else shape[:1]
    for layer, shape in VIT_MATRICES.items()
    for part in ("weight", "bias")
}
IMAGE = (torch.arange(192) * 37 % 256).to(torch.uint8).view(1, 3, 8, 8)


def build_network(spec):
    kwargs = {name: spec.get(name) for name in classifier.get_default_kwargs(spec["model"])}
    return classifier.build_network(spec["model"], kwargs, spec["image_size"], 10)


def get_version_1_name(name):
    for new, old in dict(conv1="first", conv2="second", proj_in="there", proj_out="back").items():
        name = name.replace(f".{new}.", f".{old}.")
    return name


def make_weights(name, shape):
    """Values that depend on the name, so that a renamed weight changes the answer."""
    steps = torch.arange(math.prod(shape), dtype=torch.double) ** 2 + zlib.crc32(name.encode()) % 97
    values = (0.5 * steps.sin()).float().view(shape)
    return values.abs() + 0.1 if name.endswith("running_var") else values


def write_stored_model(directory, config):
    names = ("model", "image_size", "patch", "width", "depth", "heads", "drop_path", "mean", "std")
    spec = {name: config[name] for name in names} | {"classes": list("0123456789")}
    shapes = VIT_SHAPES
    if config["model"] != "vit":
        shapes = {
            get_version_1_name(k): v.shape for k, v in build_network(spec).state_dict().items()
        }
    weights = {name: make_weights(name, shape) for name, shape in shapes.items()}
    torch.save({"format_version": 1, **spec, "weights": weights}, directory / "model.pt")


@pytest.mark.parametrize(
    "model, logits",
    [
        ("vit", [0.1537, -0.521, 0.3826]),
        ("resnet18", [-2379.677, -279.5617, -553.4501]),
        ("crossvit", [-0.1777, 0.0026, -0.327]),
    ],
)
def test_a_stored_model_gives_the_answers_it_gave(model, logits, tmp_path):
    write_stored_model(tmp_path, CONFIG | {"model": model, "width": 4 if model == "vit" else 8})
    assert classifier.load(tmp_path)(IMAGE)[0, :3].tolist() == pytest.approx(
        logits, rel=1e-3, abs=1e-3
    )


def test_a_finished_run_is_reported_and_fine_tuned(tmp_path, capsys):
    write_stored_model(tmp_path, CONFIG)
    for name, record in (("config.json", CONFIG), ("log.jsonl", ENTRY), ("result.json", RESULT)):
        (tmp_path / name).write_text(json.dumps(record) + "\n")
    report.main([".", "--no-plots"])
    assert "| 12.50 | 1 | 2s | 0.5 GB | a CPU |" in capsys.readouterr().out
    argv = "--init . --data shapes --train-size 10 --epochs 1 --device cpu --out tuned"
    train.main(argv.split())
    assert len(read_log(tmp_path / "tuned")) == 1


def test_an_unfinished_run_goes_on(tmp_path):
    weights = {name: make_weights(name, shape) for name, shape in VIT_SHAPES.items()}
    decayed = [name for name, w in weights.items() if name.endswith("weight") and w.ndim > 1]
    order = decayed + [name for name in weights if name not in decayed]
    state = {  # so much momentum that the next step follows it, whatever the gradient
        i: {"step": torch.tensor(1.0), "exp_avg": 1e4 * w, "exp_avg_sq": 1e6 * w**2 + 1e3}
        for i, w in enumerate(weights[name] for name in order)
    }
    checkpoint = {"weights": weights, "optimizer": {"state": state}, "scaler": {}, "log": [ENTRY]}
    torch.save({"format_version": 1, **checkpoint}, tmp_path / "checkpoint.pt")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    train.main(["--resume", "."])
    assert [entry["epoch"] for entry in read_log(tmp_path)] == [1, 2]
    assert read_log(tmp_path)[0]["test_acc"] == 12.5
    for name, after in classifier.load(tmp_path).network.state_dict().items():
        large = weights[name].abs() > 0.1
        assert (after.abs() < weights[name].abs())[large].all(), name


def test_a_run_that_names_no_optimizer_or_schedule_had_its_models(tmp_path):
    for model, optimizer in (("vit", "adamw"), ("resnet18", "sgd")):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model": model}))
        config = run_config.read_config(tmp_path).settings
        assert (config["optimizer"], config["schedule"]) == (optimizer, "cosine")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    train.main(["--resume", "."])
    assert not [change for change in read_config(tmp_path)["changes"] if "--" in change]


MODERN = CONFIG | {
    "model": "modern", "width": 8, "depth": 2, "drop_path": 0.0, "optimizer": "muon",
    "schedule": "linear", "pflops": None, "patch": 2,
}  # fmt: skip


def make_stored_modern(parts):
    """Its model.pt."""
    names = ("model", "image_size", "patch", "width", "depth", "heads", "drop_path", "mean", "std")
    spec = {name: MODERN[name] for name in names} | dict.fromkeys(MODERN_PARTS, parts)
    spec["classes"] = list("0123456789")
    shapes = {k: v.shape for k, v in build_network(spec).state_dict().items()}
    weights = {name: make_weights(name, shape) for name, shape in shapes.items()}
    return {"format_version": 1, **spec, "weights": weights}


@pytest.mark.parametrize(
    "parts, logits", [(True, [0.1, -0.0758, 0.4107]), (False, [0.3125, -0.4257, 0.6607])]
)
def test_a_stored_modern_vit_gives_the_answers_it_gave(parts, logits, tmp_path):
    torch.save(make_stored_modern(parts), tmp_path / "model.pt")
    assert classifier.load(tmp_path)(IMAGE)[0, :3].tolist() == pytest.approx(logits, abs=1e-3)


def test_an_unfinished_muon_run_goes_on(tmp_path):
    weights = make_stored_modern(True)["weights"]
    groups = [  # by shape, in the order of first use; the first of each holds their momentum
        ["stem.0"], ["stem.4"], ["blocks.0.attn.qkv"], ["blocks.0.attn.proj"],
        ["blocks.0.mlp.fc1", "merge.proj"], ["blocks.0.mlp.fc2"], ["blocks.1.attn.qkv"],
        ["blocks.1.attn.proj"], ["blocks.1.mlp.fc1"], ["blocks.1.mlp.fc2"],
    ]  # fmt: skip
    state, pushes = {}, {}
    for group in groups:  # so much momentum that the next step follows it, whatever the gradient
        own = {
            f"{n}.weight": make_weights(n, weights[f"{n}.weight"].flatten(1).shape) for n in group
        }
        state[len(pushes)] = {"average": 1e6 * torch.stack(list(own.values()))}
        pushes |= own
    checkpoint = {"weights": weights, "optimizer": {"state": {}}, "muon": {"state": state}}
    torch.save(
        {"format_version": 1, **checkpoint, "scaler": {}, "log": [ENTRY]},
        tmp_path / "checkpoint.pt",
    )
    (tmp_path / "config.json").write_text(json.dumps(MODERN | dict.fromkeys(MODERN_PARTS, True)))
    train.main(["--resume", "."])
    after = classifier.load(tmp_path).network.state_dict()
    for name, push in pushes.items():
        step = (weights[name] - after[name]).flatten()
        assert torch.cosine_similarity(step, push.flatten(), dim=0) > 0.7, name


def write_stored_photos(directory):
    """Version 1 took these for three classes, cut out their centers, and skipped `no_suffix`."""
    kinds = [("u1", 1, ".png"), ("u2", 40, ".png"), ("f4", 1 / 255, ".tif")]
    for k, name in enumerate(["cats", "Cats", "Ünï"]):
        for i in range(12):
            values = (np.arange(8 * 24).reshape(8, 24) * (7 + i) + 31 * k) % 256
            dtype, factor, suffix = kinds[i % 3]
            path = directory / name / "ab"[i % 2] / f"{i}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((values * factor).astype(dtype)).save(path)
        Image.new("L", (8, 8), k).save(directory / name / "no_suffix", "PNG")
    return CONFIG | {"data": str(directory), "train_size": None, "data_digest": "a4eb25b6bfcb"}


@pytest.mark.parametrize("flags", [{}, dict(val_size=5, train_size=10, data_digest="a6ca74813683")])
def test_a_run_on_a_directory_resumes_and_is_scored_on_the_same_pixels(flags, tmp_path, capsys):
    config = write_stored_photos(tmp_path / "photos") | flags
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    train.main(["--resume", "run"])
    result = read_result(tmp_path / "run")
    assert read_config(tmp_path / "run")["data_digest"] == config["data_digest"]
    expected = f"accuracy {results.get_accuracy(result):.2f}% "
    assert expected in run_predict(capsys, "run", "--held-out")
    wide = Image.new("RGB", (24, 8), "red")
    wide.paste("blue", (8, 0, 16, 8))
    probabilities = classifier.load("run").predict([wide, Image.new("RGB", (8, 8), "blue")])
    torch.testing.assert_close(*probabilities)


def test_fine_tuning_never_scores_what_such_a_run_was_trained_on(tmp_path, capsys):
    config = write_stored_photos(tmp_path / "photos")
    (tmp_path / "run").mkdir()
    write_stored_model(tmp_path / "run", config)
    spec = torch.load("run/model.pt") | {"classes": ["cats", *"123456789"]}
    torch.save(spec, "run/model.pt")
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    seen = splits.load_splits(
        run_config.read_config(Path("run")).get_data_config()
    ).train.image_hashes
    argv = ["--init=run", "--data=photos", "--layout=classes"]
    evaluation = create_trainer(argv).splits.eval
    assert len(evaluation) == 3 and not torch.isin(evaluation.image_hashes, seen).any()
    os.remove("photos/cats/a/0.png")  # its training images can no longer be identified
    assert "no image is left" in capture_error_message(train.main, argv, capsys)
