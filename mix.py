"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019): train on two images at once.

An image that is 70% cat and 30% ship gets the target 70% cat and 30% ship. That discourages
overconfidence, and makes the model use evidence from the whole image. Each image is paired with
the one before it in the batch, which is a random one, because batches are shuffled.
"""

import numpy as np
import torch
from torch import Tensor


def mix(
    images: Tensor,
    targets: Tensor,
    generator: torch.Generator | None = None,
    skip_prob: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """MixUp or CutMix, equally likely, on float (B, 3, H, W) and probabilities (B, classes)."""
    if not images.is_floating_point() or images.ndim != 4:
        raise ValueError(f"expected float (B, 3, H, W), got {images.dtype} {tuple(images.shape)}")
    if not targets.is_floating_point() or targets.ndim != 2 or len(targets) != len(images):
        raise ValueError(f"expected float targets (B, classes), got {tuple(targets.shape)}")
    # torch's Beta distribution takes no generator, so ours seeds one of numpy's.
    device = generator.device if generator else "cpu"
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=device)))
    sample = rng.random()
    if sample >= 1 - skip_prob:  # a short run learns more if some batches stay unmixed
        return images, targets
    if sample < (1 - skip_prob) / 2:
        return mixup(images, targets, mix_ratio=rng.beta(0.8, 0.8))
    row, column = rng.integers(images.shape[2:]).tolist()
    return cutmix(images, targets, mix_ratio=rng.beta(1.0, 1.0), row=row, column=column)


def mixup(images: Tensor, targets: Tensor, mix_ratio: float) -> tuple[Tensor, Tensor]:
    """Interpolate each image towards its pair by `mix_ratio`."""
    return blend_pairs(images, mix_ratio), blend_pairs(targets, mix_ratio)


def cutmix(
    images: Tensor, targets: Tensor, mix_ratio: float, row: int, column: int
) -> tuple[Tensor, Tensor]:
    """Paste a box of the paired image, about `mix_ratio` of the area, centered on (row, column)."""
    H, W = images.shape[2:]
    height, width = round(H * mix_ratio**0.5), round(W * mix_ratio**0.5)
    top, left = row - height // 2, column - width // 2
    box = (..., slice(max(top, 0), top + height), slice(max(left, 0), left + width))
    pasted, mixed = images[box].roll(1, dims=0), images.clone()
    mixed[box] = pasted
    # The border may have clipped the box: the target follows the area that was really pasted.
    return mixed, blend_pairs(targets, pasted.shape[2] * pasted.shape[3] / (H * W))


def blend_pairs(batch: Tensor, mix_ratio: float) -> Tensor:
    return batch.lerp(batch.roll(1, dims=0), mix_ratio)
