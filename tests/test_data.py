import os
import shutil
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import classifier
import predict
import report
import train
from conftest import (
    create_image_folder,
    load_data,
    make_tiny_argv,
    train_tiny_run,
)
from vitladder import console, settings
from vitladder.data import image_io, splits
from vitladder.runtime import devices


def get_pixel_set(split):
    return {image.numpy().tobytes() for image in split.images}


def test_subsets_are_balanced_nested_and_apart_from_what_is_scored():
    whole, test = load_data("shapes", image_size=8)
    assert not get_pixel_set(whole) & get_pixel_set(test)
    small, val = load_data("shapes", image_size=8, train_size=50, val_size=200)
    large, same_val = load_data("shapes", image_size=8, train_size=505, val_size=200)
    assert small.labels.bincount().tolist() == [5] * 10
    assert set(large.labels.bincount().tolist()) == {50, 51}
    assert val.labels.bincount().tolist() == [20] * 10
    assert get_pixel_set(small) < get_pixel_set(large) < get_pixel_set(whole) - get_pixel_set(val)
    assert get_pixel_set(val) == get_pixel_set(same_val) < get_pixel_set(whole)


def test_channel_statistics():
    images = torch.randint(256, (30, 3, 5, 5), dtype=torch.uint8)
    images[:, 1] //= 3
    mean, std = splits.compute_channel_statistics(images)
    assert mean == pytest.approx((images / 255).mean((0, 2, 3)).tolist(), abs=1e-5)
    assert std == pytest.approx((images / 255).std((0, 2, 3), correction=0).tolist(), abs=1e-5)
    assert min(splits.compute_channel_statistics(images * 0)[1]) > 0


def test_a_set_too_large_for_the_device_stays_in_ram(monkeypatch):
    split = load_data("shapes", image_size=8)[1]
    assert split.to(torch.device("meta")).images.is_meta
    monkeypatch.setattr(devices, "get_available_bytes", lambda device: split.images.nbytes)
    assert split.to(torch.device("meta")).images.is_cpu


def make_gradient_image():
    """Smooth, so that JPEG keeps it, and unlike itself when turned or mirrored."""
    y, x = np.mgrid[:48, :64]
    return Image.fromarray(np.stack([4 * x, 5 * y, 255 - 2 * x - 2 * y], axis=-1).astype(np.uint8))


def read_pixels(path, size, resize_mode="squash"):
    image = image_io.decode_image(path, size, resize_mode)
    return image_io.stack_images([image], {})[0].permute(1, 2, 0)


