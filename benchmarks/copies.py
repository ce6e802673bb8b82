"""Copies found and distinct images matched: python -m benchmarks.copies DATA_DIR

DATA_DIR holds CIFAR-10. The handwritten digits are scikit-learn's.
"""

import io
import sys
import time

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits
from torch import Tensor

from vitladder.data import cifar, duplicates, image_io
from vitladder.reporting.tables import format_markdown_table
from vitladder.settings import DataConfig

RNG = np.random.default_rng(0)


def make_copy(image: Image.Image) -> Image.Image:
    """Resized by 0.75 to 2, and saved as a JPEG of quality 60 to 95."""
    size, buffer = round(image.width * RNG.choice([0.75, 1, 1, 2])), io.BytesIO()
    image.resize((size, size)).save(buffer, "JPEG", quality=int(RNG.integers(60, 96)))
    return Image.open(buffer)


def render_digit() -> Image.Image:
    image, font = Image.new("L", (112, 112)), ImageFont.load_default(int(RNG.integers(60, 90)))
    x, y = RNG.normal(56, 3, 2)
    digit, stroke_width = str(RNG.integers(10)), int(RNG.integers(4))
    ImageDraw.Draw(image).text((x, y), digit, 255, font, "mm", stroke_width=stroke_width)
    return image.rotate(RNG.normal(0, 10)).resize((28, 28))


def stack(images: list[Image.Image]) -> Tensor:
    return image_io.stack_images([image_io.decode_image(image, 32) for image in images], {})


def measure_matches(images: list[Image.Image]) -> dict[str, str]:
    """A tenth of the images is searched for among the others, as in an automatic split."""
    count, pixels = len(images) // 10, stack(images)
    start_time = time.perf_counter()
    sketches = duplicates.compute_sketches(pixels)
    false_matches, _ = duplicates.find_copies(sketches[:count], sketches[count:])
    seconds = time.perf_counter() - start_time
    copies = duplicates.compute_sketches(stack([make_copy(image) for image in images[-count:]]))
    found, _ = duplicates.find_copies(copies, sketches[count:])
    return {
        "copies found": f"{len(found.unique()) / count:.1%}",
        "distinct images matched": f"{len(false_matches.unique()) / count:.1%}",
        "seconds": f"{seconds:.2f}",
    }


def main() -> None:
    pixels, _, _ = cifar.load_cifar(DataConfig("cifar10", sys.argv[1]), test=False)
    photos = [Image.fromarray(image) for image in pixels.permute(0, 2, 3, 1).numpy()]
    digits = (load_digits().images * 255 / 16).astype(np.uint8)
    colors = RNG.integers(256, size=(3000, 3)).tolist()
    image_sets = {
        "5,000 of CIFAR-10": photos[:5000],
        "50,000 of CIFAR-10": photos,
        "1,797 handwritten digits": [Image.fromarray(digit).resize((32, 32)) for digit in digits],
        "10,000 digits printed in one font": [render_digit() for _ in range(10_000)],
        "3,000 flat colors": [Image.new("RGB", (32, 32), tuple(color)) for color in colors],
    }
    rows = [{"images": name} | measure_matches(images) for name, images in image_sets.items()]
    print(format_markdown_table(rows, list(rows[0])))


if __name__ == "__main__":
    main()
