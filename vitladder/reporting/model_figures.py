"""Figures of what a model has learned: positions, attention and mistakes.

An image is uint8 (3, size, size), and `images` is a batch of those.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from vitladder import classifier, console
from vitladder.reporting import attention
from vitladder.reporting.drawing import BLUE, GRAY, Tile, create_figure, plot_tile_sections
from vitladder.reporting.input_figures import to_pixels

OVERLAY_SIZE = 192
MAX_POSITION_GRID = 16  # a larger grid is subsampled


def plot_positions(model: classifier.Classifier) -> Figure:
    """One map for each patch: the cosine similarity of its position embedding to all the others."""
    grids = attention.get_position_grids(model)
    if not grids:
        raise console.UserError(f"this {model.config.model} has no learned position embeddings")
    figure = create_figure(5.4 * len(grids) + 1, 5.9)
    all_axes = figure.subplots(1, len(grids), squeeze=False)[0]
    for axes, (name, grid) in zip(all_axes, grids.items(), strict=True):
        stride = math.ceil(len(grid) / MAX_POSITION_GRID)
        similarity = attention.compute_position_similarity(grid[::stride, ::stride])
        size = len(similarity)
        padded = F.pad(similarity, (0, 1, 0, 1), value=torch.nan)  # a gap between the maps
        mosaic = padded.permute(0, 2, 1, 3).reshape(size * (size + 1), -1)[:-1, :-1]
        drawn = axes.imshow(
            mosaic.numpy(), cmap="viridis", vmin=-1, vmax=1, interpolation="nearest"
        )
        ticks = np.arange(size) * (size + 1) + (size - 1) / 2
        labels = [str(1 + stride * index) for index in range(size)]
        axes.set_xticks(ticks, labels)
        axes.set_yticks(ticks, labels)
        axes.set(title=name, xlabel="patch column", ylabel="patch row", frame_on=False)
    figure.colorbar(drawn, ax=all_axes, shrink=0.7, label="cosine similarity")
    figure.suptitle(
        "Each small map is one patch:\nhow similar its position embedding is to every other's"
    )
    return figure


def plot_distances(
    distances: dict[str, Tensor], image_size: int, untrained: dict[str, Tensor] | None = None
) -> Figure:
    figure = create_figure(7, 1.6 + 0.4 * len(distances))
    axes = figure.subplots()
    series = [
        (untrained or {}, GRAY, "before training", -0.18),
        (distances, BLUE, "a trained head", 0),
    ]
    for values, color, label, offset in series:
        rows = [row + offset for row, heads in enumerate(values.values()) for _ in heads]
        if rows:
            axes.scatter(
                torch.cat(list(values.values())).numpy(), rows, color=color, alpha=0.8, label=label
            )
    # The mean distance between two points of a unit square is 0.52.
    axes.axvline(0.52 * image_size, color=GRAY, linestyle="--", label="uniform attention")
    axes.set_yticks(range(len(distances)), list(distances))
    axes.set(xlabel="mean attention distance, pixels (left: the head attends nearby)")
    axes.set(xlim=(0, None), ylim=(len(distances) - 0.5, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_attention_distance(
    model: classifier.Classifier, images: Tensor, untrained: classifier.Classifier | None = None
) -> Figure:
    """How far away each head attends, on average over `images`."""
    before = None if untrained is None else attention.measure_distances(untrained, images)
    return plot_distances(attention.measure_distances(model, images), images.shape[-1], before)


def overlay_heatmap(
    pixels: np.ndarray, heat: Tensor, query: tuple[int, int] | None = None
) -> np.ndarray:
    """Over the gray image, from zero (dark) to the maximum (yellow). `query` is outlined."""
    image = Image.fromarray(pixels).convert("L")
    if max(image.size) < OVERLAY_SIZE:
        image = image.resize((OVERLAY_SIZE, OVERLAY_SIZE), Image.Resampling.NEAREST)
    gray = np.asarray(image)[..., None]
    scaled = F.interpolate((heat / heat.max().clamp(min=1e-12))[None, None], gray.shape[:2])[0, 0]
    overlay = 0.35 * gray + 0.65 * 255 * colormaps["inferno"](scaled.numpy())[..., :3]
    if query is not None:
        top, left = (index * len(gray) // len(heat) for index in query)
        box = overlay[top:, left:][: len(gray) // len(heat), : len(gray) // len(heat)]
        box[:2] = box[-2:] = box[:, :2] = box[:, -2:] = (0, 255, 255)
    return overlay.astype(np.uint8)


def make_head_tile(
    layer: attention.AttentionLayer, head: int, index: int, image: Tensor
) -> np.ndarray:
    """What the central patch attends to, or the class token if it is the only query."""
    if not layer.has_patch_queries:
        return overlay_heatmap(to_pixels(image), layer.get_readout_maps()[index, head])
    center = layer.grid_size // 2
    weights = layer.get_patch_weights()[index, head, center * layer.grid_size + center]
    return overlay_heatmap(to_pixels(image), weights.view(layer.grid_size, -1), (center, center))


def plot_heads(model: classifier.Classifier, image: Tensor) -> Figure:
    """A map for each head of each layer."""
    tiles = []
    layers = attention.record_layers(model, image[None])
    for layer in layers:
        query = "" if layer.has_patch_queries else "\n(class token)"
        for head in range(layer.weights.shape[1]):
            tiles.append(
                (f"{layer.title}\nhead {head}{query}", make_head_tile(layer, head, 0, image))
            )
    column_count = max(layers[0].weights.shape[1], 4)
    return plot_tile_sections(
        {"What the outlined patch attends to, in each head": tiles}, column_count
    )


def plot_local_heads(model: classifier.Classifier, images: Tensor, count: int = 6) -> Figure:
    """The heads with the least and the greatest attention distance, on the first `count` images."""
    distances, images = attention.measure_distances(model, images), images[:count]
    layers = {layer.title: layer for layer in attention.record_layers(model, images)}
    heads = sorted(
        (distance, title, head)
        for title, values in distances.items()
        for head, distance in enumerate(values.tolist())
    )
    if not heads:
        raise console.UserError("no layer of this model has patches as its queries")
    sections: dict[str, list[Tile]] = {"Images": [("", to_pixels(image)) for image in images]}
    for name, (distance, title, head) in (("most", heads[0]), ("least", heads[-1])):
        heading = f"The outlined patch's attention in the {name} local head"
        heading += f": {title}, head {head}, {distance:.1f} px"
        sections[heading] = [
            ("", make_head_tile(layers[title], head, index, image))
            for index, image in enumerate(images)
        ]
    return plot_tile_sections(sections, max(len(images), 6))


def plot_attention(
    model: classifier.Classifier, image: Tensor, original: np.ndarray | None = None
) -> Figure:
    """What drove the prediction, and each layer's attention. `original` is a larger `image`."""
    pixels = to_pixels(image) if original is None else original
    label, probability, occlusion = attention.compute_occlusion_map(model, image)
    layers = attention.record_layers(model, image[None])
    maps = {layer.title: layer.get_readout_maps()[0].mean(0) for layer in layers}
    size = max(map(len, maps.values()))
    resized = [F.interpolate(heat[None, None], size)[0, 0] for heat in maps.values()]
    maps = {"all layers": torch.stack([heat / heat.sum() for heat in resized]).nansum(0), **maps}
    query = "class" if layers[0].num_prefix_tokens else "average"
    sections = {
        "What drove the prediction": [
            (f"{model.classes[label]} {probability:.0%}", pixels),
            ("hiding this would weaken it", overlay_heatmap(pixels, occlusion)),
        ],
        f"What the {query} token attends to": [
            (title, overlay_heatmap(pixels, heat)) for title, heat in maps.items()
        ],
    }
    return plot_tile_sections(sections, 4, tile_inches=2.2)


def plot_mistakes(
    model: classifier.Classifier, images: Tensor, labels: Tensor | Sequence[int], count: int = 32
) -> Figure:
    """The most confident wrong predictions."""
    confidences, predictions = model.predict(images).max(1)
    wrong = (predictions != torch.as_tensor(labels)).nonzero()[:, 0]
    tiles = []
    for index in wrong[confidences[wrong].argsort(descending=True)][:count].tolist():
        true_name, predicted_name = model.classes[labels[index]], model.classes[predictions[index]]
        caption = f"true: {true_name[:16]}\n{predicted_name[:16]} {confidences[index]:.0%}"
        tiles.append((caption, to_pixels(images[index])))
    blank = [("none", np.full((1, 1, 3), 255, np.uint8))]
    return plot_tile_sections({"The most confident mistakes": tiles or blank}, 8)
