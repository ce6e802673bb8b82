"""What all figures share: the figure class, the colors, and a grid of captioned images."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitladder import console

BLUE, ORANGE, GREEN, GRAY = "#2a6fb0", "#d9822b", "#2b8a5a", "#666666"
Tile = tuple[str, np.ndarray]  # a caption, and uint8 (H, W, 3)


class NotebookFigure(Figure):
    """A notebook displays it without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def create_figure(width: float, height: float) -> Figure:
    return NotebookFigure((width, height), dpi=110, layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise console.UserError(f"{path} needs the suffix of an image format, such as .png")
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the default font lacks some scripts
        figure.savefig(path)


def draw_tiles(axes: Axes, title: str, tiles: Sequence[Tile], column_count: int) -> None:
    """Each tile fits a unit square. One Axes for all of them draws much faster than one each."""
    caption_lines = max(len(caption.splitlines()) for caption, _ in tiles)
    cell_width, cell_height = 1.08, 1.08 + 0.15 * caption_lines
    for index, (caption, pixels) in enumerate(tiles):
        x, y = index % column_count * cell_width + 0.5, index // column_count * cell_height + 0.5
        half_height, half_width = np.array(pixels.shape[:2]) / max(pixels.shape[:2]) / 2
        extent = (x - half_width, x + half_width, y + half_height, y - half_height)
        axes.imshow(pixels, extent=extent, interpolation="nearest" if len(pixels) < 200 else None)
        axes.text(
            x, y + half_height + 0.03, caption, ha="center", va="top", size=9, parse_math=False
        )
    row_count = math.ceil(len(tiles) / column_count)
    axes.set(xlim=(0, column_count * cell_width), ylim=(row_count * cell_height, 0))
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_axis_off()


def plot_tile_sections(
    sections: dict[str, list[Tile]], column_count: int, tile_inches: float = 1.3
) -> Figure:
    """A titled grid for each section, one below the other."""
    heights = []
    for tiles in sections.values():
        caption_lines = max(len(caption.splitlines()) for caption, _ in tiles)
        heights.append(math.ceil(len(tiles) / column_count) * (1.08 + 0.15 * caption_lines))
    figure = create_figure(
        1.08 * column_count * tile_inches + 0.1, sum(heights) * tile_inches + 0.4 * len(heights)
    )
    grid = figure.subplots(len(sections), 1, height_ratios=heights, squeeze=False)
    for axes, (title, tiles) in zip(grid[:, 0], sections.items(), strict=True):
        draw_tiles(axes, title, tiles, column_count)
    return figure
