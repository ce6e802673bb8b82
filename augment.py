"""Crop, flip and RandAugment (Cubuk et al., 2020), on a whole batch at once.

A ViT soon memorizes 50,000 images. A different view of each image in every epoch leaves it only
what the views have in common to learn.

Images are uint8 (B, 3, H, W) on any device. Every image gets its own random sample, yet nothing
loops over images: they are sorted by the sampled operation, and each operation runs once. Sampling
is on the CPU, so it never synchronizes with a GPU, and one seed gives one result on any device.
The operations and the 0-30 magnitude scale are torchvision's.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

GEOMETRIC = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
BLENDS = ("brightness", "color", "contrast", "sharpness")
OPS = ("identity", *GEOMETRIC, *BLENDS, "posterize", "solarize", "autocontrast", "equalize")


def augment(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Crop, flip and RandAugment. The input is not modified."""
    return rand_augment(crop_flip(images, generator), generator)


def crop_flip(
    images: Tensor,
    generator: torch.Generator | None = None,
    pad: int = 4,
    flip: bool | Tensor = True,  # a tensor (B,) is a mask of the images to flip
    size: int | None = None,  # of a square window; by default the window has the image's size
) -> Tensor:
    """Reflection-pad, crop a random window, and flip half of the images."""
    validate_images(images)
    B, _, H, W = images.shape

    def sample_window(length: int) -> Tensor:  # (B, size): the source index of each row or column
        window_length = size or length
        position_count = length + 2 * pad - window_length + 1
        start = sample_integers(position_count, (B, 1), generator) - pad
        source_index = torch.arange(window_length, device=images.device)
        source_index = source_index + copy_to_device(start, images.device)
        period = max(2 * (length - 1), 1)  # reflected at both edges, the image is periodic
        return torch.minimum(source_index % period, -source_index % period)

    rows, columns = sample_window(H) * W, sample_window(W)
    if isinstance(flip, Tensor) or flip:  # wrong where mirroring changes the class: arrows, letters
        flip_mask = flip if isinstance(flip, Tensor) else sample_integers(2, (B,), generator) == 1
        flip_mask = copy_to_device(flip_mask, images.device)
        columns = torch.where(flip_mask[:, None], columns.flip(1), columns)
    return gather_pixels(images, rows[:, :, None] + columns[:, None, :])


