import copy
import json
import math
import sys
import time
from dataclasses import replace

import pytest
import torch

import classifier
import modern
import muon
import train
import vit
from conftest import (
    MODERN_PARTS,
    TINY_MODELS,
    capture_error_message,
    create_image_folder,
    create_trainer,
    has_same_weights,
    make_tiny_argv,
    read_config,
    read_log,
    read_result,
    read_weights,
    resolve_flags,
    train_tiny_run,
)
from vitladder import settings
from vitladder.runtime import devices
from vitladder.training import attention_weights, progress
from vitladder.training.optimizers import OPTIMIZERS

CHANGES = {
    "patch": "--patch 2", "width": "--width 4", "depth": "--depth 3", "heads": "--heads 4",
    "drop_path": "--drop-path 0.5", "epochs": "--epochs 3", "batch_size": "--batch-size 8",
    "lr": "--lr 0.01", "weight_decay": "--weight-decay 1", "warmup": "--warmup 1",
    "clip": "--clip 0.01", "augment": "--augment crop", "label_smoothing": "--label-smoothing 0",
    "mix": "--no-mix", "image_size": "--image-size 12", "train_size": "--train-size 70",
    "val_size": "--val-size 500", "epoch_size": "--epoch-size 96", "seed": "--seed 1",
    "precision": "--precision bf16", "optimizer": "--optimizer muon",
    "schedule": "--schedule linear", "pflops": "--pflops 1e-9", "flip": "--no-flip",
    "magnitude": "--magnitude 20", "alternate": "--alternate", "shift": "--shift 1",
    "mix_skip": "--mix-skip 0.7",
    "calm": "--calm 0.5", "whiten": "--whiten", "slim": "--slim", "stem_width": "--stem-width 20",
    **{name: settings.to_flag_name("no_" + name) for name in MODERN_PARTS},
}  # fmt: skip
TESTED_APART = {
    "model", "data", "data_dir", "data_url", "device", "compile", "cuda_graphs", "preset", "out",
    "resume", "overwrite", "init", "keep_old", "layout", "progressive", "small_crop", "eval_size",
}  # fmt: skip


def create_tiny_trainer(*flags, model="vit"):
    return create_trainer(make_tiny_argv(*flags, model=model))


def test_no_flag_is_forgotten():
    assert set(CHANGES) | TESTED_APART == set(resolve_flags([]))


@pytest.mark.parametrize(
    "model",
    [
        "vit",
        "modern",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("resnet18", "crossvit")),
    ],
)
def test_every_flag_changes_the_weights(model, tmp_path):
    """The tests that follow say in which way."""
    base = train_tiny_run(tmp_path / "base", "--precision fp32", model=model)
    assert has_same_weights(
        base, train_tiny_run(tmp_path / "again", "--precision fp32", model=model)
    )
    for name, argv in CHANGES.items():
        if model in ("crossvit", "modern"):
            argv = argv.replace("--patch 2", "--patch 4").replace("muon", "adamw")
        if model == "modern":
            argv = argv.replace("linear", "cosine")
        if name in classifier.get_default_kwargs(model) or name in settings.CONFIG_KEYS:
            other = train_tiny_run(tmp_path / name, "--precision fp32", argv, model=model)
            assert not has_same_weights(base, other), name


def test_the_shape_flags_build_that_shape():
    argv = "--image-size 12 --patch 3 --width 20 --depth 3 --heads 5 --drop-path 0.4"
    network = create_tiny_trainer(argv).model.network
    assert network.pos_embed.shape == (1, 17, 20) and network.blocks[0].attn.heads == 5
    assert [block.drop_path_rate for block in network.blocks] == [0, 0.2, 0.4]


