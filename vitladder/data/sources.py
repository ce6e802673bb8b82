"""Loads each kind of --data into memory: a built-in data set, an .npz file, or a directory."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitladder import console
from vitladder.console import UserError
from vitladder.data import arrays, cifar, duplicates, image_folder, image_io, shapes
from vitladder.runtime import devices
from vitladder.settings import DataConfig

# (config, test) -> the training or the test split's images, labels and class names.
LoadBuiltin = Callable[[DataConfig, bool], tuple[arrays.Array, arrays.Array, list[str]]]

BUILTIN_DATASETS: dict[str, LoadBuiltin] = {
    "cifar10": cifar.load_cifar,
    "cifar100": cifar.load_cifar,
    "shapes": shapes.load_shapes,
}


@dataclass(frozen=True)
class Split:
    images: Tensor  # uint8 (N, 3, size, size)
    labels: Tensor  # int64 (N,)
    classes: list[str]
    image_hashes: Tensor  # int64 (N,): see image_io.hash_pixels
    sketches: Tensor  # see duplicates.compute_sketches
    names: np.ndarray  # (N,): each image's path, or its index in an array
    levels: image_io.IntensityRanges | None = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, index: Tensor) -> "Split":
        return replace(
            self,
            images=self.images[index],
            labels=self.labels[index],
            image_hashes=self.image_hashes[index],
            sketches=self.sketches[index],
            names=self.names[index.numpy()],
        )

    def get_index(self) -> duplicates.ImageIndex:
        return duplicates.ImageIndex(self.image_hashes, self.sketches)

    def to(self, device: torch.device) -> "Split":
        """A split that is too large for the device stays in RAM, and is copied in chunks."""
        if self.images.nbytes > devices.get_available_bytes(device) / 4:
            return self
        return replace(self, images=self.images.to(device), labels=self.labels.to(device))


LoadTestSplit = Callable[[], Split]  # deferred, so that --val-size leaves the test set unread


def load_source(config: DataConfig) -> tuple[Split, LoadTestSplit | None]:
    """All the training images, and a loader for the test split if the data has one."""
    if config.data in BUILTIN_DATASETS:
        return load_builtin(config, test=False), lambda: load_builtin(config, test=True)
    if Path(config.data).is_file():
        return load_npz(config)
    if config.split_version == 1:
        train_files, test_files = image_folder.list_version_1_splits(Path(config.data))
    else:
        is_lenient = config.split_version == 2 and config.layout != "classes"
        layout = "nested" if is_lenient else config.layout
        train_files, test_files = image_folder.list_splits(Path(config.data), layout)
    file_lists = [*train_files.values(), *(test_files or {}).values()]
    check_memory(sum(map(len, file_lists)), config.image_size)
    train = decode_listing(train_files, config)
    if test_files is None:
        return train, None
    return train, lambda: decode_listing(test_files, config, reference_split=train)


def load_builtin(config: DataConfig, test: bool) -> Split:
    if config.data == "shapes":  # it is rendered at the final size
        check_memory(shapes.TRAIN_SIZE + shapes.TEST_SIZE, config.image_size)
    images, labels, classes = BUILTIN_DATASETS[config.data](config, test)
    name = f"{config.data}-{'test' if test else 'train'}"
    pixels = arrays.to_rgb_batch(images, name)
    return make_split(pixels, torch.as_tensor(labels).long().flatten(), classes, name, config)


def load_npz(config: DataConfig) -> tuple[Split, LoadTestSplit | None]:
    train, evaluation, stored_classes = arrays.read_npz(Path(config.data))
    classes = stored_classes or [str(value) for value in np.unique(train.labels)]
    if len(np.unique(train.labels)) < 2:
        raise UserError(f"{train.name} has only one class: two are needed")

    def convert(split: arrays.NpzSplit) -> Split:
        labels = arrays.encode_labels(split, classes, are_indices=bool(stored_classes))
        return make_split(split.images, labels, classes, split.name, config, split.hashes)

    return convert(train), None if evaluation is None else lambda: convert(evaluation)


def make_split(
    pixels: np.ndarray,
    labels: Tensor,
    classes: list[str],
    name: str,
    config: DataConfig,
    hashes: np.ndarray | None = None,
) -> Split:
    """From uint8 (N, 3, H, W) of any size."""
    check_memory(len(pixels), config.image_size)
    if hashes is None:
        hashes = np.array([image_io.hash_pixels(image.tobytes()) for image in pixels])
    images = torch.from_numpy(np.require(pixels, requirements="W"))
    if images.shape[2:] != (config.image_size, config.image_size):
        images = F.interpolate(images, config.image_size, mode="bicubic", antialias=True)
    names = np.array([f"{name}-{index}" for index in range(len(images))], dtype=object)
    sketches = duplicates.compute_sketches(images)
    return Split(images.contiguous(), labels, classes, torch.from_numpy(hashes), sketches, names)


def decode_listing(
    listing: image_folder.Listing, config: DataConfig, reference_split: Split | None = None
) -> Split:
    """An evaluation split uses the intensity ranges of `reference_split`, and may lack a class."""
    files = [(path, label) for label, paths in enumerate(listing.values()) for path in paths]
    paths = [path for path, _ in files]
    decoded = image_io.decode_images(paths, config.image_size, config.resize_mode)
    images, labels, names, skipped_files = [], [], [], []
    for index, (image, (path, label)) in enumerate(zip(decoded, files, strict=True)):
        if isinstance(image, str):
            skipped_files.append(f"{path} ({image})")
        elif image.is_blank and config.split_version >= 3:
            skipped_files.append(f"{path} ({image_io.BLANK_REASON})")
        else:
            images.append(image)
            names.append(path)
            labels.append(label)
        if index % 256 == 0:
            console.print_progress(f"reading images: {index:,} of {len(files):,}")
    skipped = f"{len(skipped_files):,} files are skipped: {console.format_list(skipped_files, 3)}"
    present_labels = set(labels)
    empty_classes = [name for label, name in enumerate(listing) if label not in present_labels]
    if not images or (empty_classes and reference_split is None):
        kind = "training" if reference_split is None else "evaluation"
        message = f"no readable {kind} images in the class {console.format_list(empty_classes)}"
        raise UserError(f"{message}; {skipped}" if skipped_files else message)
    if skipped_files:
        console.print_note(skipped)

    if reference_split is not None:
        levels = reference_split.levels
    else:
        levels = (
            image_io.measure_intensity_ranges(images) if config.resize_mode == "squash" else None
        )
    hashes = torch.tensor([image.pixel_hash for image in images])
    pixels = image_io.stack_images(images, levels)
    sketches, name_array = duplicates.compute_sketches(pixels), np.array(names, dtype=object)
    return Split(pixels, torch.tensor(labels), list(listing), hashes, sketches, name_array, levels)


def check_memory(image_count: int, size: int) -> None:
    required = image_count * 3 * size * size
    available = devices.get_available_bytes(torch.device("cpu"))
    if required > 0.4 * available:  # loading and splitting make a temporary second copy
        raise UserError(
            f"{image_count:,} images at --image-size {size} take {required / 1e9:.1f} GB, and "
            f"loading needs twice that; this machine has {available / 1e9:.1f} GB. "
            "Lower --image-size or use fewer images"
        )
