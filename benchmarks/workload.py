"""The work of one timed round, and the random inputs for it. No data set is needed."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vitladder.data.sources import Split, make_split
from vitladder.settings import DataConfig

EXIT_STACK = contextlib.ExitStack()  # resources that a case holds until its process ends
CLASSES = list("0123456789")


class PreparedCase(NamedTuple):
    run_round: Callable[[], int]  # returns the number of images
    flops_per_image: int = 0  # 0 if unknown


@dataclass(frozen=True)
class Workload:
    device: torch.device
    batch_size: int
    steps: int
    image_size: int = 32
    end_to_end: bool = False  # an epoch with its augmentation and evaluation, not only steps

    @property
    def image_count(self) -> int:
        return self.batch_size * self.steps

    def repeat(self, function: Callable[[], object]) -> int:
        for _ in range(self.steps):
            function()
        return self.image_count

    def feed_from_memory(self, step: Callable[[Tensor, Tensor], object]) -> Callable[[], int]:
        images = torch.randn(
            self.batch_size, 3, self.image_size, self.image_size, device=self.device
        )
        targets = torch.rand(self.batch_size, len(CLASSES), device=self.device).softmax(1)
        return partial(self.repeat, partial(step, images, targets))


def make_random_split(count: int, size: int) -> Split:
    images = torch.randint(256, (count, 3, size, size), dtype=torch.uint8)
    labels, config = torch.arange(count) % len(CLASSES), DataConfig("random", image_size=size)
    return make_split(images.numpy(), labels, CLASSES, "random", config)


def write_random_files(workload: Workload) -> list[str]:
    directory = EXIT_STACK.enter_context(tempfile.TemporaryDirectory())
    images = make_random_split(workload.image_count, workload.image_size).images
    paths = [f"{directory}/{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
    return paths
