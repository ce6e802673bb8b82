import shlex

import pytest

import fixes
import predict
import report
import train
from conftest import (
    ROOT,
    capture_error_message,
    create_image_folder,
    resolve_flags,
    run_python,
    split_argv,
    train_tiny_run,
)
from vitladder import console, settings


def assert_values(argv, image_count=None, **expected):
    values = resolve_flags(argv.split(), image_count)
    assert {name: values[name] for name in expected} == expected


def test_the_defaults_are_the_recipe():
    assert_values("", model="vit", patch=4, width=384, depth=7, heads=6, drop_path=0.1)
    assert_values("", epochs=100, batch_size=512, lr=1e-3, weight_decay=0.05, warmup=10, clip=1)
    assert_values("", augment="rand", label_smoothing=0.1, mix=True, data="cifar10")
    assert_values("--model resnet18", width=64, lr=0.1, weight_decay=5e-4, warmup=0, clip=0)
    assert_values("--model crossvit", optimizer="muon", lr=0.004, weight_decay=0.1, clip=0)
    assert_values("--epochs 30", warmup=3)
    assert_values("--epochs 200", warmup=10)


def test_explicit_flags_win_over_a_preset():
    assert_values("--epochs 3 --preset demo --mix", epochs=3, mix=True, data="shapes", width=96)
    assert_values("--preset demo --model resnet18", data="shapes", lr=0.1, patch=None)
    assert_values("--preset fast --model vit", epochs=42, width=384, rope=None, optimizer="adamw")


@pytest.mark.parametrize("model", settings.MODELS)
def test_an_optimizer_brings_its_own_defaults(model):
    muon_lr = 0.004 if model == "crossvit" else 0.012
    for name, lr, warmup in (("adamw", 1e-3, 2), ("sgd", 0.1, 0), ("muon", muon_lr, 2)):
        for preset in ("", "--preset best"):
            assert_values(
                f"{preset} --model {model} --optimizer {name} --epochs 20", lr=lr, warmup=warmup
            )
    assert_values("--preset demo --optimizer muon", lr=0.012)


def test_defaults_suit_the_size_of_the_data():
    for argv in ("", "--preset cpu", "--preset fast", "--preset best", "--epochs 200"):
        assert resolve_flags(argv.split(), 45_000) == resolve_flags(argv.split())
    assert_values("--epochs 11 --batch-size 90", 180, batch_size=90, epochs=11)
    assert_values("--preset demo", 180, batch_size=16, epochs=46, warmup=4.6)


def test_the_photos_preset_sizes_itself():
    for count, image_count in {100: 1e5, 1000: 316_000, 10_000: 1e6, 100_000: 3_160_000}.items():
        values = resolve_flags(["--preset=photos"], count)
        assert values["epochs"] * values["epoch_size"] == pytest.approx(image_count, rel=0.01)
    assert_values("--preset photos", 100, mix=True, weight_decay=0.3, augment="rand")
    assert_values("--preset photos", 200_000, mix=False, weight_decay=0.1, augment="crop")
    assert_values("--preset photos --epochs 5", 1000, epoch_size=None)
    for size, patch in {8: 1, 28: 2, 32: 4, 48: 4, 64: 8, 104: 8, 128: 16, 224: 16}.items():
        assert_values(f"--preset photos --image-size {size}", patch=patch)


def test_pflops_changes_only_the_length(tmp_path):
    create_image_folder(tmp_path / "photos")
    train_tiny_run("parent", model="modern")
    for argv in (["--preset=photos"], ["--init=parent", "--data=photos"], []):
        expected = resolve_flags(argv, 200) | {"pflops": 0.01, "epoch_size": None}
        assert resolve_flags([*argv, "--pflops=0.01"], 200) == expected
    assert_values("--init parent --data photos --pflops 0.01", 200, lr=0.001)


