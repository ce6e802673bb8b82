"""The Triton checks of test_acceleration.py, each of which runs in a process of its own.

Triton chooses between its interpreter and its compiler when it is imported.
"""

import copy
import itertools
import sys
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import modern
import short_attention
import vit
from vitladder.runtime import attention_kernels

ROPE_AND_NORM = list(itertools.product([False, True], repeat=2))


def assert_kernel_equals_float64(
    tokens, channels, rope, norm, dtype, device="cpu", batch=1, heads=2
):
    """The output and the gradient, against the model's own attention."""
    layer = modern.Attention(1, heads * channels, heads, False, norm)
    layer.qkv = layer.proj = torch.nn.Identity()
    if rope:
        layer.rope = modern.Rope(12, channels)
        layer.rope.cos, layer.rope.sin = layer.rope.cos[:tokens], layer.rope.sin[:tokens]
    qkv = (0.3 + 1.5 * torch.randn(batch, tokens, 3 * heads * channels)).to(dtype)
    grad = torch.randn(batch, tokens, heads * channels).to(dtype)
    exact_qkv, half_qkv = qkv.double().requires_grad_(), qkv.to(device).requires_grad_()
    expected = copy.deepcopy(layer).double()(exact_qkv)
    actual = short_attention.attend(
        half_qkv, **attention_kernels.get_kernel_kwargs(layer.to(device))
    )
    expected.backward(grad.double())
    actual.backward(grad.to(device))
    for a, b in ((actual, expected), (half_qkv.grad, exact_qkv.grad)):
        error = (a.cpu().double() - b).norm() / b.norm()
        assert error < (3e-3 if dtype == torch.float16 else 2e-2), (tokens, channels, rope, norm)


def check_every_size():
    for tokens in range(1, short_attention.MAX_SEQ_LEN + 1):
        assert_kernel_equals_float64(tokens, 8, *ROPE_AND_NORM[tokens % 4], torch.float16)
    head_dims = range(1, short_attention.MAX_HEAD_DIM + 1)
    for channels, (rope, norm) in itertools.product(head_dims, ROPE_AND_NORM):
        if not (rope and channels % 2):
            heads = 1 + channels % 2
            assert_kernel_equals_float64(17, channels, rope, norm, torch.float16, heads=heads)
    for tokens, options in itertools.product([16, 64, 65, 128], ROPE_AND_NORM):
        assert_kernel_equals_float64(tokens, 64, *options, torch.float16, batch=2)


def check_in_the_models():
    images = torch.randn(2, 3, 8, 8)
    for network in (vit.ViT(8, 2, 16, 2, 2), modern.ModernViT(8, 2, 8, 2, 2, zero_init=False)):
        plain = copy.deepcopy(network)
        attention_kernels.enable_triton(network)
        assert attention_kernels.get_kernel_names(network) == ["triton"] * 2
        assert torch.equal(network(images), plain(images))  # fp32 does not use the kernel
        graphs = []

        def backend(graph, inputs, graphs=graphs):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        gradients = []
        for model in (torch.compile(network, backend=backend, fullgraph=True), plain):
            with torch.autocast("cpu", torch.float16):
                loss = model(images).float().square().sum()
            parts = torch.autograd.grad(loss, list(model.parameters()))
            gradients.append(torch.cat([part.flatten() for part in parts]))
        assert graphs[0].count("torch.ops.vitladder.attend") == 2
        assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()

    edited = vit.ViT(8, 2, 16, 2, 2)
    edited.blocks[0].attn.softmax.register_forward_pre_hook(lambda _, x: x[0].clamp(-50, 50))
    too_long, too_wide = vit.ViT(12, 1, 4, 1, 1), vit.ViT(8, 4, 66, 1, 1)
    for network, expected in [
        (edited, ["formula", "triton"]),
        (too_long, ["pytorch"]),
        (too_wide, ["pytorch"]),
    ]:
        attention_kernels.enable_triton(network)
        assert attention_kernels.get_kernel_names(network) == expected


def check_shared_memory():
    """The largest tile needs the most; the others are the presets' and an odd one."""
    kernel, binaries = short_attention.attention_kernel, []

    class CompileOnly:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: binaries.append(
                kernel.warmup(*args, grid=grid, **kwargs)
            )

    short_attention.attention_kernel = CompileOnly()
    limits = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 have the least of sm_80's family
    for arch, limit in limits.items():
        driver = Mock(get_current_device=lambda arch=arch: arch)
        driver.get_current_target.return_value = GPUTarget("cuda", arch, 32)
        triton.runtime.driver.set_active(driver)
        for tokens, channels, fused in [
            (128, 64, True),
            (65, 64, False),
            (16, 32, True),
            (5, 3, False),
        ]:
            qkv = torch.zeros(1, tokens, 3 * 6 * channels, dtype=torch.bfloat16)
            angles = torch.zeros(tokens, channels) if fused else None
            output = short_attention.fused_attention(qkv, angles, angles, 6, fused, None)
            short_attention.fused_attention(qkv, angles, angles, 6, fused, output)
            for binary in binaries[-2:]:
                assert binary.asm["cubin"] and f"sm_{arch}" in binary.asm["ptx"]
                assert binary.metadata.shared <= limit
    assert len(binaries) == 16


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
