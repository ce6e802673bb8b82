"""A small ViT that learns fast: the plain one with seven changes, each of which can be disabled.

A plain ViT spends much of a short run learning the locality that a convolution has built in. Most
of these changes supply it. `bash ladder.sh modern` measures each.

    rope       attention scores depend on relative position (Su et al., 2021; Heo et al., 2024)
    qk_norm    queries and keys are normalized, which bounds the scores (Henry et al., 2020)
    lean_mlp   an MLP half as wide, with a squared ReLU (So et al., 2021)
    zero_init  the residual branches start at zero, so a deep model starts as a shallow one
    merge      halfway, 2x2 tokens are pooled into one of twice the width (Heo et al., 2021)
    conv_stem  a few small convolutions compute the tokens (Xiao et al., 2021)
    depthwise  each block starts with a depthwise 3x3 convolution (Chu et al., 2021)

Two more are off by default. `whiten` lets the stem learn fine detail as fast as coarse, and `slim`
halves the width of attention, which is slow on a CPU, and widens the MLP at equal cost.

There is no class token: the head reads the mean of the tokens, which keep their grid throughout.
Shapes: B images, S x S = N tokens, D channels, H heads.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitladder import vit


class WhiteningConv(nn.Conv2d):
    """A 3x3 convolution of RGB pixels, parameterized as if its inputs were uncorrelated.

    In a photograph, neighboring pixels and colors are so correlated that a random filter responds
    mostly to brightness. The inverse square root of their covariance equalizes edges and hues.
    """

    whitening: Tensor

    def __init__(self, out_channels: int) -> None:
        super().__init__(3, out_channels, 3, padding=1, bias=False)
        coordinates = torch.cartesian_prod(torch.arange(3.0), torch.arange(3.0))
        # Fixed correlations, typical of photographs.
        spatial_covariance = 0.9 ** (coordinates[:, None] - coordinates).norm(dim=-1)
        color_covariance = 0.85 + 0.15 * torch.eye(3)
        covariance = torch.kron(color_covariance, spatial_covariance)  # (27, 27)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        whitening = eigenvectors * (eigenvalues + 0.005).rsqrt() @ eigenvectors.T
        self.register_buffer("whitening", whitening)

    def forward(self, images: Tensor) -> Tensor:
        filters = self.weight.flatten(1) @ self.whitening  # cheaper than whitening the images
        return F.conv2d(images, filters.view_as(self.weight), padding=1)


def make_conv_stem(patch: int, width: int, stem_width: int, whiten: bool) -> nn.Sequential:
    """Halve the resolution until the stride is `patch`, doubling the channels to `stem_width`."""

    def make_conv(in_channels: int, out_channels: int) -> nn.Module:
        if whiten and in_channels == 3:
            return WhiteningConv(out_channels)
        return nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)

    num_downsamples = patch.bit_length() - 1
    if patch != 2**num_downsamples:
        raise ValueError(f"a convolutional stem needs a patch that is a power of two, not {patch}")
    layers: list[nn.Module] = []
    in_channels = 3
    for remaining in reversed(range(num_downsamples)):
        out_channels = max(stem_width // 2**remaining, 8)
        conv = make_conv(in_channels, out_channels)
        layers += [conv, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.GELU()]
        in_channels = out_channels
    return nn.Sequential(*layers, make_conv(in_channels, width), nn.BatchNorm2d(width))


class Rope(nn.Module):
    """2D RoPE: rotate each channel pair by an angle linear in the token's (row, column) position.

    The dot product of a rotated query and key depends only on the difference of their angles, and
    so on their relative position. Each pair has its own direction and frequency.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, grid_size: int, head_dim: int) -> None:
        super().__init__()
        if head_dim % 2:
            raise ValueError(f"RoPE requires an even head_dim (width / heads), got {head_dim}")
        pair_count = head_dim // 2
        directions = torch.arange(pair_count) * math.pi * (5**0.5 - 1) / 2  # golden-ratio spacing
        unit_vectors = torch.stack([directions.sin(), directions.cos()])
        frequencies = torch.logspace(0, 1, pair_count) * unit_vectors
        coordinates = (2 * torch.arange(grid_size) + 1) / grid_size - 1  # token centers in (-1, 1)
        angles = torch.cartesian_prod(coordinates, coordinates) @ frequencies  # (N, pair_count)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)  # channel i is paired with i + pair_count
        cos, sin = self.cos.to(x.dtype), self.sin.to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


