"""Enables a fused attention kernel only in layers that still compute the standard formula.

A fused kernel never runs the formula in vit.Attention.forward, so it would skip an edit there. A
layer counts as unedited if it calls the same arithmetic as `compute_reference`, as often, and gives
the same values. Counting the calls finds an edit that test inputs miss, such as a clamp.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import vitladder
from vitladder import vit

PROBE_TOKENS = 4
LAYOUT_OPERATIONS = {
    "__get__", "__getitem__", "cat", "chunk", "contiguous", "dim", "flatten", "permute",
    "reshape", "transpose", "unbind", "unflatten", "view",
}  # fmt: skip


class OperationCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function.__name__ not in LAYOUT_OPERATIONS:
            self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


def compute_reference(
    qkv: Tensor, heads: int, qk_norm: bool, cos: Tensor | None, sin: Tensor | None
) -> Tensor:
    """What the fused kernels compute, with the arguments of short_attention.attend."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if qk_norm:
        q, k = (F.layer_norm(x, x.shape[-1:]) for x in (q, k))
    if cos is not None and sin is not None:
        rotated = []
        for x in (q, k):
            a, b = x.chunk(2, dim=-1)
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
            rotated.append(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))
        q, k = rotated
    weights = F.softmax((q / q.shape[-1] ** 0.5) @ k.mT, dim=-1)
    return (weights @ v).transpose(1, 2).flatten(2)


def get_kernel_kwargs(layer: vit.Attention) -> dict:
    rope = getattr(layer, "rope", None)
    return {
        "heads": layer.heads,
        "qk_norm": isinstance(getattr(layer, "norm", None), nn.LayerNorm),
        "cos": getattr(rope, "cos", None),
        "sin": getattr(rope, "sin", None),
    }


def is_standard_attention(layer: vit.Attention) -> bool:
    """Tests a copy without the two projections, which the kernels leave to the layer."""
    try:
        without_projections = {id(layer.qkv): nn.Identity(), id(layer.proj): nn.Identity()}
        probe = copy.deepcopy(layer, memo=without_projections).to("cpu", torch.float64).train()
        probe.allow_sdpa, probe.triton_kernel = False, None
        kwargs = get_kernel_kwargs(probe)
        generator = torch.Generator().manual_seed(0)
        token_count = PROBE_TOKENS if kwargs["cos"] is None else len(kwargs["cos"])
        qkv = torch.randn(1, token_count, layer.qkv.out_features, generator=generator).double()
        with torch.random.fork_rng(devices=[]), OperationCounter() as actual_operations:
            actual = probe(qkv)
        with OperationCounter() as expected_operations:
            expected = compute_reference(qkv, **kwargs)
        return (
            not list(probe.parameters())
            and actual_operations.counts == expected_operations.counts
            and torch.allclose(actual, expected, rtol=0, atol=1e-9)
        )
    except Exception:  # an edited layer may fail in any way on this input
        return False


def find_token_layout(network: nn.Module, layer_name: str) -> tuple[int, int] | None:
    """(num_prefix_tokens, grid_size), as the closest module around the layer declares them."""
    parts = layer_name.split(".")
    for length in reversed(range(len(parts) + 1)):
        attributes = vars(network.get_submodule(".".join(parts[:length])))
        if "num_prefix_tokens" in attributes and "grid_size" in attributes:
            return attributes["num_prefix_tokens"], attributes["grid_size"]
    return None


def find_fusable_layers(network: nn.Module) -> dict[str, vit.Attention]:
    modules: dict[str, Any] = dict(network.named_modules())
    # Not isinstance: in a checkout, `import vitladder.vit` can load a second copy of the class.
    return {name: layer for name, layer in modules.items() if hasattr(layer, "triton_kernel")}


def disable_if_edited(network: nn.Module) -> None:
    for layer in find_fusable_layers(network).values():
        if not is_standard_attention(layer):
            layer.allow_sdpa, layer.triton_kernel = False, None


def enable_triton(network: nn.Module) -> None:
    """In each unedited layer whose tokens and head fit the kernel's tile."""
    short_attention = vitladder.import_module("short_attention")  # it imports Triton
    disable_if_edited(network)
    for name, layer in find_fusable_layers(network).items():
        layout = find_token_layout(network, name)
        if layer.allow_sdpa and layout is not None:
            num_prefix_tokens, grid_size = layout
            if (
                num_prefix_tokens + grid_size**2 <= short_attention.MAX_SEQ_LEN
                and layer.qkv.out_features <= 3 * layer.heads * short_attention.MAX_HEAD_DIM
            ):
                layer.triton_kernel = partial(short_attention.attend, **get_kernel_kwargs(layer))


def disable_triton(network: nn.Module) -> None:
    for layer in find_fusable_layers(network).values():
        layer.triton_kernel = None


def get_kernel_names(network: nn.Module) -> list[str]:
    """For config.json. "pytorch" is SDPA or the formula, whichever is faster."""
    names = []
    for layer in find_fusable_layers(network).values():
        if layer.triton_kernel is not None:
            names.append("triton")
        else:
            names.append("pytorch" if layer.allow_sdpa else "formula")
    return names
