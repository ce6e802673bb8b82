"""docs/python.md: train.fit, model.predict and export."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from PIL import Image

import classifier
import train
import vit
from conftest import (
    ROOT,
    TINY_MODELS,
    create_image_folder,
    has_same_weights,
    make_tiny_argv,
    make_tiny_kwargs,
    read_log,
    read_result,
    run_predict,
    train_tiny_run,
)
from vitladder import console

TINY = make_tiny_kwargs()
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)


def test_fit_trains_what_the_command_trains_twice_and_in_a_thread(tmp_path, capsys):
    flags = TINY | dict(mix=False, lr=2e-3, overwrite=False, val_size=None)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train.fit, **flags).result()
    assert has_same_weights(run.folder, train_tiny_run(tmp_path / "command", "--no-mix --lr 2e-3"))
    assert [entry | {"seconds": None} for entry in run.log] == read_log(run.folder)
    assert run.result == read_result(run.folder) and not run.model.training
    second = train.fit(**flags)
    assert second.folder != run.folder and has_same_weights(second.folder, run.folder)
    assert "finished already" not in capsys.readouterr().out
    assert train.fit(resume=run.folder).result == run.result


@pytest.mark.parametrize("flags", [dict(epochs=0), dict(epoch=3), dict(patch=5), dict(data="no")])
def test_an_error_is_an_exception(flags):
    with pytest.raises(console.UserError, match=f"--{next(iter(flags))}"):
        train.fit(**flags)


def make_scaled_forward(factor):
    return lambda self, x: factor * self.fc2(self.fc1(x))


@pytest.mark.parametrize(
    "owner, name, first, second",
    [
        (vit.MLP, "forward", make_scaled_forward(1), make_scaled_forward(2)),
        (vit, "MLP", lambda width: torch.nn.Tanh(), lambda width: torch.nn.ReLU()),
        (torch.nn.functional, "gelu", torch.relu, torch.tanh),
        (train.optim, "get_learning_rate", lambda *_, **__: 0.01, lambda *_, **__: 0.02),
        (
            vit.make_layer_norm,
            "__code__",
            *(f.__code__ for f in (lambda w: torch.nn.Tanh(), lambda w: torch.nn.ELU())),
        ),
    ],
)
def test_what_is_edited_in_memory_is_trained(owner, name, first, second, monkeypatch, capsys):
    losses = [train.fit(**TINY).result["test_loss"]]
    for edit in (first, second):
        monkeypatch.setattr(owner, name, edit)
        losses.append(train.fit(**TINY).result["test_loss"])
    train.main(make_tiny_argv())
    assert len(set(losses)) == 3 and "finished already" not in capsys.readouterr().out


def test_an_attribute_that_changes_between_calls_is_trained_and_no_run_is_lost(monkeypatch):
    options = SimpleNamespace(factor=1)
    monkeypatch.setattr(vit.MLP, "forward", lambda self, x: options.factor * self.fc2(self.fc1(x)))
    first = train.fit(**TINY, out="run")
    options.factor = 5
    assert train.fit(**TINY, out="run").result["test_loss"] != first.result["test_loss"]
    [backup] = Path().glob("run-*")
    assert read_result(backup) == first.result


def test_a_notebook_shows_progress_and_resumes_after_an_interruption():
    manager, client = start_new_kernel()
    shown = []

    def record_output(message):
        shown.append(text := message["content"].get("text", ""))
        if "epoch 2  step" in text and "interrupted" not in shown:
            shown.append("interrupted")
            manager.interrupt_kernel()

    def execute_cell(code):
        return client.execute_interactive(code, output_hook=record_output, timeout=300)["content"]

    try:
        execute_cell(
            f"import sys, time; sys.path.insert(0, {str(ROOT)!r}); import train; pause = 0.6"
        )
        execute_cell("update = train.metrics.EpochMeter.update")
        execute_cell(
            "train.metrics.EpochMeter.update = lambda *args: (time.sleep(pause), update(*args))"
        )
        assert execute_cell(f"run = train.fit(**{TINY})")["ename"] == "KeyboardInterrupt"
        call = re.search(r"train\.fit\(resume=.*?\)", "".join(shown))[0]
        assert (
            execute_cell(f"pause = 0; run = {call}; print(len(run.log), 'epochs')")["status"]
            == "ok"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "resuming after epoch 1" in "".join(shown) and "2 epochs\n" in "".join(shown)


def test_predict_takes_paths_and_pillow_images_and_agrees_with_the_command(tmp_path, capsys):
    paths = sorted(create_image_folder(tmp_path / "photos", count=3).glob("*/*.png"))
    model = classifier.load(train_tiny_run(tmp_path / "run"))
    probabilities = model.predict(paths, batch_size=4)
    torch.testing.assert_close(model.predict([Image.open(path) for path in paths]), probabilities)
    for row, line in zip(
        probabilities, run_predict(capsys, "run", *paths, "--json").splitlines(), strict=True
    ):
        assert json.loads(line)["label"] == model.classes[row.argmax()]
        assert json.loads(line)["probability"] == pytest.approx(row.max().item(), abs=1e-5)
    assert model.predict([]).shape == (0, 10) and model.predict(str(paths[0])).shape == (1, 10)
    with pytest.raises(console.UserError, match=r"gone\.png"):
        model.predict([paths[0], "gone.png"])
    with pytest.raises(TypeError, match="uint8"):
        model(torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize(
    "model",
    ["vit", *(pytest.param(name, marks=pytest.mark.slow) for name in list(TINY_MODELS)[1:])],
)
def test_onnxruntime_answers_as_predict_py_does(model, tmp_path, capsys, monkeypatch):
    photos = create_image_folder(tmp_path / "photos", count=30)
    train_tiny_run(
        tmp_path / "runs/photos", "--image-size 16 --lr 0.01 --data", photos, model=model
    )
    noise = np.random.default_rng(0).integers(256, size=(70, 90, 4), dtype=np.uint8)
    Image.fromarray(noise).save("clear.png")
    Image.fromarray(noise[..., :3]).resize((1300, 700)).save("large.jpg")
    export, serve = (next(b for b in BLOCKS if b.startswith(f"# {n}")) for n in ("export", "serve"))
    exec(export, names := {})
    pixels = torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(names["program"].module()(pixels), names["model"](pixels))
    for paths in (["large.jpg"], ["clear.png", *map(str, photos.glob("*/[01].png"))]):
        expected = map(
            json.loads, run_predict(capsys, "runs/photos", *paths, "--json").splitlines()
        )
        monkeypatch.setattr(sys, "argv", ["serve.py", *paths])
        exec(serve, {})
        for line, prediction in zip(capsys.readouterr().out.splitlines(), expected, strict=True):
            assert line.split()[0] == prediction["label"]
            assert float(line.split()[1]) == pytest.approx(prediction["probability"], abs=1e-4)


def test_the_parts_run_as_documented():
    exec(BLOCKS[-1], names := {})
    assert names["logits"].shape == (8, 10)
