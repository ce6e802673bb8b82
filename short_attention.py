"""Attention over a short sequence, as one GPU kernel in Triton (Tillet et al., 2019).

A GPU multiplies far faster than it reads memory. Plain attention writes its N x N scores to memory
and reads them back, several times. FlashAttention (Dao et al., 2022) avoids that by iterating over
a long sequence in tiles, with an online softmax. Our sequences are so short that a whole head fits
in one tile. So one program loads a head's queries, keys and values, computes everything on chip,
and stores the output. The backward pass recomputes the weights, which is cheaper than storing
them. QK-norm and RoPE are fused in, and add no memory traffic.

vit.Attention calls `attend` through its `triton_kernel` attribute. Shapes: B images, N tokens,
H heads of E channels. A tile's sides are powers of two, at least 16, and masks hide the padding.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

MAX_SEQ_LEN, MAX_HEAD_DIM = 128, 64  # a larger head would overflow the chip's shared memory


@triton.jit
def load_halves(pointer: tensor, mask1: tensor, mask2: tensor, HALF: constexpr) -> tuple:
    """A head's first and second half of the channels. RoPE pairs them, so they are kept apart."""
    return tl.load(pointer, mask1, other=0.0), tl.load(pointer + HALF, mask2, other=0.0)


@triton.jit
def store_halves(
    pointer: tensor, mask1: tensor, mask2: tensor, HALF: constexpr, a: tensor, b: tensor
) -> None:
    tl.store(pointer, a, mask1)
    tl.store(pointer + HALF, b, mask2)


@triton.jit
def layer_norm(a: tensor, b: tensor, mask1: tensor, mask2: tensor, E: constexpr) -> tuple:
    """LayerNorm over each token's channels. Also returns the reciprocal standard deviation."""
    a, b = a.to(tl.float32), b.to(tl.float32)
    mean = tl.sum(a + b, 1, keep_dims=True) / E
    a, b = tl.where(mask1, a - mean, 0.0), tl.where(mask2, b - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / E + 1e-5)
    return a * rstd, b * rstd, rstd


@triton.jit
def layer_norm_backward(
    da: tensor, db: tensor, a: tensor, b: tensor, rstd: tensor, E: constexpr
) -> tuple:
    """LayerNorm is invariant to shift and scale, so both components leave the gradient."""
    shift = tl.sum(da + db, 1, keep_dims=True) / E
    scale = tl.sum(da * a + db * b, 1, keep_dims=True) / E
    return (da - shift - a * scale) * rstd, (db - shift - b * scale) * rstd


