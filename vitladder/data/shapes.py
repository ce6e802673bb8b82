"""A generated data set, so that the project runs with no download: ten shapes on noise.

Position, size, angle and colors are random, so only the shape determines the class. No class
becomes another when the augmentation mirrors, shifts, slightly rotates or recolors it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vitladder.settings import DataConfig

# Whether the point (x, y) is inside the shape, which spans about -1 to 1. y points down.
SHAPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "disc": lambda x, y: x.hypot(y) < 1,
    "ring": lambda x, y: (x.hypot(y) - 0.85).abs() < 0.2,
    "triangle": lambda x, y: (y < 0.9) & (1.8 * x.abs() < y + 1),
    "funnel": lambda x, y: (y > -0.9) & (1.8 * x.abs() < 1 - y),
    "plus": lambda x, y: (x.abs().minimum(y.abs()) < 0.25) & (x.hypot(y) < 1.1),
    "cross": lambda x, y: ((x.abs() - y.abs()).abs() < 0.35) & (x.hypot(y) < 1.2),
    "bar": lambda x, y: (x.abs() < 1.1) & (y.abs() < 0.3),
    "pillar": lambda x, y: (x.abs() < 0.3) & (y.abs() < 1.1),
    "rows": lambda x, y: (x.abs() < 1) & ((y.abs() - 0.65).abs() < 0.25),
    "columns": lambda x, y: (y.abs() < 1) & ((x.abs() - 0.65).abs() < 0.25),
}
TRAIN_SIZE, TEST_SIZE = 10_000, 1_000


def load_shapes(config: DataConfig, test: bool) -> tuple[Tensor, Tensor, list[str]]:
    """One split: uint8 images (N, 3, size, size), labels and class names. Always the same."""
    size, generator = config.image_size, torch.Generator().manual_seed(int(test))
    count = (TEST_SIZE if test else TRAIN_SIZE) // len(SHAPES)
    images = torch.cat(
        [render_shapes(is_inside, count, size, generator) for is_inside in SHAPES.values()]
    )
    return images, torch.arange(len(SHAPES)).repeat_interleave(count), list(SHAPES)


def render_shapes(
    is_inside: Callable[[Tensor, Tensor], Tensor], count: int, size: int, generator: torch.Generator
) -> Tensor:
    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(count, *(shape or (1, 1, 1)), generator=generator)

    coordinates = torch.linspace(-1, 1, size)
    x, y = (
        coordinates - sample_uniform(-0.25, 0.25),
        coordinates[:, None] - sample_uniform(-0.25, 0.25),
    )
    radius, angle = sample_uniform(0.45, 0.7), sample_uniform(-0.2, 0.2)
    cos, sin = angle.cos() / radius, angle.sin() / radius
    mask = is_inside(x * cos + y * sin, y * cos - x * sin)  # (count, 1, size, size)
    image = torch.where(mask, sample_uniform(120, 230, 3, 1, 1), sample_uniform(25, 100, 3, 1, 1))
    return (image + sample_uniform(-25, 25, 3, size, size)).to(torch.uint8)
