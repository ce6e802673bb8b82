"""The figures for notebooks, in one namespace. Each function returns a matplotlib Figure."""

from torch import Tensor

from vitladder.data.splits import load_splits
from vitladder.reporting.input_figures import (
    plot_augmentations,
    plot_fixes,
    plot_mixing,
    plot_patches,
    plot_shuffled_patches,
)
from vitladder.reporting.model_figures import (
    plot_attention,
    plot_attention_distance,
    plot_heads,
    plot_local_heads,
    plot_mistakes,
    plot_positions,
)
from vitladder.settings import DataConfig

__all__ = [
    "load_examples",
    "plot_attention",
    "plot_attention_distance",
    "plot_augmentations",
    "plot_fixes",
    "plot_heads",
    "plot_local_heads",
    "plot_mistakes",
    "plot_mixing",
    "plot_patches",
    "plot_positions",
    "plot_shuffled_patches",
]


def load_examples(
    data: str = "cifar10", data_dir: str = "data", image_size: int = 32, count: int = 64
) -> tuple[Tensor, Tensor]:
    """A fixed sample of a data set's evaluation split: uint8 (count, 3, size, size), and labels."""
    splits = load_splits(DataConfig(data, data_dir, image_size=image_size)).limit_eval(count)
    return splits.eval.images, splits.eval.labels
