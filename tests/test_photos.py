"""A user's own images: honest scores, defaults that suit the set, and fine-tuning."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import classifier
import train
from conftest import (
    ROOT,
    TINY_MODELS,
    capture_error_message,
    create_image_folder,
    create_trainer,
    load_data,
    make_tiny_argv,
    read_result,
    resolve_flags,
    run_predict,
    train_tiny_run,
    train_until_interrupt,
)
from vitladder.data import image_io
from vitladder.reporting import results
from vitladder.training import finetune, progress


def load_run_splits(*argv):
    return create_trainer(argv).splits


def get_pixel_set(split):
    return {image.numpy().tobytes() for image in split.images}


def make_argv(photos, *flags):
    return [
        *TINY_MODELS["vit"].split(),
        "--image-size=8",
        "--epochs=1",
        "--data",
        str(photos),
        *flags,
    ]


def reorganize_files(photos):
    """Add, remove, rename and convert."""
    for path in list(create_image_folder(photos.with_name("flags"), count=3).glob("*/*")):
        path.rename(photos / path.parent.name / f"0000-{path.name}")
    for directory in photos.iterdir():
        (directory / "5.png").unlink()
        (directory / "6.png").rename(directory / "z.png")
        Image.open(directory / "7.png").save(directory / "7.bmp")
    return photos.rename(photos.with_name("moved"))


@pytest.mark.parametrize("flags", [[], ["--val-size=9"]])
def test_no_generation_scores_what_an_ancestor_trained_on(flags, tmp_path, capsys):
    photos = create_image_folder(tmp_path / "photos", count=40)
    seen = get_pixel_set(load_run_splits(*make_argv(photos, *flags)).train)
    train.main(make_argv(photos, *flags, "--out=parent"))
    photos = reorganize_files(photos)
    for parent, child in (("parent", "child"), ("child", "grandchild")):
        argv = make_argv(photos, "--init", parent, "--train-size=30", "--out", child)
        run_splits = load_run_splits(*argv)
        assert len(run_splits.eval) >= 6 and not get_pixel_set(run_splits.eval) & (
            seen | get_pixel_set(run_splits.train)
        )
        seen |= get_pixel_set(run_splits.train)
        train.main(argv)
    result = read_result(tmp_path / "grandchild")
    assert ("val_acc" in result) == bool(flags)  # the parent's validation split stays one
    for name in ("parent", "child"):
        shutil.rmtree(name)
    expected = f"accuracy {results.get_accuracy(result):.2f}% "
    assert expected in run_predict(capsys, "grandchild", "--held-out")


def test_the_test_set_is_scored_when_asked_for_and_stays_whole(tmp_path, capsys):
    parent = train_tiny_run(tmp_path / "parent", "--val-size 30")
    assert len(load_run_splits(*make_tiny_argv("--init", parent)).eval) == 30
    assert len(load_run_splits(*make_tiny_argv("--val-size 0 --init", parent)).eval) == 50
    train.main(make_argv("shapes", "--out=all"))
    assert "no image is left" in capture_error_message(
        train.main, make_argv("shapes", "--init=all", "--val-size=9"), capsys
    )


def test_copies_of_training_images_are_not_scored(tmp_path, capsys):
    create_image_folder(tmp_path / "photos/train", count=22)
    val = create_image_folder(tmp_path / "photos/val", count=2)
    Image.open(tmp_path / "photos/train/red/3.png").save(val / "red/copy.tif")
    assert len(load_run_splits(*make_argv("photos")).eval) == 6
    assert "1 held-out images are also trained on" in capsys.readouterr().out
    train.main(make_argv("photos", "--out=run"))
    out = run_predict(capsys, "run", val)
    assert "not scored: 1 training image" in out and "of 6)" in out


def test_a_fingerprint_ignores_the_image_size_and_knows_a_built_in_image():
    split = load_data("shapes", image_size=8)[1]
    Image.fromarray(split.images[3].permute(1, 2, 0).numpy()).save("shape.png")
    assert image_io.decode_image("shape.png", 32).pixel_hash == split.image_hashes[3]
    Image.effect_noise((2100, 2100), 50).save("large.jpg")
    assert len({image_io.decode_image("large.jpg", size).pixel_hash for size in (8, 64, 300)}) == 1


def test_a_resumed_fine_tuning_keeps_its_split_without_its_parent(tmp_path, monkeypatch):
    photos = create_image_folder(tmp_path / "photos", count=40)
    parent = train_tiny_run(tmp_path / "parent", "--train-size 100 --data", photos)
    argv = ("--data", reorganize_files(photos), "--init", parent)
    directory = train_until_interrupt(tmp_path / "run", *argv)
    before = classifier.load(parent).spec["trained_on"]
    shutil.rmtree(parent)
    train.main(["--resume", str(directory)])
    assert torch.isin(before, classifier.load(directory).spec["trained_on"]).all()


def test_a_directory_is_flipped_only_if_asked_and_built_in_data_unless_asked(tmp_path):
    ramp = np.tile(np.arange(32, dtype=np.uint8) * 7, (32, 1))
    for name in ("left", "right"):
        (tmp_path / "ramps" / name).mkdir(parents=True)
        for i in range(20):
            Image.fromarray(ramp + i + (name == "left") * 20).save(f"ramps/{name}/{i}.png")

    def mirrored(*flags):
        trainer = create_trainer(
            make_argv(tmp_path / "ramps", "--image-size=32", "--augment=crop", "--no-mix", *flags)
        )
        images = torch.cat([x for x, _ in trainer.iterate_batches()])
        return (images[:, 0, 0, 10] > images[:, 0, 0, 20]).float().mean()

    assert mirrored() == 0 and 0.2 < mirrored("--flip") < 0.8
    assert resolve_flags([])["flip"] and not resolve_flags(["--no-flip"])["flip"]


@pytest.mark.parametrize("model", ["resnet18", "modern"])
def test_a_short_run_saves_the_statistics_of_its_final_weights(model, tmp_path):
    argv = "--epochs 1 --batch-size 64 --precision fp32"
    saved = classifier.load(train_tiny_run(tmp_path / "run", argv, model=model))
    images = load_run_splits(*make_tiny_argv(argv, model=model)).train.images
    torch.testing.assert_close(saved(images), saved.train()(images), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("model", TINY_MODELS)
def test_a_new_head_starts_fitted_at_another_image_size(model, tmp_path):
    parent = train_tiny_run(tmp_path / "parent", "--width 16", model=model)
    photos = create_image_folder(tmp_path / "photos", count=30)
    argv = ["--init", parent, "--data", photos, "--image-size=16", "--epochs=1", "--lr=1e-9"]
    trainer = create_trainer(argv)
    assert (
        train.evaluate(trainer.model.eval(), trainer.splits, trainer.plan, "cpu")["test_acc"] > 85
    )
    train.main([*map(str, argv), "--out=child"])
    assert classifier.load("child").predict([photos / "red/0.png"]).shape == (1, 3)


def test_positions_are_stretched_over_the_new_grid():
    rows, columns = torch.meshgrid(torch.arange(4.0), torch.arange(4.0), indexing="ij")
    grid = torch.stack([rows, columns], -1)
    with_class = torch.cat([torch.full((1, 2), 9.0), grid.flatten(0, 1)])[None]
    new = finetune.interpolate_pos_embed(with_class, 4, (1, 65, 2))[0]
    assert new[0].tolist() == [9, 9] and new[1 + 7].tolist() == pytest.approx([0, 3], abs=0.3)
    assert torch.equal(
        finetune.interpolate_pos_embed(grid[None], 4, (1, 8, 8, 2)).flatten(0, 2), new[1:]
    )


def test_a_lopsided_set_shows_that_nothing_was_learned(tmp_path, capsys):
    create_image_folder(
        create_image_folder(tmp_path / "photos", ["sound"], 90), ["faulty"], 10
    )  # both are blue noise
    train.main(make_argv("photos", "--epochs=5", "--lr=0.01", "--out=run"))
    out = capsys.readouterr().out
    assert "faulty (9), sound (81)" in out and "no better than chance" in out
    for text in (out, run_predict(capsys, "run", "--held-out")):
        assert "balanced accuracy 50.00%" in text and "90.00%; never predicted: faulty" in text


def test_only_a_real_stall_is_called_one():
    def has_stalled(path):
        logs = [run.log for run in results.find_runs(ROOT / "results" / path)]
        assert logs
        return any(progress.is_stalled(log[:n], 10) for log in logs for n in range(len(log) + 1))

    assert has_stalled("full/lr/2e-3-no-warmup") and has_stalled("small/lr/8e-3-no-warmup")
    assert has_stalled("small/stall/16e-3") and not has_stalled("small/stall/16e-3-qk-norm")
    assert not has_stalled("full/ladder") and not has_stalled("small/ladder")
    assert not progress.is_stalled([{"train_loss": 0.69, "test_acc": 50}] * 9, 2)  # a slow start


def test_a_model_that_learns_gets_no_warning_and_one_that_memorises_is_told(tmp_path, capsys):
    train.main(make_argv(create_image_folder(tmp_path / "colors"), "--epochs=12", "--lr=0.01"))
    assert "warning" not in capsys.readouterr().out
    create_image_folder(tmp_path / "swapped/train", ["blue", "red"])
    val = create_image_folder(tmp_path / "swapped/val", ["red", "x"])  # x is blue
    (val / "red").rename(val / "blue")
    (val / "x").rename(val / "red")
    train.main(make_argv("swapped", "--epochs=12", "--lr=0.01", "--no-mix", "--augment=none"))
    [warning] = [line for line in capsys.readouterr().out.splitlines() if "warning" in line]
    assert "train accuracy is 100%" in warning


def test_a_repeated_fine_tuning_is_found_finished(tmp_path, capsys):
    argv = make_argv(
        create_image_folder(tmp_path / "photos"), "--init", str(train_tiny_run("parent"))
    )
    train.main(argv)
    train.main(argv)
    assert "finished already" in capsys.readouterr().out
