"""Chooses the images to train on and the images to evaluate on. No choice depends on --seed."""

import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitladder import console
from vitladder.console import UserError
from vitladder.data import sources
from vitladder.data.duplicates import ImageIndex, find_candidates, find_copies
from vitladder.data.sources import Split
from vitladder.settings import DataConfig

HOLDOUT_FRACTION = 0.1  # of data that has no test split
EMPTY_INDEX = ImageIndex()


@dataclass(frozen=True)
class Splits:
    train: Split
    eval: Split
    config: DataConfig  # with the val_size that was used

    @property
    def eval_name(self) -> str:
        return "val" if self.config.val_size else "test"

    def to(self, device: torch.device) -> "Splits":
        return replace(self, train=self.train.to(device), eval=self.eval.to(device))

    def limit_eval(self, size: int | None) -> "Splits":
        """With a fixed random subset of the evaluation split."""
        if size is None or size >= len(self.eval):
            return self
        order = torch.randperm(len(self.eval), generator=torch.Generator().manual_seed(0))
        return replace(self, eval=self.eval.select(order[:size]))

    def hash_tensors(self) -> str:
        digest = hashlib.sha256()
        for split in (self.train, self.eval):
            digest.update(repr(split.classes).encode())
            digest.update(split.labels.cpu().numpy().data)
            digest.update(split.images.cpu().numpy().data)
        return digest.hexdigest()[:12]

    def hash_eval_split(self) -> str:
        """Equal for the same labelled images, in any order and at any --image-size."""
        names = [self.eval.classes[label] for label in self.eval.labels.tolist()]
        pairs = sorted(zip(self.eval.image_hashes.tolist(), names, strict=True))
        return hashlib.sha256(ascii(pairs).encode()).hexdigest()[:12]


def load_splits(
    config: DataConfig,
    parent_images: ImageIndex = EMPTY_INDEX,
    parent_val_size: float | None = None,
) -> Splits:
    """`parent_images` are those that the model of --init was trained on."""
    is_builtin = config.data in sources.BUILTIN_DATASETS
    # Ordering by content makes a split survive the renaming and adding of files.
    by_content = not is_builtin and config.split_version >= 2
    match_copies = not is_builtin and config.split_version >= 3  # else only identical pixels
    train, load_test_split = sources.load_source(config)
    is_known = torch.isin(train.image_hashes, parent_images.hashes)
    val_size = config.val_size
    if val_size is None and is_known.any():
        val_size = parent_val_size  # on the parent's data, its test set stays unread
    if not len(parent_images.sketches):  # an older model has none, but its images may be here
        parent_images = replace(parent_images, sketches=train.sketches[is_known])

    def is_in_index(split: Split, index: ImageIndex) -> Tensor:
        if match_copies:
            return index.contains(split.image_hashes, split.sketches)
        return torch.isin(split.image_hashes, index.hashes)

    def hold_out(split: Split, indices: Tensor) -> tuple[Split, Split]:
        if match_copies:
            indices = add_copies(split, indices)
        return split.select(~torch.isin(torch.arange(len(split)), indices)), split.select(indices)

    loaded = [train]
    if load_test_split is None:
        is_known = is_in_index(train, parent_images)
        train, evaluation = hold_out(train, choose_test_images(train, is_known, by_content))
    if val_size:
        is_known = is_in_index(train, parent_images)
        train, evaluation = hold_out(
            train, choose_val_images(train, val_size, is_known, by_content)
        )
    elif load_test_split is not None:
        evaluation = load_test_split()
        loaded.append(evaluation)
    if not is_builtin:
        report_conflicting_labels(loaded)
    if config.train_size:
        train = select_balanced_subset(train, config.train_size, by_content)

    is_official_test_set = is_builtin and not val_size
    if config.split_version >= 2 and not is_official_test_set:
        is_overlap = is_in_index(evaluation, train.get_index()) | is_in_index(
            evaluation, parent_images
        )
        evaluation = remove_train_overlap(evaluation, is_overlap)
    return Splits(train, evaluation, replace(config, val_size=val_size or None))


def rank_within_class(split: Split, by_content: bool, is_first: Tensor | None = None) -> Tensor:
    """Number each class's images 0, 1, 2, ..., starting with those in the mask `is_first`."""
    if by_content:
        order = split.image_hashes.argsort(stable=True)
    else:
        order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
    if is_first is not None:
        order = order[(~is_first[order]).argsort(stable=True)]
    order = order[split.labels[order].argsort(stable=True)]
    class_sizes = split.labels.bincount()
    class_starts = class_sizes.cumsum(0) - class_sizes
    return order.argsort() - class_starts[split.labels]