def get_max_error(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


@pytest.mark.parametrize(
    "name, mode, tolerance",
    [
        ("a.bmp", "RGB", 0), ("a.TIF", "RGB", 0), ("a.png", "RGBA", 0), ("a.tiff", "CMYK", 0),
        ("a.JPG", "RGB", 8), ("a.jpeg", "CMYK", 8), ("a.webp", "RGB", 12), ("a.gif", "RGB", 16),
        ("a.avif", "RGB", 12), ("кошка 猫.png", "P", 30),
    ],
)  # fmt: skip
def test_formats_give_the_same_image(name, mode, tolerance):
    make_gradient_image().save("clean.png")
    make_gradient_image().convert(mode).save(name)
    assert get_max_error(read_pixels(name, 16), read_pixels("clean.png", 16)) <= tolerance


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation, turn", [(3, 180), (6, 90), (8, 270)])
def test_a_phones_rotation_is_undone(orientation, turn, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    make_gradient_image().rotate(turn, expand=True).save(f"turned.{suffix}", exif=exif)
    make_gradient_image().save("clean.png")
    assert get_max_error(read_pixels(f"turned.{suffix}", 16), read_pixels("clean.png", 16)) <= 12


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm", "float.tif", "alpha.png"])
def test_gray_of_any_depth(name):
    gray = make_gradient_image().convert("L")
    gray.convert("RGB").save("clean.png")
    {
        "deep": Image.fromarray(np.asarray(gray).astype(np.uint16) * 257),
        "float": Image.fromarray(np.asarray(gray, np.float32) / 255),
        "alpha": gray.convert("LA"),
    }[name.split(".")[0]].save(name)
    assert (
        get_max_error(
            read_pixels(name, 16, "center_crop"), read_pixels("clean.png", 16, "center_crop")
        )
        == 0
    )
    assert (
        get_max_error(read_pixels(name, 16), read_pixels("clean.png", 16)) <= 1
    )  # it is rounded after it is scaled


def test_what_is_transparent_is_white():
    Image.new("RGBA", (9, 9), (10, 200, 30, 0)).save("alpha.png")
    Image.new("P", (9, 9), 0).save("palette.png", transparency=0)
    for name in ("alpha.png", "palette.png"):
        assert np.asarray(read_pixels(name, 8)).min() == 255


def test_any_aspect_is_kept_whole():
    wide = Image.new("RGB", (3000, 1000), "red")
    wide.paste("blue", (800, 0, 2200, 1000))
    wide.save("wide.jpg")
    assert get_max_error(read_pixels("wide.jpg", 32), wide.resize((32, 32))) <= 3
    assert (
        get_max_error(
            read_pixels("wide.jpg", 32, "center_crop"), Image.new("RGB", (32, 32), "blue")
        )
        <= 3
    )
    Image.new("RGB", (1, 40), "blue").save("sliver.png")
    assert get_max_error(read_pixels("sliver.png", 32), Image.new("RGB", (32, 32), "blue")) == 0


def test_ignored_files_changes_nothing(tmp_path):
    photos = create_image_folder(tmp_path / "photos")
    clean = splits.load_splits(settings.DataConfig(str(photos))).hash_tensors()
    for name in (".DS_Store", "red/._0.png", "red/Thumbs.db", "red/desktop.ini", "README.txt"):
        (photos / name).write_bytes(b"\0\5\26\7")
    for name in (".ipynb_checkpoints", "red/.ipynb_checkpoints", "__MACOSX", "$RECYCLE.BIN"):
        shutil.copytree(photos / "blue", photos / name)
    assert splits.load_splits(settings.DataConfig(str(photos))).hash_tensors() == clean


def test_plain_class_directories_get_a_part_of_each_class_held_out(tmp_path):
    photos = create_image_folder(
        create_image_folder(tmp_path / "photos", ["red", "train"], 30), ["blue"], 2
    )
    train, test = load_data(photos)
    assert train.classes == ["blue", "red", "train"]
    assert (train.labels.bincount().tolist(), test.labels.bincount().tolist()) == (
        [1, 27, 27],
        [1, 3, 3],
    )
    assert not get_pixel_set(train) & get_pixel_set(test)


@pytest.mark.parametrize("split", ["val", "valid", "Test"])
def test_classes_are_matched_by_name(split, tmp_path):
    create_image_folder(tmp_path / "train", ["blue", "café", "red"])
    create_image_folder(tmp_path / split, [unicodedata.normalize("NFD", "café"), "RED"], 2)
    train, test = load_data(tmp_path)
    assert len(train) == 30 and test.labels.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    "corrupt, named",
    [
        (lambda root: (root / "train/empty").mkdir(), "class empty"),
        (lambda root: (root / "train/green").symlink_to("gone"), "green is a broken link"),
        (lambda root: create_image_folder(root / "val", ["new"]), "val/new"),
        (lambda root: shutil.rmtree(root / "train/blue"), "only the class red"),
        (lambda root: (root / "val").rename(root / "other"), "--data .*train$"),
        (lambda root: (root / "train").rename(root / "first"), "--layout classes"),
    ],
)  # fmt: skip
def test_a_faulty_directory_is_named(corrupt, named, tmp_path):
    for split in ("train", "val"):
        create_image_folder(tmp_path / split, ["blue", "red"], 2)
    corrupt(tmp_path)
    with pytest.raises(console.UserError, match=named):
        load_data(tmp_path)


def test_a_set_that_cannot_fit_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.delattr(image_io, "decode_images")
    with pytest.raises(console.UserError, match=r"30 images .* 90000\.0 GB.*--image-size"):
        load_data(create_image_folder(tmp_path / "photos"), image_size=10**6)


@pytest.mark.parametrize(
    "train, test",
    [
        ("training_set/training_set", "test_set/test_set"), ("seg_train", "seg_test"),
        ("set/set/Train", "set/set/eval"), ("trainingSet", "testSet"), ("train2017", "val2017"),
    ],
)  # fmt: skip
def test_the_usual_layouts(train, test, tmp_path):
    create_image_folder(tmp_path / train, ["blue", "red"], 5)
    create_image_folder(tmp_path / test, ["red"], 2)
    train, test = load_data(tmp_path)
    assert (train.classes, len(train), test.labels.tolist()) == (["blue", "red"], 10, [1, 1])


def test_an_unlabelled_test_directory_is_left_out_aloud(tmp_path, capsys):
    create_image_folder(tmp_path / "train", ["blue", "red"])
    create_image_folder(tmp_path, ["test"], 7)
    assert list(map(len, load_data(tmp_path))) == [18, 2]
    assert "7 files are skipped" in capsys.readouterr().out


def test_folders_that_share_subdirectories_are_classes_only_if_told(tmp_path):
    for name in ("cats", "dogs"):
        create_image_folder(tmp_path / name, ["day", "night"])
    with pytest.raises(console.UserError, match="cats, dogs are classes or splits"):
        load_data(tmp_path)
    assert load_data(tmp_path, layout="classes")[0].classes == ["cats", "dogs"]


def test_two_spellings_of_a_class_are_one_class(tmp_path, capsys):
    create_image_folder(
        tmp_path, ["café", unicodedata.normalize("NFD", "café"), "Red", "red", "A", "a"]
    )
    train, _ = load_data(tmp_path)
    counts = dict(zip(train.classes, train.labels.bincount().tolist(), strict=True))
    assert counts == {"A": 9, "a": 9, "Red": 18, "café": 18}
    assert capsys.readouterr().out.count("joins the class") == 2


def test_what_a_viewer_shows_is_read_and_the_rest_is_counted(tmp_path, capsys):
    create_image_folder(tmp_path, ["blue", "red"])
    make_gradient_image().save("red/download", "JPEG")
    make_gradient_image().save("red/cut.jpg")
    os.truncate("red/cut.jpg", os.path.getsize("red/cut.jpg") - 50)
    (tmp_path / "red/bad.jpg").write_text("text")
    (tmp_path / "red/link.png").symlink_to("gone")
    (tmp_path / "red/loop").symlink_to(tmp_path)
    assert sum(map(len, load_data(tmp_path))) == 22
    out = capsys.readouterr().out
    assert "2 files are skipped" in out and "bad.jpg" in out and "link.png" in out


def test_a_rotated_photo_with_an_odd_tag_is_upright():
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"96")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    make_gradient_image().rotate(90, expand=True).save("odd.jpg", exif=exif)
    assert get_max_error(read_pixels("odd.jpg", 16), make_gradient_image().resize((16, 16))) <= 12


