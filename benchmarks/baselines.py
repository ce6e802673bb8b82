"""The same work in timm, torchvision and kornia, written as most training scripts have it."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial

import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.workload import PreparedCase, Workload, write_random_files
from vitladder import classifier
from vitladder.runtime import devices


class InMemoryDataset(Dataset):
    """As torchvision's CIFAR10: an array in memory, and a Pillow image for the transforms."""

    def __init__(self, count: int, size: int, augmentations: list[Callable]) -> None:
        self.pixels = torch.randint(256, (count, size, size, 3), dtype=torch.uint8).numpy()
        self.transform = transforms.Compose([*augmentations, transforms.PILToTensor()])

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


def make_loader(workload: Workload, count: int, is_training: bool) -> DataLoader:
    crop = transforms.RandomCrop(workload.image_size, padding=4, padding_mode="reflect")
    augmentations = [crop, transforms.RandomHorizontalFlip(), transforms.RandAugment(2, 9)]
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return DataLoader(
        InMemoryDataset(count, workload.image_size, augmentations if is_training else []),
        workload.batch_size,
        shuffle=is_training,
        num_workers=core_count or 1,
        multiprocessing_context="fork" if sys.platform == "linux" else None,
        persistent_workers=True,
        pin_memory=workload.device.type == "cuda",
    )


def setup_torchvision_augmentation(workload: Workload) -> PreparedCase:
    loader, device = make_loader(workload, workload.image_count, is_training=True), workload.device
    return PreparedCase(lambda: sum(len(x.to(device, non_blocking=True)) for x, _ in loader))


def setup_kornia_augmentation(workload: Workload) -> PreparedCase:
    """It skips the conversion from uint8, and samples one pair of operations for a whole batch."""
    K, size = importlib.import_module("kornia.augmentation"), workload.image_size  # slow to import
    crop = K.RandomCrop((size, size), padding=4, padding_mode="reflect")
    transform = K.AugmentationSequential(crop, K.RandomHorizontalFlip(), K.auto.RandAugment(2, 9))
    images = torch.rand(workload.batch_size, 3, size, size, device=workload.device)
    return PreparedCase(partial(workload.repeat, torch.no_grad()(lambda: transform(images))))


def build_network(name: str, fused_attention: bool = True, size: int = 32) -> nn.Module:
    if name == "resnet":
        model = torchvision.models.resnet18(num_classes=10)
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
        return model.to(memory_format=torch.channels_last)
    timm.layers.set_fused_attn(fused_attention)
    shared = dict(img_size=size, num_classes=10, drop_path_rate=0.1)
    if name == "crossvit":
        shape: dict = dict(embed_dim=(128, 256), depth=[[1, 4, 0]] * 3, num_heads=(4, 4))
        return timm.models.CrossVit(patch_size=(4, 8), mlp_ratio=(4, 4, 1), **shape, **shared)
    shape = dict(patch_size=8 if name == "vit8" else 4, embed_dim=384, depth=7, num_heads=6)
    if name == "small":
        shape |= dict(embed_dim=64, depth=4, num_heads=2)
    return timm.models.VisionTransformer(**shape, **shared)


def setup_training(
    workload: Workload,
    name: str,
    compile_mode: str | None = None,
    fused_attention: bool = True,
    tuned: bool = True,  # with our precision and our setting of the memory allocator
) -> PreparedCase:
    device, size, is_resnet = workload.device, workload.image_size, name == "resnet"
    torch.backends.cudnn.benchmark = True
    flops = classifier.count_flops(build_network(name, size=size), size)
    model = build_network(name, fused_attention, size).to(device)
    runtime = devices.RuntimeConfig(
        device, devices.get_default_precision(device) if tuned else "fp32"
    )
    scaler = torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16")
    params, fused = model.parameters(), device.type != "mps"
    optimizer: torch.optim.Optimizer
    if is_resnet:
        optimizer = torch.optim.SGD(params, 0.1, 0.9, weight_decay=5e-4, nesterov=True, fused=fused)
    else:
        optimizer = torch.optim.AdamW(params, 1e-4, weight_decay=0.05, fused=fused)
    if compile_mode:
        model.compile(dynamic=False, mode=compile_mode)

    def train_step(images: Tensor, targets: Tensor) -> None:
        if is_resnet:
            images = images.contiguous(memory_format=torch.channels_last)
        with runtime.autocast():
            loss = F.cross_entropy(model(images), targets, label_smoothing=0.1)
        scaler.scale(loss).backward()
        if not is_resnet:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    if not workload.end_to_end:
        return PreparedCase(workload.feed_from_memory(train_step), flops)
    train_loader = make_loader(workload, workload.image_count, is_training=True)
    test_loader = make_loader(workload, workload.image_count // 5, is_training=False)
    mix = v2.RandomChoice([v2.MixUp(alpha=0.8, num_classes=10), v2.CutMix(num_classes=10)])

    def to_device(batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        return (images - 120.0) / 64, labels

    def run_epoch() -> int:
        model.train()
        for batch in train_loader:
            train_step(*mix(*to_device(batch)))
        model.eval()
        with torch.no_grad(), runtime.autocast():
            float(sum((model(x).argmax(1) == y).sum() for x, y in map(to_device, test_loader)))
        return workload.image_count

    return PreparedCase(run_epoch, flops)


def setup_prediction(workload: Workload, name: str, fused_attention: bool = True) -> PreparedCase:
    model = build_network(name, fused_attention, workload.image_size).to(workload.device).eval()
    paths = write_random_files(workload)

    @torch.inference_mode()
    def predict_files() -> int:
        images = torch.stack([transforms.ToTensor()(Image.open(p).convert("RGB")) for p in paths])
        batches = ((images.to(workload.device) - 0.5) / 0.25).split(workload.batch_size)
        return len(torch.cat([model(batch).softmax(1).cpu() for batch in batches]))

    return PreparedCase(predict_files)


def setup_matmul(workload: Workload) -> PreparedCase:
    """The hardware's limit. Its rounds count floating-point operations, not images."""
    size, dtype = (
        workload.image_size,
        devices.DTYPES[devices.get_default_precision(workload.device)],
    )
    a, b, out = torch.randn(3, size, size, device=workload.device).to(dtype)
    return PreparedCase(lambda: 2 * size**3 * workload.repeat(lambda: torch.mm(a, b, out=out)))
