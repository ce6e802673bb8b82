"""Reads attention weights out of a running model, and measures their entropy.

An attention layer is any module with an nn.Softmax child named `softmax`. Low entropy shows
attention collapsing onto single tokens (Zhai et al., 2023).
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from vitladder.runtime import attention_kernels


def find_softmax_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By the name of their attention layer."""
    return {
        name.removesuffix("softmax").rstrip("."): module
        for name, module in model.named_modules()
        if name.split(".")[-1] == "softmax"
    }


@torch.no_grad()
def record_attention_weights(model: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """Each layer's weights (B, heads, queries, keys), in fp32 and in the order of execution."""
    weights = {}

    def record_output(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        weights[name] = output

    modules = find_softmax_modules(model).items()
    hooks = [module.register_forward_hook(partial(record_output, name)) for name, module in modules]
    fused_layers = attention_kernels.find_fusable_layers(model).values()
    sdpa_layers = [layer for layer in fused_layers if layer.allow_sdpa]
    try:
        for layer in sdpa_layers:  # a fused kernel never materializes the weights
            layer.allow_sdpa = False
        model(images)
    finally:
        for layer in sdpa_layers:
            layer.allow_sdpa = True
        for hook in hooks:
            hook.remove()
    return weights


def compute_entropy(weights: Tensor) -> Tensor:
    """1 when every query attends uniformly, 0 when each attends to a single token."""
    return torch.special.entr(weights).sum(-1).mean() / math.log(max(weights.shape[-1], 2))