@pytest.mark.parametrize(
    "dtype, black, white",
    [
        ("u2", 0, 1023), ("u2", 0, 4095), ("u2", 0, 65535), ("u2", 30000, 31000), ("i4", -900, 255),
        ("f4", 0, 1), ("f4", 0, 255), ("f4", -1, 1), ("f4", 0, 1e-4), ("f4", 280, 310),
    ],
)  # fmt: skip
def test_deep_images_keep_their_contrast_and_their_differences(dtype, black, white, tmp_path):
    rng, paths = np.random.default_rng(0), []
    for name, top in (("bright", 1), ("dark", 0.4)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(10):
            paths.append(tmp_path / f"photos/{name}/{i}.tif")
            values = black + (white - black) * top * rng.random((8, 8))
            Image.fromarray(values.astype(dtype)).save(paths[-1])
    train, _ = load_data(tmp_path / "photos", image_size=8)
    means = [train.images[train.labels == i].float().mean().item() for i in (0, 1)]
    assert means == pytest.approx([127, 51], abs=10)
    model = classifier.load(train_tiny_run(tmp_path / "run", "--train-size 9 --data photos"))
    read_again = {
        image.numpy().tobytes() for batch, _ in model.load_batches(paths, 1) for image in batch
    }
    assert get_pixel_set(train) < read_again


def test_the_runs_and_maps_inside_a_directory_are_no_classes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(create_image_folder(tmp_path / "photos", count=30))
    train.main(make_tiny_argv("--data ."))
    [run] = Path("runs").iterdir()
    report.main(["runs"])
    predict.main([str(run), "red/0.png", "--attention", "maps"])
    capsys.readouterr()
    train.main(make_tiny_argv("--data ."))
    assert "finished already" in capsys.readouterr().out