HAS_PART = {
    "rope": lambda net: isinstance(net.blocks[0].attn.rope, modern.Rope),
    "qk_norm": lambda net: isinstance(net.blocks[0].attn.norm, torch.nn.LayerNorm),
    "lean_mlp": lambda net: net.blocks[0].mlp.fc1.out_features == 16,
    "zero_init": lambda net: not net.blocks[0].attn.proj.weight.any(),
    "merge": lambda net: net.head.in_features == 16,
    "conv_stem": lambda net: isinstance(net.stem, torch.nn.Sequential),
    "depthwise": lambda net: net.blocks[0].depthwise is not None,
}


@pytest.mark.parametrize("left_out", [None, *MODERN_PARTS])
def test_a_switch_leaves_out_its_own_part(left_out):
    argv = [
        settings.to_flag_name("no_" + name if name == left_out else name) for name in MODERN_PARTS
    ]
    network = create_tiny_trainer(*argv, model="modern").model.network
    assert {name for name in MODERN_PARTS if HAS_PART[name](network)} == set(MODERN_PARTS) - {
        left_out
    }


def collect_epoch(trainer, epoch=1):
    """The images and the targets."""
    return [torch.cat(parts) for parts in zip(*trainer.iterate_batches(epoch), strict=True)]


def collect_pixels(flags):
    """The images that the network gets, as pixels again, with their targets and the originals."""
    trainer = create_tiny_trainer(flags)
    images, targets = collect_epoch(trainer)
    pixels = (images * trainer.model.std + trainer.model.mean).round()
    return pixels, targets, trainer.splits.train.images


def test_alternating_flips_show_each_image_both_ways_in_two_epochs():
    def find_orientations(flags):
        """For the plain and the mirrored images, (epoch, image): whether it was shown that way."""
        trainer = create_tiny_trainer("--augment crop --shift 0 --no-mix", flags)
        epochs = [collect_epoch(trainer, epoch)[0] for epoch in (1, 2)]
        plain = trainer.model.normalize(trainer.splits.train.images)
        return [
            torch.stack([(x[:, None] == images).flatten(2).all(2).any(0) for x in epochs])
            for images in (plain, plain.flip(3))
        ]

    plain, mirrored = find_orientations("--alternate")
    assert plain.any(0).all() and mirrored.any(0).all() and 24 < mirrored[0].sum() < 40
    assert not find_orientations("")[1].any(0).all()
    assert find_orientations("--no-flip")[0].all()


def test_the_calm_epochs_are_the_last_and_only_crop_and_flip():
    for epoch, equivalent_flags in ((8, ""), (9, "--augment crop --no-mix")):
        actual = collect_epoch(create_tiny_trainer("--epochs 10 --calm 0.2"), epoch)
        expected = collect_epoch(create_tiny_trainer("--epochs 10", equivalent_flags), epoch)
        assert all(map(torch.equal, actual, expected))


def test_progressive_epochs_are_smaller_and_are_counted_at_their_size():
    flags = "--image-size 16 --epochs 5 --progressive 0.6"
    trainer = create_tiny_trainer(flags, model="resnet18")
    sizes = [collect_epoch(trainer, epoch)[0].shape[-1] for epoch in range(1, 6)]
    assert sizes == [8, 12, 12, 16, 16]
    flops = 64 * sum(classifier.count_flops(trainer.model.network, size) for size in sizes)
    assert read_result(train_tiny_run("run", flags, model="resnet18"))["pflops"] == flops / 1e15


def test_small_crops_are_windows_of_the_originals_and_are_counted_at_their_size():
    flags = "--image-size 16 --epochs 4 --small-crop 0.75 --augment crop --no-flip --no-mix"
    trainer = create_tiny_trainer(flags, model="resnet18")
    epochs = [collect_epoch(trainer, epoch)[0] for epoch in range(1, 5)]
    sizes = [images.shape[-1] for images in epochs]
    assert sizes == [12, 12, 12, 16]
    originals = trainer.model.normalize(trainer.splits.train.images)
    windows = originals.unfold(2, 12, 1).unfold(3, 12, 1).movedim(1, 3).flatten(0, 2)
    window_bytes = {window.numpy().tobytes() for window in windows}
    assert all(image.numpy().tobytes() in window_bytes for image in epochs[0])
    flops = 64 * sum(classifier.count_flops(trainer.model.network, size) for size in sizes)
    assert read_result(train_tiny_run("run", flags, model="resnet18"))["pflops"] == flops / 1e15


