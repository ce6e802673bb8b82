""".npz files, Datasets, and arrays in model.predict."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import classifier
import report
import train
from conftest import (
    capture_error_message,
    create_image_folder,
    has_same_weights,
    interrupt_at_step,
    load_data,
    make_tiny_kwargs,
    run_predict,
    train_tiny_run,
)
from vitladder import console

RNG = np.random.default_rng(0)
GRAY = RNG.integers(256, size=(80, 8, 8), dtype=np.uint8)
COLOR = RNG.integers(256, size=(80, 3, 8, 8), dtype=np.uint8)
LABELS = np.arange(80) % 4


def load_arrays(**arrays):
    np.savez("data.npz", **arrays)
    return load_data(Path("data.npz").resolve(), image_size=8)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "images, expected",
    [
        (GRAY, GRAY[:, None]),
        (GRAY[:, None], GRAY[:, None]),
        (GRAY[..., None], GRAY[:, None]),
        (COLOR, COLOR),
        (COLOR.transpose(0, 2, 3, 1), COLOR),
    ],
)
def test_every_format_gives_the_same_pixels(images, expected, dtype):
    images = images if dtype == np.uint8 else (images / 255).astype(dtype)
    splits = load_arrays(
        x_train=images[:60], y_train=LABELS[:60], x_test=images[60:], y_test=LABELS[60:]
    )
    assert (torch.cat([split.images for split in splits]).numpy() == expected).all()
    assert torch.cat([split.labels for split in splits]).tolist() == LABELS.tolist()


def test_medmnists_keys_are_read_and_its_test_split_is_named_as_unread(capsys):
    arrays = {}
    for name, part in dict(train=slice(50), val=slice(50, 62), test=slice(62, 80)).items():
        arrays |= {f"{name}_images": GRAY[part], f"{name}_labels": LABELS[part, None]}
    assert list(map(len, load_arrays(**arrays))) == [50, 12]
    assert "test_images" in capsys.readouterr().out


@pytest.mark.parametrize(
    "labels, classes",
    [(5 * LABELS + 1, ["1", "6", "11", "16"]), (np.array(list("abcd"))[LABELS], list("abcd"))],
)
def test_labels_name_the_classes_and_a_tenth_is_held_out(labels, classes):
    train_split, evaluation = load_arrays(x_train=GRAY, y_train=labels)
    assert train_split.classes == classes and evaluation.labels.bincount().tolist() == [2] * 4
    for name, label in zip(evaluation.names, evaluation.labels, strict=True):
        assert classes[label] == str(labels[int(name.split("-")[1])])


@pytest.mark.parametrize(
    "arrays, expected",
    [
        (dict(x_train=GRAY.astype(float)), "from 0.0 to 255.0"),
        (dict(x_train=GRAY / 127.5 - 1), "from -1.0 to 1.0"),
        (dict(x_train=GRAY * np.nan), "from nan"),
        (dict(x_train=GRAY.astype(np.int64)), "int64 from 0 to 255"),
        (dict(x_train=GRAY.reshape(80, 64)), "(80, 64)"),
        (dict(x_train=COLOR[..., :3]), "(80, 3, 8, 3)"),
        (dict(x_train=np.stack([GRAY] * 4, -1)), "(80, 8, 8, 4)"),
        (dict(y_train=np.eye(4)[LABELS]), "(80, 4)"),
        (dict(y_train=LABELS[1:]), "(79,)"),
        (dict(y_train=LABELS / 3), "integers or strings"),
        (dict(y_train=0 * LABELS), "one class"),
        (dict(y_train=LABELS.astype(object)), "plain arrays"),
        (dict(x_test=GRAY, y_test=LABELS + 1), "include 4"),
        (dict(classes=["a", "b"]), "include 2, 3"),
    ],
)
def test_an_ambiguous_array_is_described(arrays, expected, capsys):
    np.savez("data.npz", **dict(x_train=GRAY, y_train=LABELS) | arrays)
    assert expected in capture_error_message(train.main, ["--data=data.npz"], capsys)


def test_other_keys_and_other_files_are_named(capsys):
    np.savez("data.npz", images=GRAY)
    assert "It has images" in capture_error_message(train.main, ["--data=data.npz"], capsys)
    Path("data.npz").write_bytes(Path("data.npz").read_bytes()[:100])
    assert "not an .npz" in capture_error_message(train.main, ["--data=data.npz"], capsys)


def test_a_run_on_a_dataset_resumes_predicts_and_is_compared(monkeypatch, capsys):
    dataset = TensorDataset(torch.tensor(GRAY / 255)[:, None], torch.tensor(LABELS))
    flags = make_tiny_kwargs(data=dataset, epochs=4)
    whole = train.fit(**flags)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, 9)
        train.fit(**flags, out="run")
    assert has_same_weights(train.fit(resume="run").folder, whole.folder)
    assert f"accuracy {whole.result['test_acc']:.2f}% " in run_predict(capsys, "run", "--held-out")
    train.fit(**flags | dict(image_size=16, out="larger"))
    report.main(["run", "larger"])
    assert "| cannot tell |" in capsys.readouterr().out  # not "scored on other images"


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), np.asarray])
def test_an_image_folder_dataset_keeps_its_class_names(transform, tmp_path, capsys):
    train_set = ImageFolder(create_image_folder(tmp_path / "train", count=25), transform)
    test_set = ImageFolder(
        create_image_folder(tmp_path / "test", ["red"]), transform
    )  # its label is 0
    run = train.fit(**make_tiny_kwargs(data=(Subset(train_set, range(70)), test_set)))
    assert run.model.classes == ["blue", "green", "red"]
    lines = map(json.loads, run_predict(capsys, run.folder, "--held-out", "--json").splitlines())
    assert [line["true_label"] for line in lines] == ["red"] * 10
    assert "not scored: 64 training" in run_predict(capsys, run.folder, "train")  # --train-size


@pytest.mark.parametrize(
    "data, error, expected",
    [
        (iter([]), TypeError, "list_iterator"),
        ((GRAY, LABELS), TypeError, "ndarray"),
        ([{"image": GRAY[0]}], TypeError, "dict"),
        ([(GRAY[0] / 100, 0)], console.UserError, "float64 from"),
        ([], console.UserError, "empty"),
    ],
)
def test_bad_data_in_fit_is_named(data, error, expected):
    with pytest.raises(error, match=expected):
        train.fit(**make_tiny_kwargs(data=data))


def test_predict_takes_one_array_a_batch_or_a_list():
    model = classifier.load(train_tiny_run("run"))
    channels_last = COLOR[:5].transpose(0, 2, 3, 1)
    expected = model.predict([Image.fromarray(image) for image in channels_last])
    for images in (COLOR[:5], channels_last, torch.tensor(COLOR[:5]), list(COLOR[:5])):
        torch.testing.assert_close(model.predict(images), expected)
    for image in (COLOR[0], channels_last[0]):
        torch.testing.assert_close(model.predict(image), expected[:1])
    torch.testing.assert_close(model.predict(GRAY[:5])[:1], model.predict(GRAY[0]))
    for images, name in [
        (COLOR / 255, "float64"),
        ([b"png"], "bytes"),
        (3, "int"),
        ([None], "None"),
    ]:
        with pytest.raises(TypeError, match=name) as raised:
            model.predict(images)
        assert len(str(raised.value)) < 100


def test_three_gray_images_are_not_taken_for_one_color_image():
    np.savez("data.npz", x_train=GRAY, y_train=LABELS)
    model = classifier.load(train_tiny_run("run", "--data data.npz"))
    assert len(model.predict(list(GRAY[:3]))) == 3
    with pytest.raises(console.UserError, match=r"\(3, 8, 8\)"):
        model.predict(GRAY[:3])


def test_init_takes_a_model_file_under_any_name(tmp_path):
    parent = train_tiny_run("parent", model="modern")
    shutil.copy(parent / "model.pt", "sent.pt")
    create_image_folder(tmp_path / "photos")
    for name in ("parent", "sent.pt"):
        train.main([f"--init={name}", "--data=photos", "--epochs=1", f"--out=from-{name}"])
    assert has_same_weights("from-parent", "from-sent.pt")
