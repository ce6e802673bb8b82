"""ladder.sh and studies/, mostly with a fake interpreter that records its arguments."""

import os
import shlex
import signal
import subprocess
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import classifier
from conftest import (
    MODERN_EXTRAS,
    MODERN_PARTS,
    ROOT,
    copy_source_tree,
    make_tiny_argv,
    resolve_flags,
    split_argv,
)
from test_models import count_pflops
from tests.test_verdict import parse_table
from vitladder.training.optimizers import OPTIMIZERS

BASH = os.environ.get("TEST_BASH", "bash")
FAKE_PYTHON = """#!/bin/sh
case "$1" in *report.py) echo "$*" >> reports; exit ;; esac
echo "gpu=$CUDA_VISIBLE_DEVICES $*" >> calls
case "$*" in *$FAILING*) exit 1 ;; esac
trap 'sleep 0.3; echo stopped >> calls; exit 130' TERM
sleep "${PAUSE:-0}" & wait
"""


def run_ladder(*argv, script=ROOT / "ladder.sh"):
    return subprocess.run([BASH, script, *argv], capture_output=True, text=True, timeout=300)


def list_runs(*argv):
    """Each command's settings. Every one must be accepted by train.py."""
    process = run_ladder("--list", *argv)
    assert process.returncode == 0, process.stderr
    return [parse_command(line) for line in process.stdout.splitlines()]


@cache
def parse_command(line):
    return SimpleNamespace(**resolve_flags(shlex.split(line)[2:]))


def list_rungs(*argv):
    return {Path(args.out).parent.name: args for args in list_runs("--seeds", "0", *argv)}


def diff_flags(first, second):
    names = vars(first).keys() - {"out", "keep_old", "data_dir"}
    return {name for name in names if getattr(first, name) != getattr(second, name)}


@pytest.fixture
def calls_file(tmp_path, monkeypatch):
    (tmp_path / "fake python").write_text(FAKE_PYTHON)
    (tmp_path / "fake python").chmod(0o755)
    monkeypatch.setenv("PYTHON", str(tmp_path / "fake python"))
    monkeypatch.setenv("FAILING", "no-such-rung")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "calls"


@pytest.mark.parametrize("size", ["full", "small", "smoke"])
def test_each_rung_changes_one_flag(size):
    rungs = list_rungs("--size", size)
    climb = list(rungs.values())[1:9]
    assert [diff_flags(*pair) for pair in pairwise(climb)] == [
        {name}
        for name in ("augment", "patch", "warmup", "label_smoothing", "mix", "drop_path", "epochs")
    ]
    assert diff_flags(rungs["longer"], rungs["longer-bare"]) == {
        "label_smoothing",
        "mix",
        "drop_path",
    }
    assert diff_flags(rungs["longer"], rungs["crossvit"]) <= {"model", "width", "depth", "heads"}
    assert diff_flags(rungs["resnet-plain"], rungs["resnet-augmented"]) == {
        "augment",
        "label_smoothing",
        "mix",
    }
    assert all(args.out.startswith(f"runs/{size}/ladder/") for args in rungs.values())


def test_the_top_rung_is_the_headline_command():
    headline = SimpleNamespace(
        **resolve_flags(["--patch", "4", "--warmup", "10", "--epochs", "200"])
    )
    assert not diff_flags(list_rungs()["longer"], headline)


def test_the_side_studies():
    patch4 = list_rungs()["patch4"]
    rates = list_runs("lr")
    assert [(a.lr, a.warmup) for a in rates] == [
        (r, w) for r in (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3) for w in (0, 5)
    ]
    assert all(
        a.epochs == 30 and diff_flags(a, patch4) <= {"lr", "warmup", "epochs"} for a in rates
    )
    subsets = list_runs("data")
    assert [a.train_size for a in subsets[::3]] == [5000, 12_500, 25_000, 50_000]
    assert {(a.model, a.epochs, a.epoch_size, a.warmup) for a in subsets} == {
        ("vit", 100, 50_000, 10),
        ("resnet18", 100, 50_000, 0),
        ("modern", 100, 50_000, 10),
    }
    cures = list(list_rungs("stall").values())
    assert [diff_flags(*pair) for pair in zip(cures[::2], cures[1::2], strict=True)] == [
        {"qk_norm"}
    ] * 2
    assert not any(getattr(cures[0], name) for name in MODERN_PARTS + MODERN_EXTRAS)
    assert diff_flags(cures[0], rates[6]) == {"model", *MODERN_PARTS, *MODERN_EXTRAS}