def test_a_preset_has_no_small_crops_without_augmentation():
    trainer = create_tiny_trainer("--preset cpu --augment none", model="modern")
    assert trainer.plan.image_sizes == [8, 8]


def test_eval_size_limits_the_log_and_not_the_result():
    run, whole = train_tiny_run("run", "--eval-size 7"), train_tiny_run("whole")
    assert read_result(run)["test_loss"] == pytest.approx(read_result(whole)["test_loss"], abs=1e-4)
    assert read_log(run)[0]["test_loss"] != read_log(whole)[0]["test_loss"]
    assert round(read_log(run)[0]["test_acc"] * 7 / 100, 3) % 1 == 0


def test_the_augmentation_flags_do_what_they_say():
    def get_palette(image):
        return set(map(tuple, image.flatten(1).T.tolist()))

    def get_fractions(argv):
        """Of images that are originals, and of those made only of an original's colors."""
        images, _, originals = collect_pixels(argv + " --no-mix")
        same = (images[:, None] == originals).flatten(2).all(2).any(1)
        colors = [get_palette(x) for x in originals.float()]
        moved = [any(get_palette(x) <= original for original in colors) for x in images]
        return same.float().mean(), sum(moved) / len(moved)

    assert get_fractions("--augment none") == (1, 1)
    same, moved = get_fractions("--augment crop")
    assert same < 0.1 and moved == 1
    assert get_fractions("--augment rand")[1] < 0.3
    plain, mild, strong = (collect_pixels(f"--no-mix --magnitude {n}")[0] for n in (0, 9, 30))
    assert (mild - plain).abs().mean() < 0.7 * (strong - plain).abs().mean()
    assert (collect_pixels("--no-mix")[1].amax(1) == 1).all()
    assert (collect_pixels("--mix")[1].amax(1) < 1).float().mean() > 0.5


def test_the_size_flags_set_the_steps(tmp_path):
    for argv, steps, batch in [
        ("", 4, 16), ("--batch-size 8", 8, 8),
        ("--epoch-size 96", 6, 16), ("--train-size 47", 2, 16),
    ]:  # fmt: skip
        batches = create_tiny_trainer(argv).iterate_batches()
        assert [len(images) for images, _ in batches] == [batch] * steps
    assert len(create_tiny_trainer("--val-size 70").splits.eval) == 70
    assert [
        entry["epoch"] for entry in read_log(train_tiny_run(tmp_path / "run", "--epochs 3"))
    ] == [1, 2, 3]


