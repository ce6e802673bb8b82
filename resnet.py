"""ResNet-18 (He et al., 2016, "Deep Residual Learning for Image Recognition"): the baseline.

A convolution assumes locality and translation equivariance. Both hold for photographs, so it has
less to learn than a ViT. This is the small-image form: a 3x3 stem and no max-pool, because an
image of 32 pixels has no resolution to spare.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def make_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class Block(nn.Module):
    """Two convolutions learn a residual, which is added to the input."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = make_conv_norm(in_channels, out_channels, 3, stride)
        self.conv2 = make_conv_norm(out_channels, out_channels, 3)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or in_channels != out_channels:
            self.shortcut = make_conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(F.relu(self.conv1(x), inplace=True))
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


class ResNet18(nn.Module):
    """Float images (B, 3, H, W) -> logits (B, num_classes)."""

    def __init__(self, num_classes: int = 10, width: int = 64) -> None:
        super().__init__()
        # Convolutions are fastest in channels-last format. But with fewer than 8 channels,
        # torch's AVX2 kernel then computes a wrong gradient for a strided 1x1 convolution.
        self.memory_format = torch.channels_last if width >= 8 else torch.contiguous_format
        self.stem = make_conv_norm(3, width, 3)
        blocks = [Block(width, width), Block(width, width)]
        for _ in range(3):  # each later stage halves the resolution and doubles the channels
            blocks += [Block(width, 2 * width, stride=2), Block(2 * width, 2 * width)]
            width *= 2
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(width, num_classes)
        self.to(memory_format=self.memory_format)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=self.memory_format)
        x = self.blocks(F.relu(self.stem(x), inplace=True))  # (B, 8 * width, H / 8, W / 8)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))
