"""Images and labels as arrays: the accepted formats, and .npz files."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitladder import console
from vitladder.console import UserError
from vitladder.data import image_io

Array = np.ndarray | Tensor
CHANNEL_COUNTS = (1, 3)
# The keys of each split's images and labels: Keras's, then MedMNIST's.
NPZ_KEYS = {
    split: [(f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]
    for split in ("train", "val", "test")
}


@dataclass(frozen=True)
class NpzSplit:
    name: str  # the key of its images
    images: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray | None  # of a Dataset's images before they were resized


def to_numpy(array: Array) -> np.ndarray:
    if isinstance(array, Tensor):
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    return array


def to_rgb_batch(array: Array, name: str) -> np.ndarray:
    """Gray or color, channels first or last, uint8 or floats in [0, 1] -> uint8 (N, 3, H, W)."""
    images = to_numpy(array)
    shape = images.shape
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and shape[3] in CHANNEL_COUNTS and shape[1] not in CHANNEL_COUNTS:
        images = images.transpose(0, 3, 1, 2)
    is_image = images.ndim == 4 and images.shape[1] in CHANNEL_COUNTS
    if not is_image or images.shape[3] in CHANNEL_COUNTS or not images.size:
        raise UserError(
            f"{name} has the shape {shape}, which is not plainly (N, H, W), (N, H, W, C) "
            "or (N, C, H, W) with 1 or 3 channels"
        )
    if images.dtype != np.uint8:
        is_numeric = images.dtype.kind in "fiub"
        low, high = (images.min(), images.max()) if is_numeric else ("?", "?")
        if images.dtype.kind != "f" or not -1e-3 <= float(low) <= float(high) <= 1 + 1e-3:
            raise UserError(
                f"{name} is {images.dtype} from {low} to {high}, but must be uint8, or floats from "
                "0 to 1. Leave out any normalization: training does its own"
            )
        images = np.rint(255 * images.astype(np.float32)).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(images, (len(images), 3, *images.shape[2:])))


def to_pillow_images(batch: Array, name: str) -> list[Image.Image]:
    return [Image.fromarray(image.transpose(1, 2, 0)) for image in to_rgb_batch(batch, name)]


def to_image_sources(images: object, is_gray_model: bool) -> list[image_io.ImageSource]:
    """What model.predict accepts: a path, a Pillow image, a uint8 array, or a list of those."""
    if isinstance(images, image_io.ImageSource):
        return [images]
    if isinstance(images, np.ndarray | Tensor):
        array = to_numpy(images)
        if array.dtype != np.uint8:
            raise TypeError(
                f"expected uint8 pixels, got a {type(images).__name__} of {images.dtype}"
            )
        if is_gray_model and array.ndim == 3 and len(array) == 3 and (array != array[0]).any():
            raise UserError(
                f"the shape {array.shape} may be one color image or three gray ones: "
                "pass a list of images, or (N, C, H, W)"
            )
        has_channels = array.ndim == 3 and {len(array), array.shape[2]} & set(CHANNEL_COUNTS)
        if array.ndim == 2 or has_channels:
            array = array[None]
        return [*to_pillow_images(array, "the array")] if len(array) else []
    is_iterable = hasattr(images, "__iter__") and not isinstance(images, bytes | bytearray | dict)
    if not is_iterable:
        raise TypeError(
            f"expected a path, a Pillow image or a uint8 array, got {type(images).__name__}"
        )
    items: Sequence[object] = list(images)  # type: ignore[call-overload]
    return [source for item in items for source in to_image_sources(item, is_gray_model=False)]


def to_label_vector(array: np.ndarray, image_count: int, name: str) -> np.ndarray:
    """Integers or strings, of shape (N,)."""
    if array.shape not in ((image_count,), (image_count, 1)):
        raise UserError(
            f"{name} has the shape {array.shape}, but must have one label for each of "
            f"{image_count:,} images. For one-hot labels, take their argmax"
        )
    labels = array.reshape(-1)
    if labels.dtype.kind in "US":
        return labels.astype(str)
    if labels.dtype.kind not in "fiub" or (labels.astype(float) % 1 != 0).any():
        raise UserError(f"{name} must be integers or strings, but has other {labels.dtype} values")
    return labels.astype(np.int64)


def read_npz(path: Path) -> tuple[NpzSplit, NpzSplit | None, list[str] | None]:
    """The training split, the evaluation split if there is one, and the optional class names."""
    try:
        with np.load(path) as archive:
            found = {}
            for split, key_pairs in NPZ_KEYS.items():
                for image_key, label_key in key_pairs:
                    if image_key in archive and label_key in archive:
                        found[split] = image_key, label_key
            if "train" not in found:
                raise UserError(
                    f"{path} needs x_train and y_train, or train_images and train_labels. "
                    f"It has {console.format_list(archive.files)}"
                )
            # As in a directory, a test split beside a validation split is for the very end.
            eval_keys = found.get("val") or found.get("test")
            used_keys = {"classes", *found["train"], *(eval_keys or ())}
            unused_keys = [key for key in archive if key not in used_keys and "hashes" not in key]
            if unused_keys:
                console.print_note(f"these arrays are not read: {console.format_list(unused_keys)}")

            def read_split(image_key: str, label_key: str) -> NpzSplit:
                images = to_rgb_batch(archive[image_key], image_key)
                labels = to_label_vector(archive[label_key], len(images), label_key)
                return NpzSplit(image_key, images, labels, archive.get(f"{image_key}_hashes"))

            classes = archive["classes"].astype(str).tolist() if "classes" in archive else None
            return read_split(*found["train"]), eval_keys and read_split(*eval_keys), classes
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not an .npz file of plain arrays ({error})") from None


def encode_labels(split: NpzSplit, classes: list[str], are_indices: bool) -> Tensor:
    """Integer labels are indices if the class names were given, and else names themselves."""
    values, inverse = np.unique(split.labels, return_inverse=True)
    indices = {name: index for index, name in enumerate(classes)}
    if are_indices and values.dtype.kind == "i":
        indices = {str(index): index for index in range(len(classes))}
    unknown = [str(value) for value in values if str(value) not in indices]
    if unknown:
        raise UserError(
            f"the labels of {split.name} include {console.format_list(unknown)}, but the training "
            f"classes are {console.format_list(classes)}"
        )
    return torch.tensor([indices[str(value)] for value in values])[inverse]