@pytest.mark.parametrize("schedule, halfway", [("linear", 0.75), ("cosine", 0.8536)])
def test_the_rate_follows_its_flags(schedule, halfway, tmp_path):
    argv = f"--batch-size 64 --epochs 6 --warmup 2 --lr 0.02 --schedule {schedule}"
    rates = [entry["lr"] / 0.02 for entry in read_log(train_tiny_run(tmp_path / "run", argv))]
    assert rates[:4] == pytest.approx([0.5, 1, 1, halfway], abs=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("decay, clip", [(0, 0), (0.5, 0), (0, 0.01)])
def test_steps_equal_a_textbook_loop(name, decay, clip):
    argv = f"--optimizer {name} --weight-decay {decay} --clip {clip} --label-smoothing 0.2"
    train_step, state = create_tiny_trainer(argv, "--drop-path 0 --precision fp32").build_step()
    network = copy.deepcopy(state.network)
    hidden = muon.get_muon_params(network) if name == "muon" else []
    rest = [p for p in network.parameters() if p not in set(hidden)]
    groups = [{"params": [p], "weight_decay": decay * (p.ndim in (2, 4))} for p in rest]
    oracles = {
        "adamw": lambda: [torch.optim.AdamW(groups, 0.03)],
        "sgd": lambda: [torch.optim.SGD(rest, 0.03, 0.9, weight_decay=decay, nesterov=True)],
        "muon": lambda: [
            torch.optim.AdamW(groups, 0.03), muon.Muon(hidden, lr=0.03, weight_decay=decay)
        ],
    }[name]()  # fmt: skip
    images, labels = torch.randn(16, 3, 8, 8), torch.arange(16) % 10
    for _ in range(2):
        train_step(images, torch.eye(10)[labels], 0.03)
        network.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels, label_smoothing=0.2).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), clip or math.inf)
        for oracle in oracles:
            oracle.step()
    for key, expected in network.state_dict().items():
        if "qkv.bias" not in key:  # a key's bias has only rounding noise for a gradient
            torch.testing.assert_close(state.network.state_dict()[key], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "precision, dtype", [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")]
)
def test_the_network_runs_in_the_chosen_precision(precision, dtype):
    trainer = create_tiny_trainer("--precision", precision)
    train_step, _ = trainer.build_step()
    seen = []
    trainer.model.network.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    train_step(*next(trainer.iterate_batches()), 1e-3)
    assert seen == [getattr(torch, dtype)]


@pytest.mark.full_shapes
def test_the_demo_learns(tmp_path, capsys):
    train.main(["--preset", "demo", "--epochs", "2", "--width", "48", "--device", "cpu"])
    [directory] = (tmp_path / "runs").iterdir()
    assert read_result(directory)["test_acc"] > 60
    assert "not CIFAR-10" in capsys.readouterr().out.splitlines()[-1]


def test_the_directory_and_the_output(tmp_path, capsys):
    directory = train_tiny_run(tmp_path / "run")
    out = capsys.readouterr().out
    assert "\r" not in out and out.count("images/s") == 3 and "mixed image" in out
    assert {p.name for p in directory.glob("[!.]*")} == {
        "config.json",
        "log.jsonl",
        "result.json",
        "model.pt",
    }
    config, result = read_config(directory), read_result(directory)
    assert config["format_version"] == 3 and config["torch_version"] == torch.__version__
    assert {"epoch", "lr", "train_loss", "train_acc", "test_acc", "seconds"} <= set(
        read_log(directory)[0]
    )
    assert result["test_acc"] == pytest.approx(read_log(directory)[-1]["test_acc"], abs=2)
    assert result["images_per_second"] > 0 and result["peak_memory_mb"] > 0
    model = vit.ViT(8, 4, 16, 2, 2)
    model.load_state_dict(read_weights(directory))
    assert result["params"] == sum(p.numel() for p in model.parameters())


def test_a_terminal_sees_progress_inside_an_epoch(tmp_path, capsys, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "perf_counter", lambda: 2.0 * next(ticks))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train_tiny_run(tmp_path / "run")
    assert "\repoch 2  step 3/4" in capsys.readouterr().out


def test_validation_replaces_the_test_score(tmp_path):
    directory = train_tiny_run(tmp_path / "run", "--val-size 50")
    for record in (read_result(directory), *read_log(directory)):
        assert "val_acc" in record and "test_acc" not in record


@pytest.mark.parametrize("model", TINY_MODELS)
@pytest.mark.parametrize("count", [1, 5])
def test_a_set_smaller_than_a_batch_trains(model, count, tmp_path):
    directory = train_tiny_run(
        tmp_path / "run",
        f"--train-size {count} --epochs 4 --lr 0.003 --no-mix --augment none",
        model=model,
    )
    first, *later = (entry["train_loss"] for entry in read_log(directory))
    assert min(later) < first


@pytest.mark.parametrize("model", TINY_MODELS)
def test_batches_and_steps_never_read_the_device(model, monkeypatch):
    """A meta tensor has no values, so an .item() or a stray CPU tensor would raise."""
    argv = "--precision fp32 --batch-size 64" + " --alternate" * (model == "modern")
    monkeypatch.setattr(devices, "resolve_device", lambda name: torch.device("meta"))
    monkeypatch.setattr(progress, "print_config", lambda *_: None)
    trainer = create_tiny_trainer(argv, model=model)
    train_step, state = trainer.build_step()
    for images, targets in trainer.iterate_batches():
        metrics = train_step(images, targets, 1e-3)
    assert metrics.is_meta and metrics.shape == (2,)
    groups = [group for o in state.optimizers for group in o.param_groups]
    updated = [id(weight) for group in groups for weight in group["params"]]
    assert sorted(updated) == sorted(map(id, trainer.model.parameters()))
    assert all(optimizer.state for optimizer in state.optimizers)


def test_loss_and_accuracy_on_a_mixed_target():
    trainer = create_tiny_trainer()
    trainer.model.network = torch.nn.Identity()
    logits, targets = torch.randn(1, 10), torch.zeros(1, 10)
    logits[0, 3], targets[0, 3], targets[0, 5] = 9, 0.7, 0.3
    loss, accuracy = train.make_loss_function(trainer.config, trainer.model)(logits, targets)
    expected = -((0.9 * targets + 0.01) * logits.log_softmax(1)).sum().item()
    assert (loss.item(), accuracy.item()) == pytest.approx((expected, 0.7))


@pytest.mark.parametrize("steps, repeat_count", [(3, 1), (9, 3)])
def test_an_epoch_shows_each_image_equally_often_with_its_label(steps, repeat_count):
    labels = torch.arange(12)
    pixels = labels.to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    trainer = create_tiny_trainer(
        f"--batch-size 4 --epoch-size {4 * steps} --augment crop --no-mix"
    )
    split = replace(
        trainer.splits.train, images=pixels, labels=labels, classes=list("abcdefghijkl")
    )
    trainer.splits, trainer.model.normalize = (
        replace(trainer.splits, train=split),
        torch.Tensor.float,
    )
    images, targets = collect_epoch(trainer)
    assert images[:, 0, 0, 0].tolist() == targets.argmax(1).tolist()
    assert targets.argmax(1).tolist() != sorted(labels.tolist() * repeat_count)
    assert targets.sum(0).tolist() == [repeat_count] * 12


def test_operations_are_counted_forward_and_backward():
    N, D = 65, 384
    block = 12 * N * D * D + 2 * N * N * D
    last_block = 3 * N * D * D + 2 * N * D + 9 * D * D  # after qkv, only the class token
    # Backward costs twice forward, but the pixels get no gradient.
    multiply_adds = 3 * (6 * block + last_block + 10 * D) + 2 * 64 * 48 * D
    assert classifier.count_flops(vit.ViT(), 32) == 2 * multiply_adds


@pytest.mark.parametrize("model", TINY_MODELS)
def test_pflops_sets_the_cost_to_within_a_step_an_epoch(model, tmp_path):
    result = read_result(train_tiny_run(tmp_path / "run", "--pflops 2e-8", model=model))
    step = 16 * classifier.load(tmp_path / "run").count_training_flops() / 1e15
    assert 2e-8 - 2 * step < result["pflops"] <= 2e-8


@pytest.mark.parametrize("corrupted", ["head.weight", "blocks.0.attn.qkv.weight"])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_in_fp16_an_overflow_in_one_optimizer_moves_no_weight(corrupted, value):
    trainer = create_tiny_trainer("--precision fp16 --clip 1", model="modern")
    train_step, _ = trainer.build_step(torch.amp.GradScaler("cpu", 4.0))
    batch = next(trainer.iterate_batches())
    train_step(*batch, 0.01)
    before = [p.clone() for p in trainer.model.parameters()]
    trainer.model.network.get_parameter(corrupted).register_hook(lambda grad: grad + value)
    train_step(*batch, 0.01)
    assert all(map(torch.equal, before, trainer.model.parameters()))


def test_fp16_clips_the_true_gradient():
    argv = "--precision fp16 --optimizer sgd --weight-decay 0 --clip 0.01"
    trainer = create_tiny_trainer(argv)
    train_step, _ = trainer.build_step()
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
    train_step(*next(trainer.iterate_batches()), 1.0)
    moved = torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before
    assert moved.norm().item() == pytest.approx(1.9 * 0.01, rel=0.01)  # Nesterov's first step


@pytest.mark.parametrize("model", ["vit", "modern"])
def test_fp16_trains_with_a_scaler(model):
    trainer = create_tiny_trainer("--precision fp16 --clip 1", model=model)
    train_step, state = trainer.build_step()
    for batch in trainer.iterate_batches():
        assert train_step(*batch, 1e-3).isfinite().all()
    assert state.scaler.get_scale() > 1


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_epoch(
    tmp_path, capsys, monkeypatch
):
    def rate(step, **_):
        return 1e-3 if step < 11 else math.inf  # the very last step of the third epoch

    monkeypatch.setattr(train.optim, "get_learning_rate", rate)
    assert "not finite in epoch 3" in capture_error_message(
        train.main, make_tiny_argv("--epochs 5 --out run"), capsys
    )
    state = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)
    assert len(state["log"]) == len(read_log(tmp_path / "run")) == 2
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())
    assert not (tmp_path / "run/result.json").exists()