@pytest.mark.parametrize("study", ["ladder", "lr", "stall", "data"])
def test_small_is_the_full_schedule_on_a_tenth_of_the_images(study):
    def schedule(args):
        images, an_epoch = args.train_size or 50_000, args.epoch_size or 50_000
        passes = [length * an_epoch / images for length in (args.epochs, args.warmup)]
        return images, images / args.batch_size, *passes, args.lr

    for full, small in zip(list_runs(study), list_runs(study, "--size", "small"), strict=True):
        images, steps, *others = schedule(small)
        assert (10 * images, pytest.approx(steps, rel=0.03), *others) == schedule(full)


@pytest.mark.parametrize("size", ["full", "small", "smoke"])
def test_the_second_ladder_changes_one_thing_at_a_time_at_one_cost(size):
    rungs = list_rungs("modern", "--size", size)
    climb = list(rungs.values())[:11]
    assert [diff_flags(*pair) for pair in pairwise(climb)] == [
        {"schedule"},
        {"optimizer", *OPTIMIZERS["muon"].defaults},
        {"model", *MODERN_PARTS, *MODERN_EXTRAS},
        *({name} for name in MODERN_PARTS),
    ]
    assert not any(getattr(rungs["mean"], name) for name in MODERN_PARTS + MODERN_EXTRAS)
    assert rungs["resnet"].pflops == rungs["vit"].pflops is not None


@pytest.mark.parametrize("size", ["full", "small"])
def test_the_second_ladder_ends_on_its_last_rung_scaled_up_and_its_equals(size):
    rungs = list_rungs("modern", "--size", size)
    top = rungs["preset"]
    assert not diff_flags(top, rungs["depthwise"]) & {
        "model",
        "optimizer",
        *MODERN_PARTS,
        *MODERN_EXTRAS,
    }
    assert size == "small" or not diff_flags(
        top, SimpleNamespace(**resolve_flags(["--preset", "best"]))
    )
    for rival in (rungs["vit-high"], rungs["resnet-high"]):
        assert rival.pflops == pytest.approx(count_pflops(vars(top)), rel=0.02)
        assert not diff_flags(top, rival) & {"augment", "mix", "label_smoothing", "batch_size"}


def test_the_presets_get_three_seeds():
    actual = [args for args in list_runs("presets") if args.model == "modern"]
    assert [(args.preset, args.seed) for args in actual] == [
        (preset, seed) for seed in range(3) for preset in ("cpu", "fast", "best")
    ]
    assert not any(
        diff_flags(args, SimpleNamespace(**resolve_flags(["--preset", args.preset]))) - {"seed"}
        for args in actual
    )


@pytest.mark.parametrize("preset", ["cpu", "fast"])
def test_a_presets_resnet_has_its_cost_and_its_tricks(preset):
    rungs = list_rungs("presets")
    actual, rival = rungs[preset], rungs[f"{preset}-resnet"]
    assert rival.model == "resnet18" and rival.pflops == pytest.approx(
        count_pflops(vars(actual)), rel=0.005
    )
    tuned = {"model", *classifier.get_default_kwargs("modern"), "lr", "epochs", "warmup", "pflops"}
    assert diff_flags(actual, rival) <= tuned


def test_it_goes_seed_by_seed_and_takes_a_choice():
    assert [args.seed for args in list_runs()] == [0] * 12 + [1] * 12 + [2] * 12
    chosen = list_runs(
        "--seeds=4,7", "--rungs", "mix", "--out", "it's here", "--", "--data-dir", "a b"
    )
    assert [args.out for args in chosen] == [f"it's here/full/ladder/mix/seed{n}" for n in (4, 7)]
    assert Path(chosen[0].data_dir).name == "a b" and chosen[0].label_smoothing == 0.1
    other = list_rungs("--", "--lr", "0.5")["mix"]
    assert other.lr == 0.5 and not other.out.startswith("runs/full/")


@pytest.mark.parametrize(
    "argv",
    [
        "ladders", "--size huge", "--rungs none", "--seeds x", "--gpus", "--lr 1", "-- --seed 1",
        "-- --patch 8", "-- --no-mix", "lr -- --lr=1", "-- --epochs 5 6",
        "try -- --lr 1", "try -- --lr 1 vs", "try -- --lr 1 vs --lr 1", "try -- --lr 1 vs --seed 2",
    ],
)  # fmt: skip
def test_a_bad_option_runs_nothing(argv, calls_file):
    process = run_ladder(*argv.split())
    assert process.returncode == 2 and len(process.stderr.splitlines()) == 1
    assert not calls_file.exists()