class Attention(vit.Attention):
    """The plain attention, with its queries and keys normalized and rotated."""

    def __init__(
        self, grid_size: int, width: int, heads: int, rope: bool, qk_norm: bool, slim: bool = False
    ) -> None:
        super().__init__(width, heads)
        head_dim = width // heads
        if slim:
            head_dim = math.ceil(head_dim / 2)
            self.qkv = nn.Linear(width, 3 * heads * head_dim)
            self.proj = nn.Linear(heads * head_dim, width)
        self.norm = nn.LayerNorm(head_dim, elementwise_affine=False) if qk_norm else nn.Identity()
        self.rope = Rope(grid_size, head_dim) if rope else nn.Identity()

    def split_qkv(self, qkv: Tensor) -> list[Tensor]:
        q, k, v = super().split_qkv(qkv)  # each (B, H, N, D / H)
        return [self.rope(self.norm(q)), self.rope(self.norm(k)), v]


class SquaredReLUMLP(nn.Module):
    def __init__(self, width: int, ratio: int = 2) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, ratio * width)
        self.fc2 = nn.Linear(ratio * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        return self.fc2(x * F.relu(x))


class Block(vit.Block):
    """(B, S, S, D) -> (B, S, S, D): a depthwise convolution, then the plain block."""

    def __init__(
        self,
        grid_size: int,
        width: int,
        heads: int,
        drop_path_rate: float,
        *,
        rope: bool,
        qk_norm: bool,
        lean_mlp: bool,
        zero_init: bool,
        depthwise: bool,
        slim: bool = False,
    ) -> None:
        super().__init__(width, heads, drop_path_rate)
        self.num_prefix_tokens = 0  # the token layout, for attention maps
        self.grid_size = grid_size
        self.attn = Attention(grid_size, width, heads, rope, qk_norm, slim)
        if lean_mlp:
            self.mlp = SquaredReLUMLP(width, 3 if slim else 2)  # type: ignore[assignment]
        if zero_init:
            nn.init.zeros_(self.attn.proj.weight)
            nn.init.zeros_(self.mlp.fc2.weight)
        self.depthwise = None
        if depthwise:
            self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.depthwise is not None:
            x = x + self.depthwise(x.movedim(3, 1)).movedim(1, 3)
        return super().forward(x.flatten(1, 2)).view_as(x)


class Downsample(nn.Module):
    """(B, S, S, D) -> (B, S / 2, S / 2, 2 D). Later blocks have 4x the weights at equal FLOPs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 2 * width, bias=False)
        self.norm = vit.make_layer_norm(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        pooled = F.max_pool2d(self.proj(x).movedim(3, 1), 2, ceil_mode=True)
        return self.norm(pooled.movedim(1, 3)).to(x.dtype)  # under CUDA autocast, norm returns fp32


class ModernViT(nn.Module):
    """Float images (B, 3, image_size, image_size) -> logits (B, num_classes).

    `width` and `heads` are those of the first blocks; the merge doubles both.
    """

    def __init__(
        self,
        image_size: int = 32,
        patch: int = 4,
        width: int = 128,
        depth: int = 6,
        heads: int = 4,
        num_classes: int = 10,
        drop_path: float = 0.0,
        *,
        rope: bool = True,
        qk_norm: bool = True,
        lean_mlp: bool = True,
        zero_init: bool = True,
        merge: bool = True,
        conv_stem: bool = True,
        depthwise: bool = True,
        whiten: bool = False,
        slim: bool = False,
        stem_width: int = 0,
    ) -> None:
        super().__init__()
        if image_size % patch:
            raise ValueError(f"patch {patch} does not divide the image size {image_size}")
        grid_size = image_size // patch
        self.stem: nn.Module
        if conv_stem:
            self.stem = make_conv_stem(patch, width, stem_width or 3 * width // 4, whiten)
        else:
            self.stem = nn.Conv2d(3, width, patch, patch)
        self.pos_embed = None
        if not rope and not depthwise:  # either of the two already encodes position
            self.pos_embed = vit.make_normal_parameter(1, grid_size, grid_size, width)

        self.blocks = nn.ModuleList()
        self.merge = Downsample(width) if merge else nn.Identity()
        for index, drop_path_rate in enumerate(vit.get_drop_path_rates(drop_path, depth)):
            if merge and index == depth // 2:
                grid_size, width, heads = math.ceil(grid_size / 2), 2 * width, 2 * heads
            block = Block(
                grid_size,
                width,
                heads,
                drop_path_rate,
                rope=rope,
                qk_norm=qk_norm,
                lean_mlp=lean_mlp,
                zero_init=zero_init,
                depthwise=depthwise,
                slim=slim,
            )
            self.blocks.append(block)
        self.norm = vit.make_layer_norm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        # In channels-last format, moving the channel axis to the end copies nothing.
        x = self.stem(images.contiguous(memory_format=torch.channels_last)).movedim(1, 3)
        if self.pos_embed is not None:
            x = x + self.pos_embed
        for index, block in enumerate(self.blocks):
            if index == len(self.blocks) // 2:
                x = self.merge(x)
            x = block(x)  # (B, S, S, D)
        return self.head(self.norm(x.mean((1, 2))))
