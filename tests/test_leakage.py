"""Copies of images, conflicting labels, and directories that are not classes."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile

import train
from conftest import (
    capture_error_message,
    create_image_folder,
    load_data,
    resolve_flags,
    run_predict,
    train_tiny_run,
)
from vitladder import console
from vitladder.data import duplicates, image_io


def make_smooth_image(rng, size=96):
    pixels = rng.integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((size, size))


def write_images(directory, count, size=96, seed=0):
    rng = np.random.default_rng(seed)
    for name in ("cats", "dogs"):
        Path(directory, name).mkdir(parents=True)
        for index in range(count):
            make_smooth_image(rng, size).save(Path(directory, name, f"{index}.jpg"))
    return Path(directory).resolve()


def get_originals(split):
    return {name.replace(" (1)", "") for name in split.names}


def compute_sketches(images):
    decoded = [image_io.decode_image(image, 32) for image in images]
    return duplicates.compute_sketches(image_io.stack_images(decoded, {}))


@pytest.mark.parametrize("seed", range(3))
def test_resized_and_reencoded_copies_match_their_original_and_nothing_else(seed):
    rng = np.random.default_rng(seed)
    originals, copies = [make_smooth_image(rng) for _ in range(200)], []
    for image in originals[:100]:
        buffer, size = io.BytesIO(), int(rng.integers(32, 200))
        image.resize((size, size)).save(buffer, "JPEG", quality=int(rng.integers(50, 96)))
        copies.append(Image.open(buffer))
    queries, references = duplicates.find_copies(
        compute_sketches(copies), compute_sketches(originals)
    )
    assert queries.tolist() == references.tolist() == list(range(100))


def test_flat_images_and_a_fixed_background_are_not_copies():
    rng = np.random.default_rng(0)
    background = np.asarray(make_smooth_image(rng, 32))
    noisy = (background + rng.normal(0, 9, (300, 32, 32, 3))).clip(0, 255).astype(np.uint8)
    flat = [
        Image.new("RGB", (32, 32), (level, 255 - level, 7 * level % 256))
        for level in range(0, 256, 4)
    ]
    for images in ([Image.fromarray(pixels) for pixels in noisy], flat):
        sketches = compute_sketches(images)
        assert not len(duplicates.find_copies(sketches[::2], sketches[1::2])[0])


@pytest.mark.parametrize("val_size", [None, 10])
def test_an_automatic_split_keeps_copies_on_one_side(val_size, capsys):
    photos = write_images("photos", 50)
    for path in list(photos.glob("*/*")):
        Image.open(path).resize((70, 70)).save(path.with_stem(f"{path.stem} (1)"), quality=85)
    train_split, evaluation = load_data(photos, val_size=val_size)
    assert len(evaluation) >= 10 and not get_originals(train_split) & get_originals(evaluation)
    assert "copies of held-out images" in capsys.readouterr().out
    stored_train, stored_evaluation = load_data(photos, val_size=val_size, split_version=2)
    assert get_originals(stored_train) & get_originals(
        stored_evaluation
    )  # an old run's split stays


def test_png_conversions_are_scored_neither_by_the_run_nor_by_its_child(capsys):
    write_images("photos/train", 5, size=640)
    write_images("photos/val", 2, seed=1)
    write_images("other/train", 5, seed=2)
    for path in Path("photos/train").glob("*/*"):
        Image.open(path).save(Path("photos/val", path.parent.name, f"copy-{path.stem}.png"))
    shutil.copytree("photos/val", "other/val")
    parent = train_tiny_run("parent", "--data photos --train-size 10 --image-size 32")
    assert "10 held-out images are also trained on" in capsys.readouterr().out
    assert "not scored: 10 training" in run_predict(capsys, parent, "photos/val")
    shutil.rmtree("photos")
    train.main(
        ["--init=parent/model.pt", "--data=other", "--image-size=16", "--epochs=1", "--out=child"]
    )
    lines = run_predict(capsys, "child", "--held-out", "--json").splitlines()
    paths = [Path(json.loads(line)["path"]) for line in lines]
    assert len(paths) == 4 and all(path.is_file() and path.suffix == ".jpg" for path in paths)


def test_identical_images_with_different_labels_are_named(capsys):
    photos = write_images("photos", 10)
    shutil.copy(photos / "cats/3.jpg", photos / "dogs/copy.jpg")
    load_data(photos)
    assert f"{photos / 'cats/3.jpg'} = {photos / 'dogs/copy.jpg'}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "directories",
    [
        ["cats", "dogs", "pets/cats", "pets/dogs"],
        ["cats", "dogs", "test/cats", "test/dogs"],
        ["cats", "dogs", "val"],
        ["images", "annotations/trimaps"],
        ["JPEGImages", "SegmentationClass"],
        ["train/images", "train/masks", "val/images", "val/masks"],
    ],
)
def test_a_directory_that_may_not_be_a_class_is_refused_with_the_flag_to_add(directories, tmp_path):
    create_image_folder(tmp_path, directories, count=3)
    with pytest.raises(console.UserError, match="--layout nested"):
        load_data(tmp_path)
    classes = load_data(tmp_path, layout="nested")[0].classes
    assert load_data(tmp_path, split_version=2)[0].classes == classes


def test_an_image_that_turns_blank_is_named(capsys):
    photos = write_images("photos", 3)
    icon = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(icon).ellipse((8, 8, 20, 20), fill="white")
    icon.save(photos / "cats/icon.png")
    assert sum(map(len, load_data(photos))) == 6
    assert "icon.png (blank" in capsys.readouterr().out
    (photos / "icons").mkdir()
    icon.save(photos / "icons/icon.png")
    assert "transparent" in capture_error_message(train.main, ["--data", photos], capsys)


def test_the_size_limit_is_ours_and_pillows_settings_are_restored(monkeypatch):
    Image.new("RGB", (100, 100)).save("large.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    [decoded] = image_io.decode_images(["large.png"], 8, "squash")
    assert decoded.pixels.shape == (8, 8, 3)
    assert Image.MAX_IMAGE_PIXELS == 10 and not ImageFile.LOAD_TRUNCATED_IMAGES
    monkeypatch.setattr(image_io, "MAX_PIXELS", 9000)
    [reason] = image_io.decode_images(["large.png"], 8, "squash")
    assert "9000 pixels" in reason


@pytest.mark.slow
def test_a_phones_largest_photo_is_read():
    Image.new("L", (16_320, 12_240), 90).save("phone.jpg")
    [decoded] = image_io.decode_images(["phone.jpg"], 8, "squash")
    assert (decoded.pixels == 90).all()


@pytest.mark.parametrize("size", [*range(8, 40, 3), 150, 160, 255, 299, 1000])
def test_the_photos_preset_has_the_usual_token_count_or_names_sizes_that_do(size):
    sizes = [size]
    try:
        resolve_flags(["--preset=photos", f"--image-size={size}"])
    except console.FlagError as error:
        sizes = [int(text) for text in str(error).split("use ")[1].split(" or ")]
    for size in sizes:
        assert 8 <= size / resolve_flags(["--preset=photos", f"--image-size={size}"])["patch"] < 16


def test_the_output_gives_the_passes_that_are_really_trained(capsys):
    train_tiny_run("run", "--train-size 16 --epoch-size 96")
    output = capsys.readouterr().out
    assert "12 passes" in output and "(pass 6.0)" in output