def rand_augment(
    images: Tensor, generator: torch.Generator | None = None, num_ops: int = 2, magnitude: int = 9
) -> Tensor:
    """Apply `num_ops` operations to each image, sampled with replacement, with random signs."""
    validate_images(images)
    is_signed = torch.tensor([name in GEOMETRIC + BLENDS for name in OPS])
    op_indices = sample_integers(len(OPS), (num_ops, len(images)), generator)
    is_negative = sample_integers(2, (num_ops, len(images)), generator) * is_signed[op_indices]
    for groups in 2 * op_indices + is_negative:  # one group for each operation and sign
        order = copy_to_device(groups, images.device).argsort()
        images = images.index_select(0, order)  # a copy, in which each group is one slice
        for group, part in enumerate(images.split(groups.bincount(minlength=1).tolist())):
            if len(part):
                part.copy_(apply_op(part, OPS[group // 2], magnitude, -1 if group % 2 else 1))
        images = images.index_select(0, order.argsort())
    return images


def apply_op(images: Tensor, name: str, magnitude: int = 9, sign: int = 1) -> Tensor:
    """One of `OPS` on every image. `sign=1` is torchvision's positive direction."""
    validate_images(images)
    if name not in OPS:
        raise ValueError(f"unknown operation {name!r}: choose from {', '.join(OPS)}")
    if not 0 <= magnitude <= 30 or sign not in (1, -1):
        raise ValueError(f"magnitude must be 0 to 30 and sign 1 or -1, not {magnitude} and {sign}")
    if name in GEOMETRIC:
        source, inside = get_sampling_indices(
            name, magnitude, sign, *images.shape[2:], images.device
        )
        return gather_pixels(images, source).mul_(inside)
    if name in BLENDS:  # interpolate towards the degenerate image, or extrapolate away from it
        pixels = images.float()
        degenerate = get_degenerate_image(name, pixels)
        return to_uint8(torch.lerp(degenerate, pixels, 1 + sign * 0.03 * magnitude))
    if name == "posterize":  # clear up to four low bits
        return images & (256 - 2 ** round(4 * magnitude / 30))
    if name == "solarize":  # x ^ 255 is 255 - x
        bright = images >= math.ceil(255 - 8.5 * magnitude)
        return images ^ bright.to(torch.uint8).mul_(255)
    if name == "autocontrast":
        return apply_autocontrast(images)
    if name == "equalize":
        return apply_equalize(images)
    return images


@lru_cache(maxsize=64)
def get_sampling_indices(
    name: str, magnitude: int, sign: int, H: int, W: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each output pixel: the index of its input pixel, and whether that is inside the image."""

    def scale_magnitude(maximum: float) -> float:  # in float32, to round as torchvision does
        return sign * torch.linspace(0, maximum, 31)[magnitude].item()

    shear, angle = scale_magnitude(0.3), math.radians(scale_magnitude(30))
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = {  # output (x, y, 1) -> input (x, y), in pixels from the image's center
        "shear_x": [[1, shear, shear * H / 2], [0, 1, 0]],
        "shear_y": [[1, 0, 0], [shear, 1, shear * W / 2]],
        "translate_x": [[1, 0, -int(scale_magnitude(150 / 331 * W))], [0, 1, 0]],
        "translate_y": [[1, 0, 0], [0, 1, -int(scale_magnitude(150 / 331 * H))]],
        "rotate": [[cos, -sin, 0], [sin, cos, 0]],
    }[name]
    y, x = torch.meshgrid(
        torch.arange(H) - (H - 1) / 2, torch.arange(W) - (W - 1) / 2, indexing="ij"
    )
    with torch.autocast("cpu", enabled=False):  # pixel coordinates need fp32
        to_grid = torch.tensor(matrix).T / torch.tensor([W / 2, H / 2])
        grid = torch.stack([x, y, torch.ones(H, W)], dim=-1) @ to_grid  # (H, W, 2), from -1 to 1
    # Warp an image of pixel indices, counted from 1 so that 0 means outside.
    indices = torch.arange(1.0, H * W + 1).view(1, 1, H, W)
    source = F.grid_sample(indices, grid[None], mode="nearest", align_corners=False).long()
    return (source[0] - 1).clamp(min=0).to(device), (source > 0).to(device, torch.uint8)


def gather_pixels(images: Tensor, source: Tensor) -> Tensor:
    """`source` is (B or 1, rows, columns): the flat index from which each output pixel is read."""
    index = source.flatten(1)[:, None].expand(len(images), 3, -1)
    return images.flatten(2).gather(2, index).unflatten(2, source.shape[1:])


def get_degenerate_image(name: str, pixels: Tensor) -> Tensor:
    """Float images with no brightness (black), color (gray), contrast (flat) or sharpness."""
    if name == "brightness":
        return pixels.new_zeros(())
    if name == "sharpness":  # a 3x3 blur with center weight 5; the border is unchanged
        rows = pixels[:, :, :-2] + pixels[:, :, 1:-1] + pixels[:, :, 2:]
        box = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
        blurred = pixels.clone()
        blurred[..., 1:-1, 1:-1] = box.add_(pixels[..., 1:-1, 1:-1], alpha=4).div_(13).round_()
        return blurred
    red, green, blue = pixels.split(1, dim=1)
    gray = (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114).floor_()
    return gray if name == "color" else gray.mean((2, 3), keepdim=True)


def apply_autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel so that its darkest pixel is 0 and its brightest 255."""
    pixels = images.float()
    low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
    varies = high > low
    scale = torch.where(varies, 255 / (high - low), 1.0)
    return to_uint8(pixels.sub_(low * varies).mul_(scale))


def apply_equalize(images: Tensor) -> Tensor:
    """Replace each value by its rank in its channel, so that all levels are equally common."""
    values = images.flatten(2).long()  # (B, 3, H * W)
    one = images.new_ones((), dtype=torch.int32)
    counts = one.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, one.expand_as(values))
    # As in Pillow, the pixels at the brightest level are left out of the pixels per level.
    brightest = counts.gather(2, values.amax(2, keepdim=True))
    step = (values.shape[2] - brightest) // 255
    darker = counts.cumsum(2, dtype=torch.int32) - counts
    table = ((darker + step // 2) / step).clamp_(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=images.device))
    return table.to(torch.uint8).gather(2, values).view(images.shape)


def to_uint8(pixels: Tensor) -> Tensor:
    return pixels.clamp_(0, 255).short().byte()  # on a CPU, four times as fast as in one step


def sample_integers(high: int, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    """Uniform in [0, high), on the CPU."""
    device = generator.device if generator else "cpu"
    return torch.randint(high, shape, generator=generator, device=device).cpu()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A non-blocking copy is safe only on CUDA."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def validate_images(images: Tensor) -> None:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"expected uint8 (B, 3, H, W), got {images.dtype} {tuple(images.shape)}")
