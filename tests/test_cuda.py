import importlib

import pytest
import torch

import augment
import classifier
import train
import vit
from conftest import (
    TINY_MODELS,
    create_trainer,
    make_generator,
    make_tiny_argv,
    read_config,
    read_log,
    read_result,
    read_weights,
    run_predict,
    train_tiny_run,
    train_until_interrupt,
)
from tests.graph_cases import PYTHON_STATE_EDITS, assert_trained_eagerly
from vitladder.runtime import compiler, devices

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", augment.OPS)
def test_an_operation_equals_the_cpus(name):
    images = torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8) // 4 * 3
    for sign in (1, -1):
        actual = augment.apply_op(images.cuda(), name, 9, sign).cpu().int()
        error = (actual - augment.apply_op(images, name, 9, sign)).abs().max()
        assert error <= (name in (*augment.BLENDS, "autocontrast"))


def test_one_seed_gives_one_crop_on_any_device():
    images = torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)
    on_gpu = augment.crop_flip(images.cuda(), make_generator(0))
    assert torch.equal(on_gpu.cpu(), augment.crop_flip(images, make_generator(0)))


@pytest.mark.parametrize("model", TINY_MODELS)
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_batches_and_steps_never_synchronize(model, precision):
    argv = make_tiny_argv(f"--device cuda --no-compile --precision {precision}", model=model)
    if model in ("crossvit", "modern") and precision == "fp16":
        argv += ["--optimizer", "adamw"]  # the scaler synchronizes before it lets Muon step
    trainer = create_trainer([*argv, "--batch-size", "64", "--epoch-size", "256"])
    train_step, _ = trainer.build_step()
    try:
        for mode in ("default", "error"):  # the first pass fills caches
            torch.cuda.set_sync_debug_mode(mode)
            for images, targets in trainer.iterate_batches():
                metrics = train_step(images, targets, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics.isfinite().all()


@pytest.mark.parametrize("model", ["vit", "crossvit", "modern --no-zero-init"])
def test_half_precision_gradients_at_full_size(model):
    """Fused attention is reported to go wrong at about this many tokens."""
    trainer = create_trainer(f"--model {model} --no-compile --drop-path 0 --data shapes".split())
    compute_loss = train.make_loss_function(trainer.config, trainer.model)
    images, targets = torch.randn(64, 3, 32, 32).cuda(), torch.rand(64, 10).softmax(1).cuda()
    gradients = []
    for runtime in (devices.RuntimeConfig(images.device, "fp32"), trainer.runtime):
        with devices.select_sdpa_backends(images.device), runtime.autocast():
            loss, _ = compute_loss(images, targets)
        parts = torch.autograd.grad(1024 * loss, list(trainer.model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("dtype, expected", [(torch.bfloat16,) * 2, (torch.float16, torch.float32)])
def test_the_residual_stream_is_half_precision_only_in_bf16(dtype, expected):
    patches = torch.zeros(2, 4, 8, device="cuda", dtype=dtype)
    embeddings = torch.zeros(1, 5, 8, device="cuda")
    assert vit.add_cls_and_pos_embed(patches, embeddings[:, :1], embeddings).dtype == expected


@pytest.mark.full_shapes
@pytest.mark.parametrize("model", ["vit", "modern"])
@pytest.mark.parametrize("flags", [[], ["--no-cuda-graphs"], ["--precision=fp16", "--no-compile"]])
def test_the_demo_learns(model, flags):
    train.main(["--preset", "demo", "--model", model, "--epochs", "4", "--out", "run", *flags])
    assert read_log("run")[-1]["test_acc"] > 80
    config = read_config("run")
    assert config["cuda_graphs"] == (not flags and config["compile"]) and not config["changes"]
    assert set(config["attention_kernels"]) == {"triton" if config["cuda_graphs"] else "pytorch"}


@pytest.mark.parametrize("apply_edit", PYTHON_STATE_EDITS)
def test_python_state_in_the_step_trains_as_it_does_eagerly(apply_edit, monkeypatch):
    apply_edit(monkeypatch)
    flags = "--device cuda --precision fp32 --no-compile --epochs 5 --drop-path 0.5"
    eager_run = train_tiny_run("eager", flags)
    resolve_runtime = compiler.resolve_runtime
    monkeypatch.setattr(  # as the default does, but with no wait for the compiler
        compiler,
        "resolve_runtime",
        lambda v, *args: resolve_runtime(v | {"cuda_graphs": True}, *args),
    )
    assert_trained_eagerly(train_tiny_run("run", flags), eager_run)


def test_a_run_moves_between_devices(capsys):
    run = train_until_interrupt("run")
    train.main(["--resume", "run", "--device", "cuda", "--no-compile"])
    assert [entry["epoch"] for entry in read_log(run)] == [1, 2, 3, 4]
    assert classifier.load(run).mean.is_cpu
    output = run_predict(capsys, run, "--held-out", "--device", "cuda", "--attention", "maps")
    assert f"accuracy {read_result(run)['test_acc']:.2f}% " in output


def test_a_data_set_that_stays_in_ram_trains_alike(monkeypatch):
    flags = "--device cuda --no-compile --precision fp32"
    expected = read_log(train_tiny_run("gpu", flags))[-1]["train_loss"]
    monkeypatch.setattr(
        devices, "get_available_bytes", lambda device: 0 if device.type == "cuda" else 1e12
    )
    assert read_log(train_tiny_run("ram", flags))[-1]["train_loss"] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "tokens, channels, fused",
    [(65, 64, False), (17, 64, False), (64, 32, True), (16, 32, True), (128, 64, True)],
)
def test_the_attention_kernel_equals_float64(tokens, channels, fused, dtype):
    checks = importlib.import_module("tests.kernel_checks")  # it imports Triton
    checks.assert_kernel_equals_float64(tokens, channels, fused, fused, dtype, "cuda", 33, 3)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("model", TINY_MODELS)
def test_a_replayed_run_that_is_resumed_equals_an_eager_one(model, optimizer, monkeypatch):
    flags = f"--device cuda --precision fp32 --optimizer {optimizer} --lr 0.002 --clip 1 --epochs 4"
    flags += " --no-compile" if model == "resnet18" else " --no-compile --drop-path 0"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager_run = train_tiny_run("eager", flags, model=model)
    train_until_interrupt("run", flags, "--cuda-graphs", model=model)
    run = train_tiny_run("run", flags, "--cuda-graphs", model=model)
    assert not read_config(run)["changes"]
    for actual, expected in zip(read_log(run), read_log(eager_run), strict=True):
        assert actual["train_loss"] == pytest.approx(expected["train_loss"], abs=0.01)
    initial = create_trainer(make_tiny_argv(flags, model=model)).model.network.cpu().state_dict()
    all_weights = read_weights(run), read_weights(eager_run), initial
    names = [name for name in initial if "qkv.bias" not in name]
    actual, expected, start = (
        torch.cat([w[name].flatten() for name in names]) for w in all_weights
    )
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()
    for name in names:
        if name.endswith("num_batches_tracked"):
            assert all_weights[0][name] == all_weights[1][name]


def test_each_replay_samples_its_own_stochastic_depth():
    trainer = create_trainer(
        make_tiny_argv("--device cuda --drop-path 0.5 --no-compile --cuda-graphs")
    )
    _, state = trainer.build_step()
    arguments = trainer.config, trainer.runtime, trainer.plan, trainer.model, trainer.splits
    train_step, _, _ = train.build_steps(*arguments, state, trainer.run)
    batch, losses = next(trainer.iterate_batches()), []
    trainer.model.train()
    for _ in range(2):
        torch.manual_seed(1)
        losses.append([train_step(*batch, 0.0)[0].item() for _ in range(5)])
    assert train_step.graph is not None and trainer.model.network.blocks[0].attn.triton_kernel
    assert len(set(losses[0])) > 3 and losses[0] == losses[1]


@pytest.mark.parametrize("flag", ["--progressive", "--small-crop"])
def test_each_image_size_gets_a_graph(flag):
    flags = f"--device cuda --no-compile --image-size 16 --epochs 5 {flag} 0.6 --no-rope"
    eager_run = train_tiny_run("eager", flags, model="modern")
    run = train_tiny_run("run", flags, "--cuda-graphs", model="modern")
    assert not read_config(run)["changes"]
    assert read_log(run)[-1]["train_loss"] == pytest.approx(
        read_log(eager_run)[-1]["train_loss"], abs=0.05
    )