def test_a_failure_is_reported_and_the_rest_go_on(calls_file, monkeypatch):
    assert run_ladder("lr").returncode == 0
    monkeypatch.setenv("FAILING", "/1e-3-warmup/")
    process = run_ladder("lr")
    assert process.returncode == 1 and process.stderr.count("failed: ") == 1
    assert "1e-3-warmup" in process.stderr and len(calls_file.read_text().splitlines()) == 24
    assert Path("reports").read_text().count("--no-plots") == 24  # report.md after every run


@pytest.mark.parametrize(
    "visible, gpus, expected", [(None, "2,5", "25"), ("6,7", "1", "7"), ("4,6,7", "2,0", "47")]
)
def test_runs_are_queued_over_the_gpus_of_the_allocation(
    visible, gpus, expected, calls_file, monkeypatch
):
    monkeypatch.setenv("PAUSE", "0.05")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert run_ladder("lr", "--gpus", "3").returncode == 2
    assert run_ladder("lr", "--gpus", gpus).returncode == 0
    calls = [line.split() for line in calls_file.read_text().splitlines()]
    assert {call[0] for call in calls} == {f"gpu={index}" for index in expected}
    assert len({call[-1] for call in calls}) == len(calls) == 12


@pytest.mark.parametrize("options", [[], ["--gpus=0"]])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_waits_for_it_and_starts_no_other(
    number, options, calls_file, monkeypatch
):
    monkeypatch.setenv("PAUSE", "20")
    with subprocess.Popen(
        [BASH, ROOT / "ladder.sh", "lr", *options],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not calls_file.exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(number)
    assert process.returncode == 130
    assert calls_file.read_text().splitlines()[1:] == ["stopped"]


def test_listing_needs_no_python_and_a_study_is_one_file(tmp_path, monkeypatch):
    fork = copy_source_tree(tmp_path / "a fork")
    monkeypatch.setenv("PYTHON", "absent")
    (fork / "studies/mine.sh").write_text(
        "define_rungs() { run a A - --lr 1; climb b B - --no-mix; }"
    )
    process = run_ladder("mine", "--list", script=fork / "ladder.sh")
    assert [shlex.split(line)[2:5] for line in process.stdout.splitlines()] == [
        ["--lr", "1", "--keep-old"],
        ["--lr", "1", "--no-mix"],
    ]


def test_try_runs_each_variant_over_three_seeds_on_held_out_training_images():
    runs = list_runs(*split_argv("try -- --preset best --lr 0.01 vs --no-rope vs --lr 0.02"))
    assert [(run.seed, run.rope, run.lr, run.val_size) for run in runs] == [
        (seed, *variant, 0.1) for seed in range(3) for variant in [(1, 0.01), (0, 0.01), (1, 0.02)]
    ]
    later = list_runs(*split_argv("try -- --lr 0.01 --preset best --data-dir x vs --no-mix"))
    assert later[0].out == runs[0].out and len({run.out for run in runs + later}) == 12
    small = list_runs(*split_argv("try --size small -- --width 96 vs --width 128"))
    assert [(run.width, run.depth) for run in small[:2]] == [(96, 4), (128, 4)]


@pytest.mark.parametrize(
    "failing, compared_count",
    [("no-such-rung", 6), ("lr-2*seed1", 4), ("lr-1*seed0", 0), ("seed", 0)],
)
def test_try_gives_no_verdict_on_a_variant_with_a_failed_run(
    failing, compared_count, calls_file, monkeypatch
):
    monkeypatch.setenv("FAILING", failing)
    process = run_ladder(*split_argv("try --seeds 0,1 -- --lr 1 vs --lr 2 vs --lr 3"))
    assert Path("reports").read_text().count("/seed") == compared_count
    assert process.returncode == ("no verdict" in process.stdout) == (compared_count < 6)


def test_try_ends_on_a_verdict():
    process = run_ladder(
        "try", "--seeds=0", "--", *make_tiny_argv("--val-size 50"), "vs", "--lr", "0.02"
    )
    rows = parse_table(process.stdout)
    assert list(rows) == ["baseline", "`--lr 0.02`"], process.stderr
    assert "(validation)" in rows["baseline"]["accuracy, %"]
