"""Figures of a model's input: patches, augmentation and mixing. An image is uint8 (3, H, W)."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from vitladder import augment, classifier, mix
from vitladder.reporting.drawing import (
    BLUE,
    ORANGE,
    Tile,
    create_figure,
    draw_tiles,
    plot_tile_sections,
)

Sections = dict[str, list[Tile]]


def to_pixels(image: Tensor) -> np.ndarray:
    return image.byte().permute(1, 2, 0).cpu().numpy()


def separate_patches(image: Tensor, patch: int) -> np.ndarray:
    """The image enlarged, with a white line between its patches."""
    scale = max(128 // image.shape[-1], 1)
    pixels = to_pixels(image).repeat(scale, 0).repeat(scale, 1)
    lines = np.arange(patch, image.shape[-1], patch) * scale
    pixels[lines] = pixels[:, lines] = 255
    return pixels


def shuffle_patches(image: Tensor, patch: int, seed: int = 0) -> Tensor:
    patches = F.unfold(image.float(), patch, stride=patch)  # (3 patch patch, patches)
    order = torch.randperm(patches.shape[1], generator=torch.Generator().manual_seed(seed))
    return F.fold(patches[:, order], image.shape[1:], patch, stride=patch).byte()


def get_patch_sections(image: Tensor, seed: int = 0) -> Sections:
    size, tiles = image.shape[-1], [("the image", to_pixels(image))]
    patches = [patch for patch in (8, 4) if size % patch == 0]
    for patch in patches:
        tiles.append(
            (f"patch {patch}: {(size // patch) ** 2} tokens", separate_patches(image, patch))
        )
    for patch in patches:
        shuffled = shuffle_patches(image, patch, seed)
        tiles.append((f"patch {patch}, shuffled", separate_patches(shuffled, patch)))
    return {
        "Patches. Without position embeddings, a ViT cannot tell that they were shuffled": tiles
    }


def get_augmentation_sections(image: Tensor, seed: int = 0) -> Sections:
    operations = [(name, to_pixels(augment.apply_op(image[None], name)[0])) for name in augment.OPS]
    views = augment.augment(image.expand(7, -1, -1, -1), torch.Generator().manual_seed(seed))
    return {
        "RandAugment's 14 operations, at magnitude 9": operations,
        "What training sees: a crop, a flip and two operations": [
            ("", to_pixels(v)) for v in views
        ],
    }


def get_mixing_sections(image: Tensor, other_image: Tensor) -> Sections:
    pair, targets, size = torch.stack([image, other_image]).float(), torch.eye(2), image.shape[-1]
    tiles = [("image A", to_pixels(image)), ("image B", to_pixels(other_image))]
    for name, (images, mixed_targets) in [
        ("MixUp", mix.mixup(pair, targets, 0.25)),
        ("MixUp", mix.mixup(pair, targets, 0.5)),
        ("CutMix", mix.cutmix(pair, targets, 0.25, 2 * size // 3, size // 2)),
        ("CutMix", mix.cutmix(pair, targets, 0.5, 2 * size // 3, 2 * size // 3)),
    ]:
        caption = f"{name}\n{mixed_targets[0, 0]:.0%} A, {mixed_targets[0, 1]:.0%} B"
        tiles.append((caption, to_pixels(images[0].round())))
    return {"Mixing: the target is mixed as the pixels are": tiles}


def plot_patches(image: Tensor) -> Figure:
    return plot_tile_sections(get_patch_sections(image), 5, tile_inches=1.7)


def plot_augmentations(image: Tensor, seed: int = 0) -> Figure:
    return plot_tile_sections(get_augmentation_sections(image, seed), 7)


def plot_mixing(image: Tensor, other_image: Tensor) -> Figure:
    return plot_tile_sections(get_mixing_sections(image, other_image), 6)


def plot_fixes(image: Tensor, other_image: Tensor, seed: int = 0) -> Figure:
    sections = get_patch_sections(image, seed) | get_augmentation_sections(image, seed)
    return plot_tile_sections(sections | get_mixing_sections(image, other_image), 7)


@torch.no_grad()
def plot_shuffled_patches(model: classifier.Classifier, image: Tensor, seed: int = 0) -> Figure:
    """The model's prediction for an image and for its shuffled patches."""
    patch = model.spec.get("patch") or math.gcd(image.shape[-1], 4)
    pair = torch.stack([image, shuffle_patches(image, patch, seed)])
    models = {"the model as it is": model}
    without_positions = copy.deepcopy(model)
    for name, parameter in without_positions.named_parameters():
        if name.endswith("pos_embed"):
            parameter.zero_()
            models["its position embeddings set to 0"] = without_positions

    figure = create_figure(4 + 3.4 * len(models), 3.2)
    image_axes, *bar_axes = figure.subplots(1, 1 + len(models))
    tiles = [
        (name, separate_patches(x, patch))
        for name, x in zip(("original", "shuffled"), pair, strict=True)
    ]
    draw_tiles(image_axes, "", tiles, 2)
    for axes, (title, variant) in zip(bar_axes, models.items(), strict=True):
        probabilities = variant.eval()(pair.to(model.mean.device)).softmax(1).cpu().numpy()
        labels = np.sort(probabilities.max(0).argsort()[-10:])  # the ten likeliest classes
        positions = np.arange(len(labels))
        axes.barh(positions - 0.2, probabilities[0, labels], 0.4, color=BLUE, label="original")
        axes.barh(positions + 0.2, probabilities[1, labels], 0.4, color=ORANGE, label="shuffled")
        axes.set_yticks(positions, [model.classes[label] for label in labels], parse_math=False)
        difference = np.abs(probabilities[0] - probabilities[1]).max()
        axes.set(title=title, xlabel=f"probability (largest difference: {difference:.4f})")
        axes.invert_yaxis()
    figure.legend(
        *bar_axes[0].get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False
    )
    return figure