def test_a_stalled_run_says_so_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(attention_weights, "compute_entropy", lambda _: torch.tensor(0.05))
    train_tiny_run(tmp_path / "run", "--lr 1e-9 --epochs 8")
    [warning] = [line for line in capsys.readouterr().out.splitlines() if "has stalled" in line]
    assert "--warmup" in warning and "--lr" in warning


def test_the_held_out_loss_is_logged(tmp_path):
    directory = train_tiny_run(tmp_path / "run", "--precision fp32")
    evaluation = create_tiny_trainer().splits.eval
    logits = classifier.load(directory)(evaluation.images)
    expected = torch.nn.functional.cross_entropy(logits, evaluation.labels).item()
    assert read_log(directory)[-1]["test_loss"] == pytest.approx(expected, abs=1e-4)


def test_out_of_memory_says_what_to_change(capsys, monkeypatch):
    monkeypatch.setattr(vit.MLP, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "--batch-size" in capture_error_message(train.main, make_tiny_argv(), capsys)


@pytest.mark.parametrize(
    "cpu, expected", [("avx2 avx512f", "fp32"), ("avx512_bf16", "bf16"), ("", "fp32")]
)
def test_bf16_only_where_it_is_native(cpu, expected, monkeypatch):
    monkeypatch.setattr(devices, "read_cpu_info", lambda: f"flags : fpu {cpu}")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation
    )
    assert devices.get_default_precision(torch.device("cpu")) == expected
    assert devices.get_default_precision(torch.device("cuda")) == "fp16"


def test_mps_is_picked_when_it_is_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.resolve_device("auto").type == "mps"


@pytest.mark.parametrize("model", TINY_MODELS)
def test_fine_tuning_keeps_the_body_and_renews_the_head(model, tmp_path, capsys):
    source, photos = (
        train_tiny_run(tmp_path / "source", model=model),
        create_image_folder(tmp_path / "photos"),
    )
    argv = ["--init", str(source), "--data", str(photos), "--epochs", "1", "--lr", "1e-12"]
    train.main([*argv, "--out", "tuned", "--device", "cpu"])
    before, after = read_weights(source), read_weights(tmp_path / "tuned")
    for name, tensor in after.items():
        if "head" in name:
            assert len(tensor) == 3
        elif "running" not in name and "tracked" not in name:
            torch.testing.assert_close(tensor, before[name])
    assert (
        json.loads((tmp_path / "tuned/config.json").read_text())["mean"]
        == read_config(source)["mean"]
    )
    assert "--width" in capture_error_message(train.main, [*argv, "--width", "64"], capsys)
    assert "--init" in capture_error_message(
        train.main, [*argv, "--out", source, "--overwrite"], capsys
    )
