"""Carries out the recipes of docs/forking.md on a copy of the code."""

import json
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch

import train
from conftest import (
    ROOT,
    append_text,
    capture_error_message,
    copy_source_tree,
    create_image_folder,
    has_same_weights,
    make_tiny_argv,
    read_config,
    read_log,
    read_result,
    read_weights,
    run_predict,
    run_python,
    split_argv,
    train_tiny_run,
)
from tests.test_verdict import parse_table
from vitladder import settings

PAGE = (ROOT / "docs/forking.md").read_text(encoding="utf-8")
DRIVER = """
import importlib, json, sys
import optim
get_learning_rate = optim.get_learning_rate
for module, argv, interrupt_step in json.loads(sys.argv[1]):
    def interrupt(step, **kwargs):
        if step == interrupt_step:
            raise KeyboardInterrupt
        return get_learning_rate(step, **kwargs)
    optim.get_learning_rate = interrupt
    try:
        importlib.import_module(module).main(argv)
    except SystemExit as stop:
        assert stop.code == 130
"""


@pytest.fixture
def fork(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fork"))
    return copy_source_tree(tmp_path / "fork")


def apply_recipe(fork, heading):
    diff = re.search(rf"### {heading}\n.*?```diff\n(.*?)```", PAGE, re.DOTALL)[1]
    for hunk in re.split(r"^--- ", diff, flags=re.MULTILINE)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        path = fork / name.strip()
        old = "".join(line[1:] for line in lines if line[0] != "+")
        text = path.read_text(encoding="utf-8") if old else ""
        assert text.count(old) == 1, old
        path.write_text(text.replace(old, "".join(line[1:] for line in lines)), encoding="utf-8")


def make_command(module, *argv, interrupt_step=None):
    return module, split_argv(*argv), interrupt_step


def run_commands(*commands):
    """In one process of the fork."""
    process = run_python("-c", DRIVER, json.dumps(commands))
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_a_model_option_and_its_rung(fork, tmp_path, capsys):
    older = train_tiny_run(tmp_path / "older")
    apply_recipe(fork, "A model option")
    apply_recipe(fork, "A rung")
    argv = split_argv("--size smoke --rungs longer,swiglu -- --image-size 8 --train-size 100")
    process = subprocess.run(["bash", fork / "ladder.sh", *argv], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    rows = parse_table(process.stdout[process.stdout.index("| run |") :].split("\n\n")[0])
    gain = float(rows["+ SwiGLU"]["accuracy, %"]) - float(rows["+ twice the epochs"]["accuracy, %"])
    assert float(rows["+ SwiGLU"]["gain"]) == pytest.approx(gain, abs=0.011)
    assert " --swiglu" in process.stdout

    [run] = tmp_path.glob("runs/*/ladder/swiglu/seed0")
    photo = create_image_folder(tmp_path / "photos") / "red/0.png"
    expected_prediction = run_predict(capsys, older, photo)
    for directory in (run, older):
        (directory / "result.json").unlink()
    output = run_commands(
        make_command("predict", older, photo),
        make_command("train", "--resume", run),
        make_command("train", "--resume", older),
        make_command("train", "--init", run, "--data=photos --epochs=1 --out=tuned"),
    )
    assert output.startswith(expected_prediction)
    for directory, has_swiglu in ((run, True), ("tuned", True), (older, False)):
        assert read_config(directory)["swiglu"] is has_swiglu
        assert ("blocks.0.mlp.gate.weight" in read_weights(directory)) is has_swiglu


def test_a_model_an_augmentation_an_optimizer_and_a_data_set(fork, tmp_path):
    for heading in ("A model", "An augmentation", "An optimizer", "A data set"):
        apply_recipe(fork, heading)
    for name in ("attention", "data", "console", "settings", "runs"):  # a fork's own modules
        (fork / f"{name}.py").write_text("raise RuntimeError('it replaced ours')")
    (raw := tmp_path / "data/FashionMNIST/raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        pixels = torch.randint(256, (80, 28, 28), dtype=torch.uint8).numpy().tobytes()
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 80, 28, 28) + pixels
        )
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 80) + bytes(range(10)) * 8
        )
    flags = ["", "--noise 0.5", "--optimizer rmsprop", "--data fashion"]
    output = run_commands(
        *(
            make_command("train", *make_tiny_argv(f"{flag} --out {i}"))
            for i, flag in enumerate(flags)
        ),
        make_command(
            "train", "--model mlp --width 7 --data shapes --image-size 8 --epochs 1 --out mlp"
        ),
        make_command("predict", "mlp --held-out"),
        make_command("predict", "3 --held-out --attention maps"),
        make_command("report", "mlp --no-plots"),
    )
    assert not any(has_same_weights("0", other) for other in "123")
    assert read_weights("mlp")["head.weight"].shape == (10, 7)
    assert "--model mlp --width 7" in output and "Ankle boot" in output and "of 1000)" in output


def test_registered_state_is_resumed_and_the_result_is_the_saved_models(fork):
    apply_recipe(fork, "State in the loop")
    argv = make_tiny_argv("--epochs 4 --lr 0.01 --precision fp32")
    output = run_commands(
        make_command("train", *argv, "--out whole"),
        make_command("train", *argv, "--out resumed", interrupt_step=9),
        make_command("train", "--resume resumed"),
        make_command("predict", "resumed --held-out"),
    )
    assert has_same_weights("whole", "resumed")
    result = read_result("resumed")
    assert result["test_loss"] != read_log("resumed")[-1]["test_loss"]  # the log's is not averaged
    assert f"accuracy {result['test_acc']:.2f}% (" in output


def test_a_script_that_edits_the_model_and_calls_main_counts_as_code(fork):
    for name in ("tanh", "relu"):
        (fork / "mine.py").write_text("import torch, train, vit\n")
        append_text(fork / "mine.py", f"vit.F.gelu = torch.{name}\ntrain.main()")
        assert run_python(fork / "mine.py", *make_tiny_argv()).returncode == 0
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("default, argv", [(None, ["--head=mean"]), ("mean", [])])
def test_a_flag_without_its_keyword_is_an_error(default, argv, monkeypatch, capsys):
    parser = train.build_parser()
    parser.add_argument("--head", default=default)
    monkeypatch.setattr(train, "build_parser", lambda: parser)
    assert "vit.ViT takes no keyword head" in capture_error_message(train.main, argv, capsys)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "preset, name", [(dict(optimizer="lion"), "lion"), (dict(widht=9), "widht")]
)
def test_a_preset_with_an_unknown_name_is_an_error(preset, name, monkeypatch, capsys):
    monkeypatch.setitem(settings.PRESETS, "mine", preset)
    assert name in capture_error_message(train.main, ["--preset=mine"], capsys)


def test_keywords_that_have_no_flag_stay_out_of_the_command(monkeypatch):
    class Network(torch.nn.Sequential):
        def __init__(self, num_classes, width=4, ratio=2, activation=torch.nn.GELU):
            layers = (
                torch.nn.Linear(192, ratio * width),
                torch.nn.Linear(ratio * width, num_classes),
            )
            super().__init__(torch.nn.Flatten(), layers[0], activation(), layers[1])

    monkeypatch.setattr("resnet.ResNet18", Network)
    run = train_tiny_run("run", model="resnet18")
    assert not read_config(run).keys() & {"ratio", "activation"}
    train.main(["--resume", "run"])
