import json
import os
import shutil
import subprocess
import sys
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import classifier
import optim
import predict
import train
from vitladder import files, settings
from vitladder.data import cifar, shapes
from vitladder.data.splits import Splits, load_splits
from vitladder.runs.checkpoint import TrainState
from vitladder.runtime.devices import RuntimeConfig
from vitladder.training import setup
from vitladder.training.flags import parse_flags
from vitladder.training.optimizers import OPTIMIZERS

ROOT = Path(__file__).parent
TINY_DATA = "--data shapes --image-size 8 --train-size 64 --batch-size 16 --epochs 2 --device cpu"
TINY_MODELS = {
    "vit": "--width 16 --depth 2 --heads 2",
    "resnet18": "--model resnet18 --width 2",
    "crossvit": "--model crossvit --width 8 --depth 1 --heads 2 --patch 2",
    "modern": "--model modern --width 8 --depth 2 --heads 2 --patch 2",
}
MODERN_PARTS = ("rope", "qk_norm", "lean_mlp", "zero_init", "merge", "conv_stem", "depthwise")
MODERN_EXTRAS = ("slim", "whiten", "stem_width")  # off by default


def split_argv(*parts):
    """Strings are split at spaces; paths and numbers are not."""
    return [
        arg for part in parts for arg in (part.split() if isinstance(part, str) else [str(part)])
    ]


def resolve_flags(argv, image_count=None):
    return parse_flags(train.build_parser(), [str(arg) for arg in argv]).resolve(image_count)


def make_generator(seed):
    return torch.Generator().manual_seed(seed)


def make_tiny_argv(*flags, model="vit"):
    return split_argv(TINY_DATA, TINY_MODELS[model], *flags)


def make_tiny_kwargs(**overrides):
    argv = make_tiny_argv()
    return {
        name[2:].replace("-", "_"): v for name, v in zip(argv[::2], argv[1::2], strict=True)
    } | overrides


def train_tiny_run(directory, *flags, model="vit"):
    train.main(make_tiny_argv(*flags, "--out", directory, model=model))
    return Path(directory)


def interrupt_at_step(monkeypatch, step_index):
    get_learning_rate = optim.get_learning_rate

    def raise_interrupt(step, **kwargs):
        if step == step_index:
            raise KeyboardInterrupt
        return get_learning_rate(step, **kwargs)

    monkeypatch.setattr(optim, "get_learning_rate", raise_interrupt)


def train_until_interrupt(directory, *flags, model="vit"):
    """Ctrl-C in the third of four epochs."""
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as stop:
        interrupt_at_step(monkeypatch, 9)
        train_tiny_run(directory, "--epochs 4", *flags, model=model)
    assert stop.value.code == 130
    return Path(directory)


@dataclass
class Trainer(BaseException):
    """What train.train receives. Raising it ends train.run_training at that point."""

    config: settings.TrainConfig
    runtime: RuntimeConfig
    plan: setup.BatchPlan
    model: classifier.Classifier
    splits: Splits
    run: object

    def iterate_batches(self, epoch=1):
        return train.iterate_batches(self.config, self.plan, self.model, self.splits, epoch)

    def build_step(self, scaler=None):
        """The eager training step, and its state."""
        config, runtime, network = self.config, self.runtime, self.model.network
        scaler = scaler or torch.amp.GradScaler(
            runtime.device.type, enabled=runtime.precision == "fp16"
        )
        state = TrainState(
            network, OPTIMIZERS[config.optimizer].build(network, config, runtime), scaler
        )
        compute_loss = train.make_loss_function(config, self.model)
        return train.make_train_step(config, runtime, state, compute_loss), state


def create_trainer(argv):
    def raise_arguments(*args):
        raise Trainer(*args)

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(Trainer) as raised:
        monkeypatch.setattr(train, "train", raise_arguments)
        train.main([str(arg) for arg in argv])
    return raised.value


def load_data(data, **options):
    splits = load_splits(settings.DataConfig(str(data), **options))
    return splits.train, splits.eval


def read_weights(directory):
    return torch.load(Path(directory, "model.pt"), weights_only=True)["weights"]


def has_same_weights(first_run, second_run):
    first, second = read_weights(first_run), read_weights(second_run)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def read_log(directory):
    """Without the times, which never repeat."""
    lines = Path(directory, "log.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def read_config(directory):
    return files.read_json(Path(directory, "config.json"))


def read_result(directory):
    return files.read_json(Path(directory, "result.json"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def capture_error_message(main, argv, capsys):
    """The one line with which `main` exits."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in argv])
    assert stop.value.code
    message = capsys.readouterr().err
    assert message.startswith("error: ") and len(message.splitlines()) == 1
    return message


def run_predict(capsys, *argv):
    capsys.readouterr()
    predict.main([str(arg) for arg in argv])
    return capsys.readouterr().out


def run_python(*argv, **options):
    command = [sys.executable, *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def copy_source_tree(directory):
    for name in ("vitladder", "studies"):
        shutil.copytree(ROOT / name, directory / name)
    for path in [*ROOT.glob("*.py"), ROOT / "ladder.sh"]:
        shutil.copy(path, directory)
    return directory


def append_text(path, text):
    path.write_text(path.read_text(encoding="utf-8") + text, encoding="utf-8")


def create_image_folder(directory, classes=("blue", "green", "red"), count=10):
    """Class directories of noisy images, which differ by their color."""
    rng = np.random.default_rng(zlib.crc32(f"{directory.name}{classes}".encode()))
    for name in classes:
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(90, size=(12, 15, 3), dtype=np.uint8)
            pixels[..., {"red": 0, "green": 1}.get(name, 2)] += 150
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, as have its subprocesses
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run sweeps and real compilations")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(autouse=True)
def isolate_test(request, tmp_path, monkeypatch):
    """A fixed seed, a temporary working directory, and no URL outside this machine."""
    torch.manual_seed(0)
    if not request.node.get_closest_marker("full_shapes"):  # or they take most of a tiny run
        monkeypatch.setattr(shapes, "TRAIN_SIZE", 1000)
        monkeypatch.setattr(shapes, "TEST_SIZE", 50)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name, source in cifar.SOURCES.items():
        monkeypatch.setitem(
            cifar.SOURCES, name, replace(source, urls=[(tmp_path / "offline").as_uri()])
        )
