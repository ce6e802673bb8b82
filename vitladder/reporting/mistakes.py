"""Writes the figure of predict.py --mistakes."""

import heapq
from pathlib import Path

import torch
from torch import Tensor

from vitladder import classifier
from vitladder.reporting import model_figures
from vitladder.reporting.drawing import save_figure

MAX_MISTAKES = 32


class MistakeReport:
    """Keeps only the most confident mistakes, so its memory does not grow with the data."""

    def __init__(self, model: classifier.Classifier, path: Path) -> None:
        self.model, self.path = model, path
        self.mistakes: list[tuple[float, int, Tensor]] = []  # confidence, true label, image

    def add_mistake(self, image: Tensor, true_label: int, confidence: float) -> None:
        candidates = [*self.mistakes, (confidence, true_label, image.clone())]
        self.mistakes = heapq.nlargest(MAX_MISTAKES, candidates, key=lambda mistake: mistake[0])

    def finish(self) -> None:
        size = self.model.config.image_size
        images = torch.zeros(0, 3, size, size, dtype=torch.uint8)
        if self.mistakes:
            images = torch.stack([image for _, _, image in self.mistakes])
        labels = [label for _, label, _ in self.mistakes]
        save_figure(
            model_figures.plot_mistakes(self.model, images, labels, MAX_MISTAKES), self.path
        )