@pytest.mark.parametrize(
    "flag, other_flags, cause",
    [
        ("--magnitude 20", "--preset cpu", "--augment crop"),
        ("--shift 8", "--augment none", "--augment none"),
        ("--no-flip", "--augment none", "--augment none"),
        ("--alternate", "--no-flip", "--no-flip"),
        ("--whiten", "--model modern --no-conv-stem", "--no-conv-stem"),
        ("--stem-width 9", "--model modern --patch 1", "--patch 1"),
        ("--calm 0.1", "--epochs 5", "--epochs 5"),
        ("--calm 0.5", "--augment crop --no-mix", "--augment crop --no-mix"),
        ("--mix", "--calm 0.9 --epochs 2", "--calm 0.9 --epochs 2"),
        ("--mix-skip 0.5", "--no-mix", "--no-mix"),
        ("--drop-path 0.5", "--depth 1", "--depth 1"),
        ("--schedule linear", "--warmup 3 --epochs 3", "--warmup 3 --epochs 3"),
        ("--progressive 0.1", "--model resnet18 --epochs 2", "--epochs 2"),
        ("--small-crop 0.1", "--model resnet18 --epochs 2", "--epochs 2"),
        ("--small-crop 0.5", "--model resnet18 --augment none", "--augment none"),
        ("--shift 3", "--preset cpu --epochs 2", "--small-crop 0.75 --epochs 2"),
        ("--layout classes", "", "--data cifar10"),
    ],
)
def test_a_flag_with_no_effect_is_refused_with_its_cause(flag, other_flags, cause, capsys):
    message = capture_error_message(train.main, split_argv(flag, other_flags), capsys)
    assert message.startswith(f"error: {flag} ") and message.endswith(f" {cause}\n")


def test_a_flag_can_be_inactive_because_of_the_size_of_the_data():
    assert resolve_flags(["--preset=photos", "--mix-skip=0.5"], 100)["mix"]
    with pytest.raises(console.FlagError, match="--no-mix"):
        resolve_flags(["--preset=photos", "--mix-skip=0.5"], 50_000)


@pytest.mark.parametrize(
    "argv",
    [
        "--patch 5", "--patch 0", "--heads 5", "--warmup 101", "--warmup -1", "--epochs 0",
        "--epochs 1.5", "--lr 0", "--lr nan", "--lr inf", "--drop-path 1", "--label-smoothing 2",
        "--batch-size -4", "--seed -1", "--clip -1", "--weight-decay -1", "--image-size 4",
        "--device cuda:99", "--device tpu", "--data nowhere", "--augment flags", "--preset none",
        "--patch 4 --model resnet18", "--drop-path 0 --model resnet18", "--epoch 3",
        "--patch 32 --model crossvit", "--heads 4 --width 20 --model crossvit", "--resume nowhere",
        "--init nowhere", "--resume a --out b", "--cuda-graphs --device cpu",
        "--train-size 10001 --data shapes --image-size 8",
        "--val-size 9999 --data shapes --image-size 8", "--data-url x --data shapes",
        "--rope", "--merge --model resnet18", "--patch 6 --image-size 24 --model modern",
        "--heads 4 --width 12 --model modern", "--pflops 0", "--pflops 1 --epoch-size 100",
        "--batch-size 1 --patch 32 --model modern", "--optimizer lion",
        "--epoch-size 1000000000000", "--pflops 1e300", "--pflops 9e6 --data shapes", "--lr 1e300",
        "--depth 1000000000", "--progressive 0.5", "--progressive 0.5 --model modern",
        "--small-crop 0.5", "--small-crop 0.5 --model modern", "--progressive 0.5 --preset cpu",
    ],
)  # fmt: skip
def test_a_bad_flag_is_named_in_one_line(argv, capsys, tmp_path):
    assert argv.split()[0] in capture_error_message(train.main, argv.split(), capsys)
    assert not list(tmp_path.iterdir())


def test_the_report_does_not_load_torch():
    process = run_python("-X", "importtime", ROOT / "report.py", ROOT / "results/full/lr.jsonl")
    assert process.returncode == 0 and "accuracy" in process.stdout
    assert "torch" not in process.stderr


@pytest.mark.parametrize("main", [train.main, predict.main, report.main, fixes.main])
def test_each_command_has_help(main, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--help"])
    assert stop.value.code == 0 and "usage:" in capsys.readouterr().out


def test_help_is_grouped_and_shows_defaults():
    text = " ".join(train.build_parser().format_help().split())
    assert "optimizer: --epochs N" in text
    assert "(default: adamw 0.001, sgd 0.1, muon 0.012, crossvit 0.004)" in text
    assert "(default: vit 384, resnet18 64, crossvit 256, modern 128)" in text


@pytest.mark.parametrize(
    "argv",
    [
        "", "--preset demo --seed 3", "--model resnet18 --no-mix --warmup 10",
        "--lr 1e-7 --warmup 0", "--preset cpu", "--preset best --optimizer adamw --pflops 2",
        "--model resnet18 --optimizer muon --lr 0.1",
    ],
)  # fmt: skip
def test_a_command_gives_its_settings_back(argv):
    values = settings.omit_keys(resolve_flags(argv.split()), "preset", "seed")
    again = resolve_flags(shlex.split(settings.format_command(values))[2:])
    assert settings.omit_keys(again, "preset", "seed") == values
