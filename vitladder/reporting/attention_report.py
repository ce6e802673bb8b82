"""Writes the directory of predict.py --attention."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from vitladder import classifier, console, files
from vitladder.data import image_io
from vitladder.reporting import attention, model_figures
from vitladder.reporting.drawing import save_figure

DISPLAY_SIZE = 512  # a larger image is scaled down


class AttentionReport:
    """Call `add_image` for each image, then `finish`."""

    def __init__(self, model: classifier.Classifier, directory: Path) -> None:
        if not attention.has_attention(model):
            raise console.UserError(f"--attention: a {model.config.model} has no attention")
        self.model, self.directory = model, directory
        self.images: list[Tensor] = []

    def load_original(self, path: str) -> np.ndarray | None:
        """The file as the model saw it, but larger. None if the model's input is all there is."""
        if not os.path.isfile(path):
            return None
        with image_io.configure_pillow():
            image = image_io.convert_to_rgb(image_io.open_image(path, DISPLAY_SIZE))
        if image.mode != "RGB" or self.model.config.resize_mode != "squash":
            return None
        return np.asarray(ImageOps.contain(image, (DISPLAY_SIZE, DISPLAY_SIZE)))

    def add_image(self, image: Tensor, path: str) -> None:
        self.images.append(image.clone())
        stem = f"{len(self.images):04}-{Path(path).stem[:50]}"  # two files may have one name
        overview = model_figures.plot_attention(self.model, image, self.load_original(path))
        save_figure(overview, self.directory / f"{stem}.png")
        save_figure(
            model_figures.plot_heads(self.model, image), self.directory / f"{stem}-heads.png"
        )

    def finish(self) -> None:
        if not self.images:
            return
        distances = attention.measure_distances(self.model, torch.stack(self.images))
        # Always written: it also marks this directory as not being a class.
        values = {title: heads.tolist() for title, heads in distances.items()}
        files.write_json(self.directory / "distance.json", values)
        if distances:
            figure = model_figures.plot_distances(distances, self.model.config.image_size)
            save_figure(figure, self.directory / "distance.png")
        if attention.get_position_grids(self.model):
            save_figure(model_figures.plot_positions(self.model), self.directory / "positions.png")
