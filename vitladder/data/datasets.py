"""Converts the Datasets of train.fit into an .npz file, on which a run is like any other."""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from vitladder import console, files
from vitladder.console import UserError
from vitladder.data import arrays, image_io, sources

CHUNK_SIZE = 1024


@runtime_checkable
class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


def get_class_names(dataset: object) -> list[str] | None:
    """`.classes`, also through a torch.utils.data.Subset."""
    if hasattr(dataset, "classes"):
        return [str(name) for name in dataset.classes]
    return get_class_names(dataset.dataset) if hasattr(dataset, "dataset") else None


def read_item(dataset: MapStyleDataset, index: int) -> tuple[image_io.ImageSource, object]:
    item = dataset[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"data[{index}] must be (image, label), got {type(item).__name__}")
    image, label = item
    if isinstance(image, np.ndarray | Tensor):
        [image] = arrays.to_pillow_images(image[None], f"the image of data[{index}], as a batch,")
    if not isinstance(image, image_io.ImageSource):
        raise TypeError(f"data[{index}] has an image of type {type(image).__name__}")
    return image, arrays.to_numpy(label) if isinstance(label, Tensor) else label


def iterate_items(
    dataset: MapStyleDataset, size: int
) -> Iterator[tuple[image_io.DecodedImage, object]]:
    with image_io.configure_pillow():
        for index in range(len(dataset)):
            image, label = read_item(dataset, index)
            yield image_io.decode_image(image, size), label
            if index % CHUNK_SIZE == 0:
                console.print_progress(f"reading images: {index:,} of {len(dataset):,}")


def convert_datasets(data: object, size: int) -> dict[str, np.ndarray]:
    """The arrays of the .npz file, for one Dataset or for (train, test)."""
    datasets: list[MapStyleDataset] = []
    for dataset in data if isinstance(data, tuple) and len(data) == 2 else [data]:
        if not isinstance(dataset, MapStyleDataset) or isinstance(
            dataset, np.ndarray | Tensor | dict
        ):
            raise TypeError(
                "data must be a name, a path, a map-style Dataset of (image, label) or a tuple of "
                f"two such Datasets, got {type(dataset).__name__}"
            )
        if not len(dataset):
            raise UserError("data has an empty Dataset")
        datasets.append(dataset)
    sources.check_memory(sum(map(len, datasets)), size)

    content, levels, train_classes = {}, None, get_class_names(datasets[0])
    if train_classes:
        content["classes"] = np.array(train_classes)
    for split, dataset in zip(("train", "test"), datasets, strict=False):
        images, label_list = zip(*iterate_items(dataset, size), strict=True)
        levels = image_io.measure_intensity_ranges(list(images)) if levels is None else levels
        pixels = image_io.stack_images(list(images), levels).numpy()
        labels = arrays.to_label_vector(np.array(label_list), len(pixels), f"the {split} labels")
        classes = get_class_names(dataset)
        if split == "test" and train_classes and classes and classes != train_classes:
            labels = np.array(classes)[labels]  # an ImageFolder numbers its own classes
        is_gray = (pixels == pixels[:, :1]).all()
        content[f"x_{split}"] = pixels[:, 0] if is_gray else pixels
        content[f"y_{split}"] = labels
        content[f"x_{split}_hashes"] = np.array([image.pixel_hash for image in images])
    return content


def write_npz(data: object, size: int, directory: Path) -> Path:
    """The file is named after its content, so equal data is stored once."""
    content, digest = convert_datasets(data, size), hashlib.sha256()
    for name, array in content.items():
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    path = directory / f"dataset-{digest.hexdigest()[:12]}.npz"
    with files.lock_directory(directory, wait=True):
        if not path.exists():
            buffer = io.BytesIO()
            np.savez(buffer, **content)  # type: ignore[arg-type]
            files.write_atomic(path, buffer.getvalue())
    return path
