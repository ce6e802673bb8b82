"""Decodes image files into uint8 tensors, in the same way for training and for prediction."""

import hashlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from vitladder import console

ImageSource = str | os.PathLike | Image.Image
# The values of black and white for integer ("I") and float ("F") images of more than 8 bits.
IntensityRanges = dict[str, list[float]]
STANDARD_MAX_VALUES = (1, 255, 1023, 4095, 16383, 65535)
MIN_DRAFT_SIZE = 256  # a large JPEG is decoded at a fraction of its size, but no smaller than this
BLANK_REASON = "blank: white on a transparent background"
MAX_PIXELS = 500_000_000  # above a phone's 200 million, and an A3 scan at 1200 dpi
PILLOW_SETTINGS_LOCK = threading.RLock()


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # uint8 (size, size, 3), or float32 (size, size) at a high bit depth
    high_bit_depth_mode: str  # "I", "F", or "" for 8 bits
    pixel_hash: int  # independent of the file's name and format, and of --image-size
    is_blank: bool = False  # whether only its transparency showed anything


def hash_pixels(pixels: bytes) -> int:
    digest = hashlib.sha1(pixels, usedforsecurity=False).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


@contextmanager
def configure_pillow() -> Iterator[None]:
    """Read what a viewer shows. These settings are global, so they are restored afterwards."""
    with PILLOW_SETTINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        previous = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
        # Pillow warns above MAX_IMAGE_PIXELS, and refuses twice that.
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = True, MAX_PIXELS // 2
        Image.init()
        try:
            yield
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = previous


def open_image(source: ImageSource, min_size: int) -> Image.Image:
    """With its EXIF rotation applied. Call it under `configure_pillow`."""
    if isinstance(source, Image.Image):
        image = source.copy()
    else:
        formats = ["JPEG", "PNG", *(name for name in Image.ID if name != "EPS")]  # no Ghostscript
        with Image.open(source, formats=formats) as image:
            image.draft(None, (min_size, min_size))
            image.load()
    with suppress(Exception):  # it rotates first, and may then fail on a malformed tag
        ImageOps.exif_transpose(image, in_place=True)
    return image


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Over a white background. An image of a high bit depth is left as it is."""
    if image.mode[0] in "IF":
        return image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_image(source: ImageSource, size: int, resize_mode: str = "squash") -> DecodedImage:
    """The mode "squash" resizes the whole image, and "center_crop" keeps its central square."""
    original = open_image(source, MIN_DRAFT_SIZE)
    image = convert_to_rgb(original)
    mode = "" if image.mode == "RGB" else image.mode[0]
    # Channels first, like the tensors. Pillow extracts a channel faster than numpy transposes.
    planes = [np.asarray(image).tobytes()] if mode else [image.tobytes("raw", c) for c in "RGB"]
    pixel_hash = hash_pixels(b"".join(planes))
    is_blank = False
    if not mode and original.has_transparency_data and np.asarray(image).min() >= 250:
        is_blank = original.convert("RGBA").getchannel("A").getextrema() != (255, 255)

    if image.size == (size, size) and size < MIN_DRAFT_SIZE and not mode:
        return DecodedImage(np.asarray(image), "", pixel_hash, is_blank)
    if resize_mode == "center_crop":
        image = convert_to_rgb(open_image(source, 4 * size))
        return DecodedImage(crop_center(image, size), "", pixel_hash, is_blank)
    if size > MIN_DRAFT_SIZE:
        image = convert_to_rgb(open_image(source, size))
    if not mode:
        return DecodedImage(np.asarray(image.resize((size, size))), "", pixel_hash, is_blank)
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    resized = np.asarray(Image.fromarray(values).resize((size, size)))
    return DecodedImage(resized.clip(values.min(), values.max()), mode, pixel_hash)


def crop_center(image: Image.Image, size: int) -> np.ndarray:
    """With a fixed intensity range: 0 to 65535 for integers, and 0 to 1 for floats."""
    if image.mode != "RGB":
        values = np.asarray(image).astype(float)
        values = (values / 257).round() if image.mode[0] == "I" else 255 * values + 0.5
        image = Image.fromarray(values.astype(np.float32)).convert("RGB")
    return np.asarray(ImageOps.fit(image, (size, size)))


def decode_images(
    sources: Sequence[ImageSource], size: int, resize_mode: str
) -> Iterator[DecodedImage | str]:
    """In order, on every core. A source that cannot be decoded yields the reason."""

    def try_decode(source: ImageSource) -> DecodedImage | str:
        try:
            return decode_image(source, size, resize_mode)
        except Image.UnidentifiedImageError:
            return "not an image that Pillow can read"
        except Exception as error:  # a damaged file can raise any exception
            return getattr(error, "strerror", None) or console.format_error(error)

    def decode_chunk(chunk: Sequence[ImageSource]) -> list[DecodedImage | str]:
        return [try_decode(source) for source in chunk]

    thread_count = os.cpu_count() or 1
    window = 4 * thread_count  # the chunks in flight, which bounds the memory
    chunk_size = min(max(len(sources) // window, 1), 256)
    chunks = [sources[start : start + chunk_size] for start in range(0, len(sources), chunk_size)]
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(chunks), window):
            with configure_pillow():
                decoded_chunks = list(pool.map(decode_chunk, chunks[start : start + window]))
            for decoded in decoded_chunks:
                yield from decoded


def get_nominal_range(low: float, high: float) -> list[float]:
    return [min(low, 0.0), next((white for white in STANDARD_MAX_VALUES if high <= white), high)]


def measure_intensity_ranges(images: list[DecodedImage]) -> IntensityRanges:
    """One range for the whole data set, so that a darker image stays darker."""
    ranges = {}
    for mode in sorted({image.high_bit_depth_mode for image in images} - {""}):
        arrays = [image.pixels for image in images if image.high_bit_depth_mode == mode]
        low = float(np.percentile([a.min() for a in arrays], 1, method="lower"))  # less outliers
        high = float(np.percentile([a.max() for a in arrays], 99, method="higher"))
        black, white = get_nominal_range(low, high)
        has_low_contrast = 0 < high - low < (white - black) / 4
        is_majority = 2 * len(arrays) > len(images)
        ranges[mode] = [low, high] if has_low_contrast and is_majority else [black, white]
    return ranges


def stack_images(images: list[DecodedImage], ranges: IntensityRanges | None) -> Tensor:
    """uint8 (N, 3, size, size)."""
    batch = np.empty((len(images), 3, *images[0].pixels.shape[:2]), np.uint8)
    for output, (pixels, mode, _, _) in zip(batch, images, strict=True):
        if mode:
            black, white = (ranges or {}).get(mode) or get_nominal_range(pixels.min(), pixels.max())
            output[:] = (255 * (pixels - black) / (white - black)).round().clip(0, 255)
        else:
            output[:] = pixels.transpose(2, 0, 1)
    return torch.from_numpy(batch)