@triton.jit
def apply_rope(a: tensor, b: tensor, cos: tensor, sin: tensor) -> tuple:
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def attention_kernel(
    QKV: tensor, COS: tensor, SIN: tensor, OUT: tensor, GRAD: tensor,
    N: constexpr, H: constexpr, E: constexpr, BLOCK_N: constexpr, BLOCK_D: constexpr,
    ROPE: constexpr, NORM: constexpr, BACKWARD: constexpr,
) -> None:  # fmt: skip
    """Forward, it writes OUT. Backward, OUT holds the output's gradient, and it writes QKV's."""
    D: constexpr = H * E
    HALF: constexpr = (E + 1) // 2
    image, head = tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    token, channel = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask1, mask2 = (token < N) & (channel < HALF), (token < N) & (channel < E - HALF)
    QKV, GRAD, OUT = QKV + image * N * 3 * D, GRAD + image * N * 3 * D, OUT + image * N * D
    q_offset, out_offset = token * 3 * D + head * E + channel, token * D + head * E + channel

    q1, q2 = load_halves(QKV + q_offset, mask1, mask2, HALF)
    k1, k2 = load_halves(QKV + q_offset + D, mask1, mask2, HALF)
    v1, v2 = load_halves(QKV + q_offset + 2 * D, mask1, mask2, HALF)
    if NORM:
        q1, q2, q_rstd = layer_norm(q1, q2, mask1, mask2, E)
        k1, k2, k_rstd = layer_norm(k1, k2, mask1, mask2, E)
    Q1, Q2, K1, K2 = q1, q2, k1, k2
    if ROPE:
        cos = tl.load(COS + token * HALF + channel, mask1, other=0.0)
        sin = tl.load(SIN + token * HALF + channel, mask1, other=0.0)
        Q1, Q2 = apply_rope(q1, q2, cos, sin)
        K1, K2 = apply_rope(k1, k2, cos, sin)
    Q1, Q2, K1, K2 = Q1.to(v1.dtype), Q2.to(v1.dtype), K1.to(v1.dtype), K2.to(v1.dtype)

    scores = tl.dot(Q1, tl.trans(K1), tl.dot(Q2, tl.trans(K2))) * E**-0.5  # (queries, keys)
    scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < N, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    weights = weights * (1 / tl.sum(weights, 1, keep_dims=True))
    W = weights.to(v1.dtype)  # products take half precision, and sum in fp32

    if not BACKWARD:
        store_halves(OUT + out_offset, mask1, mask2, HALF, tl.dot(W, v1), tl.dot(W, v2))
    else:  # the same steps in reverse
        d1, d2 = load_halves(OUT + out_offset, mask1, mask2, HALF)
        store_halves(
            GRAD + q_offset + 2 * D,
            mask1,
            mask2,
            HALF,
            tl.dot(tl.trans(W), d1),
            tl.dot(tl.trans(W), d2),
        )
        d_weights = tl.dot(d1, tl.trans(v1), tl.dot(d2, tl.trans(v2)))
        # The softmax gradient: subtract each row's weighted mean.
        centered = d_weights - tl.sum(weights * d_weights, 1, keep_dims=True)
        d_scores = (weights * centered * E**-0.5).to(v1.dtype)
        dq1, dq2 = tl.dot(d_scores, K1), tl.dot(d_scores, K2)
        dk1, dk2 = tl.dot(tl.trans(d_scores), Q1), tl.dot(tl.trans(d_scores), Q2)
        if ROPE:
            dq1, dq2 = apply_rope(dq1, dq2, cos, -sin)
            dk1, dk2 = apply_rope(dk1, dk2, cos, -sin)
        if NORM:
            dq1, dq2 = layer_norm_backward(dq1, dq2, q1, q2, q_rstd, E)
            dk1, dk2 = layer_norm_backward(dk1, dk2, k1, k2, k_rstd, E)
        store_halves(GRAD + q_offset, mask1, mask2, HALF, dq1, dq2)
        store_halves(GRAD + q_offset + D, mask1, mask2, HALF, dk1, dk2)


@torch.library.custom_op("vitladder::attend", mutates_args=())
def fused_attention(
    qkv: Tensor, cos: Tensor | None, sin: Tensor | None, heads: int, norm: bool, grad: Tensor | None
) -> Tensor:
    """(B, N, 3 H E) -> (B, N, H E). Given that output's gradient, it returns the input's."""
    B, N, E = len(qkv), qkv.shape[1], qkv.shape[2] // 3 // heads
    block_n = max(triton.next_power_of_2(N), 16)
    block_d = max(triton.next_power_of_2((E + 1) // 2), 16)
    result, backward = allocate_result(qkv, grad), grad is not None
    out = result if grad is None else grad.contiguous()
    attention_kernel[(B * heads,)](  # a program for each image and head
        qkv.contiguous(), cos, sin, out, result, N, heads, E, block_n, block_d,
        ROPE=cos is not None, NORM=norm, BACKWARD=backward, num_warps=block_n // 16,
    )  # fmt: skip
    return result


def allocate_result(qkv: Tensor, grad: Tensor | None) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // (3 if grad is None else 1))


def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    qkv, cos, sin, ctx.heads, ctx.qk_norm, _ = inputs
    ctx.save_for_backward(qkv, cos, sin)


def compute_gradients(ctx: Any, grad: Tensor) -> tuple:
    qkv, cos, sin = ctx.saved_tensors
    grad_qkv = fused_attention(qkv, cos, sin, ctx.heads, ctx.qk_norm, grad)
    return grad_qkv, None, None, None, None, None


# Autograd needs a custom operator's gradient, and torch.compile its output shape.
fused_attention.register_autograd(compute_gradients, setup_context=setup_context)
fused_attention.register_fake(lambda *inputs: allocate_result(inputs[0], inputs[-1]))


def attend(
    qkv: Tensor, heads: int, qk_norm: bool, cos: Tensor | None = None, sin: Tensor | None = None
) -> Tensor:
    """Half-precision (B, N, 3 H E) -> (B, N, H E). `cos` and `sin` are RoPE's, (N, E / 2)."""
    if qkv.shape[1] > MAX_SEQ_LEN or qkv.shape[2] > 3 * heads * MAX_HEAD_DIM:
        raise ValueError(f"qkv of shape {tuple(qkv.shape)} with {heads} heads exceeds one tile")
    return fused_attention(qkv, cos, sin, heads, qk_norm, None)
