"""What train.py derives from the flags and the data: the model, the batch sizes and config.json."""

import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import vitladder
from vitladder import classifier, console, settings
from vitladder.data.splits import Splits, compute_channel_statistics
from vitladder.runs import source_hash
from vitladder.runs.config import RunConfig, hash_json
from vitladder.runtime import attention_kernels, devices, distributed
from vitladder.settings import TrainConfig
from vitladder.training.finetune import Parent
from vitladder.training.flags import Flags

UNSTORED_KEYS = ("preset", "out", "resume", "overwrite", "keep_old", "data_url")
CALIBRATION_IMAGES = 2000


@dataclass(frozen=True)
class BatchPlan:
    batch_size: int  # over all processes
    steps_per_epoch: int
    total_steps: int
    image_sizes: list[int]  # of each epoch's training images
    augment_chunk_size: int  # a whole number of batches
    eval_batch_size: int  # in this process
    eval_steps: int


def derive_seed(*numbers: int) -> int:
    """With seed + epoch, seed 0's second epoch would repeat the samples of seed 1's first."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_global_generators(*numbers: int) -> None:
    seed = derive_seed(*numbers)
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def build_model(config: TrainConfig, splits: Splits, parent: Parent) -> classifier.Classifier:
    # Pretrained weights expect the normalization that they were trained with.
    mean, std = parent.normalization or compute_channel_statistics(splits.train.images)
    trained_on = parent.images.merge(splits.train.get_index())
    model_config = classifier.ModelConfig(
        model=config.model,
        model_kwargs=config.model_kwargs,
        image_size=splits.config.image_size,
        classes=splits.train.classes,
        mean=mean,
        std=std,
        levels=splits.train.levels,
        resize_mode=splits.config.resize_mode,
        trained_on=trained_on.hashes,
        trained_on_sketches=trained_on.sketches,
        seen=parent.images.hashes,
        seen_sketches=parent.images.sketches,
    )
    seed_global_generators(config.seed)
    return classifier.Classifier(model_config)


def sum_flops_over_epochs(model: classifier.Classifier, image_sizes: list[int]) -> int:
    """Of training on one image in each epoch."""
    return sum(
        image_sizes.count(size) * model.count_training_flops(size) for size in set(image_sizes)
    )


def plan_batches(
    config: TrainConfig, splits: Splits, model: classifier.Classifier, device: torch.device
) -> BatchPlan:
    image_sizes = config.get_image_sizes(splits.config.image_size)
    epoch_size = config.epoch_size or len(splits.train)
    if config.pflops:
        epoch_size = int(config.pflops * 1e15 / sum_flops_over_epochs(model, image_sizes))
        if epoch_size >= settings.MAX_COUNT:
            raise console.FlagError(
                f"--pflops {config.pflops:g} makes an epoch {epoch_size:,} images, "
                f"and the limit is {settings.MAX_COUNT:,}: raise --epochs"
            )
    epoch_size = max(epoch_size, 2)  # BatchNorm needs two
    local_batch_size = max(min(config.batch_size, epoch_size) // distributed.get_world_size(), 1)
    batch_size = local_batch_size * distributed.get_world_size()
    steps_per_epoch = max(epoch_size // batch_size, 1)  # whole batches, so a step has one shape
    batch_pixels = batch_size * splits.config.image_size**2
    batches_per_chunk = max(devices.get_max_chunk_pixels(device) // batch_pixels, 1)

    # Evaluation stores no activations, so a GPU has room for larger batches. They are made equal.
    max_eval_batch_size = local_batch_size * (4 if device.type == "cuda" else 1)
    eval_count = max(len(distributed.shard_batch(splits.eval.labels[: config.eval_size])), 1)
    eval_steps = math.ceil(eval_count / max_eval_batch_size)
    return BatchPlan(
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        total_steps=config.epochs * steps_per_epoch,
        image_sizes=image_sizes,
        augment_chunk_size=batches_per_chunk * batch_size,
        eval_batch_size=math.ceil(eval_count / eval_steps),
        eval_steps=eval_steps,
    )


def get_calibration_batches(
    splits: Splits, plan: BatchPlan, device: torch.device
) -> tuple[list[Tensor], Tensor]:
    """Training images with no augmentation, in whole batches, and their labels."""
    train = splits.train
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    count = math.ceil(min(len(order), CALIBRATION_IMAGES) / plan.batch_size) * plan.batch_size
    index = order[torch.arange(count) % len(order)]
    return list(train.images[index].to(device).split(plan.batch_size)), train.labels[index].cpu()


def hash_code(train_file: str, model: str, from_python: bool) -> dict[str, str]:
    """train.py, the model, the project's script that was started, and all that they import."""
    model_file = vitladder.ROOT / f"{settings.MODELS[model][0].split('.')[0]}.py"
    entry_files = [Path(train_file).resolve(), model_file]
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
    if script.parent == vitladder.ROOT and script.suffix == ".py" and not from_python:
        entry_files.append(script)
    hashes = source_hash.hash_sources(entry_files, vitladder.ROOT, vitladder.PACKAGE_DIRECTORY)
    if from_python:  # the code in memory may differ from the files, so no command reuses this run
        hashes["train.fit"] = "in memory"
    return hashes


def describe_run(
    flags: Flags,
    code_files: dict[str, str],
    runtime: devices.RuntimeConfig,
    model: classifier.Classifier,
    splits: Splits,
    parent: Parent,
) -> RunConfig:
    values = flags.resolve(image_count=len(splits.train))
    for name, default in classifier.get_default_kwargs(values["model"]).items():
        if name not in flags.defaults and values[name] == default:
            del values[name]  # a keyword of the constructor that has no flag
    chosen = {
        "val_size": splits.config.val_size,
        "device": runtime.device.type,
        "precision": runtime.precision,
        "compile": runtime.compile,
        "cuda_graphs": runtime.cuda_graphs,
    }
    stored = settings.omit_keys(values | chosen, *UNSTORED_KEYS, "resize_mode", "split_version")
    return RunConfig(
        settings=stored,
        explicit_flags=[name for name in flags.explicit if name in stored],
        code_files=code_files,
        code_digest=hash_json(code_files),
        data_digest=splits.hash_tensors(),
        init_digest=parent.digest,
        eval_digest=splits.hash_eval_split(),
        mean=model.config.mean,
        std=model.config.std,
        levels=model.config.levels,
        resize_mode=splits.config.resize_mode,
        split_version=splits.config.split_version,
        git_commit=source_hash.get_git_commit(vitladder.ROOT),
        torch_version=str(torch.__version__),
        device_name=devices.get_device_name(runtime.device),
        processes=distributed.get_world_size(),
        attention_kernels=attention_kernels.get_kernel_names(model.network),
        changes=[],
        overwrote=False,
        replaces=[],
    )