def choose_test_images(split: Split, is_known: Tensor, by_content: bool) -> Tensor:
    """The indices of a tenth of each class, from the images that no parent was trained on."""
    class_sizes = split.labels.bincount()
    singleton_classes = [split.classes[label] for label in (class_sizes == 1).nonzero()[:, 0]]
    if singleton_classes:
        names = console.format_list(singleton_classes)
        raise UserError(f"a class needs two images, one to hold out: {names}")
    quotas = (class_sizes * HOLDOUT_FRACTION).round().clamp(min=1)
    is_in_quota = rank_within_class(split, by_content, ~is_known) < quotas[split.labels]
    return (is_in_quota & ~is_known).nonzero()[:, 0]


def choose_val_images(split: Split, val_size: float, is_known: Tensor, by_content: bool) -> Tensor:
    """Each class contributes in proportion to its size, and keeps at least one image."""
    count = int(val_size) or max(round(val_size * len(split)), 1)
    if count > len(split) - len(split.classes):
        raise UserError(f"--val-size {val_size} leaves too few of the {len(split):,} images")
    ranks = rank_within_class(split, by_content, is_known)
    sort_key = ranks / (split.labels.bincount()[split.labels] - 0.5)
    return sort_key.argsort(stable=True)[-count:]


def add_copies(split: Split, held_out: Tensor) -> Tensor:
    """Extend the indices `held_out` by their copies, unless that would empty a class."""
    is_copy = torch.isin(split.image_hashes, split.image_hashes[held_out])
    is_other = ~torch.isin(torch.arange(len(split)), held_out)
    # Every held-out image is close to itself, so only the other images show which are candidates.
    candidates = held_out[find_candidates(split.sketches[held_out], split.sketches[is_other])]
    is_copy[find_copies(split.sketches[candidates], split.sketches)[1]] = True
    is_copy &= is_other
    is_copy &= torch.isin(split.labels, split.labels[is_other & ~is_copy])
    if is_copy.any():
        examples = console.format_list(split.names[is_copy.numpy()].tolist(), 2)
        console.print_note(
            f"{is_copy.sum():,} copies of held-out images are held out too: {examples}"
        )
    return torch.cat([held_out, is_copy.nonzero()[:, 0]])


def report_conflicting_labels(splits: list[Split]) -> None:
    first_by_hash: dict[int, tuple[int, str]] = {}
    conflicts = []
    for split in splits:
        rows = zip(split.image_hashes.tolist(), split.labels.tolist(), split.names, strict=True)
        for image_hash, label, name in rows:
            first_label, first_name = first_by_hash.setdefault(image_hash, (label, name))
            if first_label != label:
                conflicts.append(f"{first_name} = {name}")
    if conflicts:
        examples = console.format_list(conflicts, 10)
        console.print_note(f"{len(conflicts):,} identical images have different labels: {examples}")


def select_balanced_subset(split: Split, size: int, by_content: bool) -> Split:
    """The classes take turns, so each subset is contained in every larger one."""
    if size > len(split):
        raise UserError(f"--train-size {size} is more than the {len(split):,} images")
    order = rank_within_class(split, by_content).argsort(stable=True)
    return split.select(order[:size].sort().values)


def remove_train_overlap(evaluation: Split, is_overlap: Tensor) -> Split:
    if is_overlap.all():
        raise UserError(
            "no image is left to score: this run, or that of --init, is trained on them all "
            "or on their copies. "
            "Put new images in val/, beside train/, and leave --val-size out"
        )
    if is_overlap.any():
        examples = console.format_list(evaluation.names[is_overlap.numpy()].tolist(), 2)
        console.print_note(
            f"{is_overlap.sum():,} held-out images are also trained on, or their copies are, "
            f"and are not scored: {examples}"
        )
    return evaluation.select(~is_overlap)


def compute_channel_statistics(images: Tensor) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, on a scale of 0 to 1."""
    values = torch.arange(256, dtype=torch.float64) / 255
    counts = torch.stack([images[:, c].flatten().bincount(minlength=256) for c in range(3)])
    probabilities = counts.double() / counts.sum(1, keepdim=True)  # (3, 256)
    mean = probabilities @ values
    std = (probabilities * (values - mean[:, None]) ** 2).sum(1).sqrt().clamp(min=1 / 255)
    return mean.round(decimals=6).tolist(), std.round(decimals=6).tolist()
