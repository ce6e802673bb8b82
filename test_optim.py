import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

import crossvit
import modern
import muon
import optim
import resnet
import vit


@pytest.mark.parametrize("warmup, total", [(0, 20), (5, 50), (19, 20)])
def test_schedule_equals_torchs(warmup, total):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    oracle = CosineAnnealingLR(optimizer, total - warmup)
    if warmup:
        rise = LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)
        oracle = SequentialLR(optimizer, [rise, oracle], [warmup])
    for step in range(total + 1):
        actual = optim.get_learning_rate(step, peak=0.3, warmup_steps=warmup, total_steps=total)
        assert actual == pytest.approx(oracle.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        oracle.step()


@pytest.mark.parametrize("kind", [vit.ViT, crossvit.CrossViT])
def test_adamw_decays_only_the_matrices(kind):
    model = kind(width=24, depth=1)
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)]
    decay_group, no_decay_group = optim.build_adamw(model, lr=1e-3, weight_decay=0.05).param_groups
    assert set(decay_group["params"]) == {layer.weight for layer in layers}
    assert set(no_decay_group["params"]) == set(model.parameters()) - set(decay_group["params"])
    assert (decay_group["weight_decay"], no_decay_group["weight_decay"]) == (0.05, 0)


def test_sgd_has_nesterov_momentum():
    [group] = optim.build_sgd(resnet.ResNet18(width=2), lr=0.1, weight_decay=5e-4).param_groups
    assert (group["momentum"], group["nesterov"], group["weight_decay"]) == (0.9, True, 5e-4)


def test_a_skipped_first_step_leaves_the_momentum_at_zero():
    model = torch.nn.Linear(64, 64)
    optimizer, scaler = optim.build_sgd(model, lr=0.1, weight_decay=0), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.full((1, 64), torch.inf)).sum()).backward()
    scaler.step(optimizer)
    assert not optimizer.state[model.weight]["momentum_buffer"].any()


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16), (1, 5, 1)])
def test_the_singular_vectors_stay_and_the_values_come_near_one(shape):
    matrices = torch.randn(shape) * torch.logspace(-3, 3, shape[0]).view(-1, 1, 1)
    U, _, Vh = torch.linalg.svd(matrices, full_matrices=False)
    middle = U.mT @ muon.orthogonalize(matrices) @ Vh.mT
    values = middle.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(middle, values.diag_embed(), atol=1e-3, rtol=0)
    assert values.min() > 0.65 and values.max() < 1.25
    assert not muon.orthogonalize(torch.zeros(shape)).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_equal_torchs(dtype):
    shapes = [(16, 48), (48, 16), (16, 48), (24, 4, 3, 3), (16, 48)]
    actual = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    expected = [nn.Parameter(weight.detach().flatten(1).clone()) for weight in actual]
    start = copy.deepcopy(expected)
    optimizers = [
        muon.Muon(actual, lr=0.05, weight_decay=0.1, dtype=dtype),
        torch.optim.Muon(expected, lr=0.05, weight_decay=0.1),
    ]
    for _ in range(6):
        for a, b in zip(actual, expected, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, first in zip(actual, expected, start, strict=True):
        assert (a.flatten(1) - b).norm() < 0.02 * (b - first).norm()  # torch's is always in bf16


def test_it_takes_the_hidden_matrices_and_nothing_else():
    model = modern.ModernViT(width=8, depth=1, heads=2)
    hidden = set(muon.get_muon_params(model))
    layers = ["stem.0", "stem.4", "stem.8", "merge.proj"]
    layers += [f"blocks.0.{name}" for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")]
    assert {name for name, weight in model.named_parameters() if weight in hidden} == {
        f"{layer}.weight" for layer in layers
    }


def test_a_frozen_parameter_is_not_updated_and_does_not_affect_the_others():
    params = [nn.Parameter(torch.randn(4, 6)) for _ in range(3)]
    alone, initial = nn.Parameter(params[1].detach().clone()), params[0].detach().clone()
    params[1].grad = torch.randn(4, 6)
    alone.grad = params[1].grad.clone()
    for group in ([*params, nn.Parameter(torch.ones(2, 2))], [alone]):
        muon.Muon(group, lr=0.05, weight_decay=0.1).step()
    assert torch.equal(params[0], initial)
    torch.testing.assert_close(params[1], alone)


def test_an_unknown_decay_is_an_error():
    with pytest.raises(ValueError, match="step"):
        optim.get_learning_rate(5, peak=1, warmup_steps=0, total_steps=9, decay="step")
