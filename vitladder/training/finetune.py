"""Fine-tuning: what a run inherits from --init, and adapting those weights to other data."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitladder import classifier, console, settings
from vitladder.data import sources
from vitladder.data.duplicates import ImageIndex
from vitladder.data.splits import EMPTY_INDEX, load_splits
from vitladder.runs import checkpoint
from vitladder.runs.config import read_config


@dataclass(frozen=True)
class Parent:
    """The model of --init. Empty for a run from scratch; a resumed run needs no `model`."""

    model: classifier.Classifier | None = None
    digest: str | None = None
    normalization: tuple[list[float], list[float]] | None = None
    images: ImageIndex = EMPTY_INDEX  # those that it or its parents were trained on
    val_size: float | None = None


def load_parent(options: settings.RunOptions, data_config: settings.DataConfig) -> Parent:
    if options.resume:
        config = read_config(Path(options.resume))
        parent = Parent(digest=config.init_digest, normalization=(config.mean, config.std))
        if not options.init:
            return parent
        for path in (Path(options.resume, "checkpoint.pt"), Path(options.resume, "model.pt")):
            if path.exists():
                stored = checkpoint.load_tensors(path)
                hashes = stored.get("seen", EMPTY_INDEX.hashes)
                sketches = stored.get("seen_sketches", EMPTY_INDEX.sketches)
                return replace(parent, images=ImageIndex(hashes, sketches))
    if not options.init:
        return Parent()

    model, run, val_size = classifier.load(options.init), Path(options.init), None
    images = model.config.get_training_images()
    if model.config.trained_on is None:
        images = ImageIndex(recover_image_hashes(run, model.classes, data_config))
    if run.is_dir() and not options.resume:
        val_size = read_config(run).settings["val_size"]
    normalization = model.config.mean, model.config.std
    return Parent(model, model.hash_weights(), normalization, images, val_size)


def recover_image_hashes(run: Path, classes: list[str], data_config: settings.DataConfig) -> Tensor:
    """Format version 1 stored no hashes, so load that run's training images again."""
    hashes = [EMPTY_INDEX.hashes]
    if run.is_dir():
        config = read_config(run)
        stored_data = replace(config.get_data_config(), data_dir=data_config.data_dir)
        grandparent = config.settings["init"]
        if grandparent and grandparent != str(run) and Path(grandparent, "config.json").exists():
            hashes.append(recover_image_hashes(Path(grandparent), classes, data_config))
        if any(settings.is_builtin_name(c.data) for c in (stored_data, data_config)):
            if stored_data.data == data_config.data:
                hashes.append(load_splits(stored_data).train.image_hashes)
            return torch.cat(hashes)
        for directory in dict.fromkeys([stored_data.data, data_config.data]):
            with suppress(console.UserError, OSError):
                splits = load_splits(replace(stored_data, data=directory))
                if splits.hash_tensors() == config.data_digest:
                    return torch.cat([*hashes, splits.train.image_hashes])

    train, _ = sources.load_source(data_config)
    if set(train.classes) & set(classes):
        console.print_note(
            f"the images of {run} are unknown, so any outside val/ may be among them"
        )
        hashes.append(train.image_hashes)
    return torch.cat(hashes)


@torch.no_grad()
def load_pretrained(
    model: classifier.Classifier,
    parent: classifier.Classifier,
    batches: list[Tensor],
    labels: Tensor,
) -> None:
    weights, initial_weights = parent.network.state_dict(), model.network.state_dict()
    for name, tensor in weights.items():
        if "head" in name.split(".") and parent.classes != model.classes:
            weights[name] = initial_weights[name]
        elif name.endswith("pos_embed") and tensor.shape != initial_weights[name].shape:
            grid_size = get_position_grid_size(parent.network, name)
            weights[name] = interpolate_pos_embed(tensor, grid_size, initial_weights[name].shape)
    model.network.load_state_dict(weights)
    if parent.classes != model.classes:
        model.recalibrate_batch_norm(batches)
        init_heads_with_ridge(model, batches, labels)


def get_position_grid_size(network: nn.Module, name: str) -> int:
    """Of the position embedding `name`. If its module declares none, it is (1, S, S, D)."""
    module = network.get_submodule(name.rpartition(".")[0])
    return getattr(module, "grid_size", network.get_parameter(name).shape[1])


def interpolate_pos_embed(pos_embed: Tensor, old_size: int, shape: torch.Size) -> Tensor:
    """Resize the grid of position embeddings. The prefix tokens keep theirs."""
    embeddings = pos_embed.flatten(0, -2)  # (N, D)
    prefix, grid = embeddings.tensor_split([len(embeddings) - old_size**2])
    new_size = math.isqrt(math.prod(shape[:-1]) - len(prefix))
    grid = grid.T.reshape(1, -1, old_size, old_size)
    grid = F.interpolate(grid, new_size, mode="bicubic", antialias=True).flatten(2)[0].T
    return torch.cat([prefix, grid]).reshape(shape)


def init_heads_with_ridge(
    model: classifier.Classifier, batches: list[Tensor], labels: Tensor
) -> None:
    """A random head's first gradients would distort the pretrained features."""
    features: dict[nn.Linear, list[Tensor]] = {
        module: []
        for name, module in model.named_modules()
        if name.endswith(".head") and isinstance(module, nn.Linear)
    }

    def record_features(head: nn.Linear, inputs: tuple[Tensor]) -> None:
        features[head].append(inputs[0].cpu())

    hooks = [head.register_forward_pre_hook(record_features) for head in features]
    for images in batches:
        model.eval()(images)
    for hook in hooks:
        hook.remove()

    targets = 5.0 * F.one_hot(labels, len(model.classes)).double()
    for head, parts in features.items():
        x = torch.cat(parts).double()
        centered = x - x.mean(0)
        gram = centered.T @ centered
        penalty = (gram.diagonal().mean() + 1e-6) * torch.eye(len(gram))
        weight = torch.linalg.solve(gram + penalty, centered.T @ targets)
        head.weight.copy_(weight.T)
        if head.bias is not None:
            head.bias.copy_(targets.mean(0) - x.mean(0) @ weight)
