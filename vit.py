"""The plain Vision Transformer (Dosovitskiy et al., 2021, "An Image is Worth 16x16 Words").

Split the image into patches, embed each patch as a token, and let every token attend to every
other. Nothing here encodes which patches are neighbors: the position embeddings have to learn it,
which is why a ViT needs more data, or more regularization, than a convolutional network.

Parameters have timm's names, so weights move between the two with `load_state_dict`.
Shapes: B images, N tokens, D channels, H heads.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def make_layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


def make_normal_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class PatchProjection(nn.Conv2d):
    """A convolution whose windows tile the image is a linear map, which a GPU computes faster."""

    def forward(self, images: Tensor) -> Tensor:
        if (self.stride, self.padding, self.dilation) != (self.kernel_size, (0, 0), (1, 1)):
            return super().forward(images)
        height, width = self.kernel_size
        patches = images.unflatten(3, (-1, width)).unflatten(2, (-1, height))
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)  # (B, rows, columns, patch values)
        return F.linear(patches, self.weight.flatten(1), self.bias).movedim(3, 1)


class PatchEmbed(nn.Module):
    """(B, 3, height, width) -> (B, patches, D): one linear map, applied to each patch."""

    def __init__(self, image_size: int, patch: int, width: int) -> None:
        super().__init__()
        if image_size % patch:
            raise ValueError(f"patch {patch} does not divide the image size {image_size}")
        self.grid_size = image_size // patch
        self.proj = PatchProjection(3, width, kernel_size=patch, stride=patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


def add_cls_and_pos_embed(patches: Tensor, cls_token: Tensor, pos_embed: Tensor) -> Tensor:
    """Prepend the class token, and add each token's position embedding."""
    tokens = torch.cat([cls_token.expand(patches.shape[0], -1, -1), patches], dim=1) + pos_embed
    # Under CUDA's bf16 autocast the residual stream is bf16 too, which halves its memory traffic.
    # Under fp16 it stays in fp32, because its sums could overflow.
    return tokens.bfloat16() if patches.is_cuda and patches.dtype == torch.bfloat16 else tokens


class Attention(nn.Module):
    """Multi-head self-attention: each output is a mean of the values, weighted by softmax(q . k).

    (B, N, D) -> (B, N, D). With `query_count`, only that many leading tokens get an output.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads do not divide the width {width}")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.softmax = nn.Softmax(dim=-1)  # a module, so that a hook can read the weights
        self.proj = nn.Linear(width, width)
        # Fused kernels for the formula in `forward`. Once you edit it, train.py and predict.py
        # turn both off. If you use this file alone, set allow_sdpa to False yourself.
        self.allow_sdpa = True
        self.triton_kernel: Callable[[Tensor], Tensor] | None = None  # see short_attention.py

    def split_qkv(self, qkv: Tensor) -> list[Tensor]:
        parts = qkv.unflatten(-1, (3, self.heads, -1))  # (B, N, 3 D) -> (B, N, 3, H, D / H)
        return [part.transpose(1, 2) for part in parts.unbind(2)]  # each (B, H, N, D / H)

    def forward(self, x: Tensor, query_count: int | None = None) -> Tensor:
        qkv = self.qkv(x)
        if self.triton_kernel is not None and qkv.dtype != torch.float32:
            return self.proj(self.triton_kernel(qkv)[:, :query_count])

        q, k, v = self.split_qkv(qkv)
        q = q[:, :, :query_count]
        if self.allow_sdpa and is_sdpa_faster(q):
            x = F.scaled_dot_product_attention(q, k, v)
        else:
            scores = (q / q.shape[-1] ** 0.5) @ k.contiguous().mT  # (B, H, queries, keys)
            x = self.softmax(scores) @ v
        return self.proj(x.transpose(1, 2).flatten(2))  # (B, H, N, D / H) -> (B, N, D)


def is_sdpa_faster(q: Tensor) -> bool:
    """Whether PyTorch's fused attention beats the written formula for these queries."""
    B, H, N, _ = q.shape
    if not q.is_cpu:
        return N > 1
    if q.dtype == torch.bfloat16 and B * H * N * N < 2**26:  # the weights take under 128 MiB
        return False
    return N >= 300


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    """Attention moves information between tokens; the MLP transforms each token on its own.

    Stochastic depth (Huang et al., 2016): in training, each image skips the whole block with
    probability `drop_path_rate`, so that no block can rely on another.
    """

    def __init__(self, width: int, heads: int, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        self.drop_path_rate = drop_path_rate
        self.norm1 = make_layer_norm(width)
        self.attn = Attention(width, heads)
        self.norm2 = make_layer_norm(width)
        self.mlp = MLP(width)

    def forward(self, x: Tensor, query_count: int | None = None) -> Tensor:
        """(B, N, D) -> (B, N, D), or only the first `query_count` tokens of that."""
        attn_output = self.attn(self.norm1(x), query_count)
        x = x[:, :query_count]
        hidden = x + attn_output
        mlp_output = self.mlp(self.norm2(hidden))
        if not self.training or self.drop_path_rate == 0:
            return hidden + mlp_output

        keep_mask = torch.rand(len(x), 1, 1, device=x.device) >= self.drop_path_rate
        scale = keep_mask / (1 - self.drop_path_rate)  # its expectation is 1, as in evaluation
        return x + (attn_output + mlp_output) * scale.to(mlp_output.dtype)


def get_drop_path_rates(drop_path: float, depth: int) -> list[float]:
    """Linear, from 0 at the first block to `drop_path` at the last."""
    return [drop_path * index / max(depth - 1, 1) for index in range(depth)]


class ViT(nn.Module):
    """Float images (B, 3, image_size, image_size) -> logits (B, num_classes)."""

    def __init__(
        self,
        image_size: int = 32,
        patch: int = 4,
        width: int = 384,
        depth: int = 7,
        heads: int = 6,
        num_classes: int = 10,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self.patch_embed = PatchEmbed(image_size, patch, width)
        # The token layout, for attention maps: the prefix tokens, then a square grid of patches.
        self.num_prefix_tokens = 1
        self.grid_size = self.patch_embed.grid_size
        self.cls_token = make_normal_parameter(1, 1, width)
        self.pos_embed = make_normal_parameter(1, 1 + self.grid_size**2, width)
        rates = get_drop_path_rates(drop_path, depth)
        self.blocks = nn.Sequential(*(Block(width, heads, rate) for rate in rates))
        self.norm = make_layer_norm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = add_cls_and_pos_embed(self.patch_embed(images), self.cls_token, self.pos_embed)
        *blocks, last_block = self.blocks
        for block in blocks:
            x = block(x)  # (B, N, D)
        # The head reads only the class token, so the last block computes no other: 10% less work.
        x = last_block(x, query_count=1)
        return self.head(self.norm(x[:, 0]))
