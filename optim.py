"""AdamW, SGD, and the warmup-cosine schedule (Goyal et al., 2017; Loshchilov and Hutter, 2017).

Adam's first steps rest on a second-moment estimate from only a few batches, and move every weight
by the full learning rate. That can collapse a transformer's attention for good. Warmup keeps the
first steps small, and the decay lets the model converge.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def get_learning_rate(
    step: int, *, peak: float, warmup_steps: int, total_steps: int, decay: str = "cosine"
) -> float:
    """A linear warmup to `peak`, then a cosine or linear decay to 0. Steps count from 0."""
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)
    if decay == "cosine":
        return peak * (1 + math.cos(math.pi * progress)) / 2
    if decay == "linear":
        return peak * (1 - progress)
    raise ValueError(f"unknown learning rate decay {decay!r}")


def build_adamw(
    model: nn.Module, *, lr: float, weight_decay: float, exclude: Iterable[Tensor] = ()
) -> torch.optim.Optimizer:
    """Biases, norms, class tokens and position embeddings get no weight decay."""
    decay_params, no_decay_params = [], []
    excluded_params = set(exclude)
    for name, parameter in model.named_parameters():
        if parameter in excluded_params:
            continue
        if name.endswith("weight") and parameter.ndim > 1:
            decay_params.append(parameter)
        else:
            no_decay_params.append(parameter)
    groups: list[dict] = [
        {"params": decay_params},
        {"params": no_decay_params, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=can_fuse(model))


def build_sgd(model: nn.Module, *, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """With Nesterov momentum, and L2 weight decay on every parameter."""
    optimizer = torch.optim.SGD(
        model.parameters(),
        lr=lr,
        momentum=0.9,
        nesterov=True,
        weight_decay=weight_decay,
        fused=can_fuse(model),
    )
    # If fp16's scaler skips the very first step, fused SGD would leave its momentum uninitialized.
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def can_fuse(model: nn.Module) -> bool:
    """A fused optimizer updates all the parameters in one kernel."""
    return next(model.parameters()).device.type in ("cuda", "cpu")
