"""Data-parallel training under torchrun. With one process, every function here is a no-op.

Every process samples the same global batch and takes its own shard, and the gradients are
averaged. So the recipe does not depend on the number of processes.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vitladder import console

T = TypeVar("T")


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if get_world_size() == 1:
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def shard_batch(batch: Tensor) -> Tensor:
    """This process's part. Nothing is padded, so each image counts once."""
    return batch.tensor_split(get_world_size())[get_rank()]


def all_reduce_sum(value: Tensor) -> Tensor:
    if get_world_size() > 1:
        value = value.clone()
        dist.all_reduce(value)
    return value


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Every process gets the function's return value, or its UserError."""
    object_list: list[object] = [None]
    if get_rank() == 0:
        try:
            object_list[0] = function()
        except console.UserError as error:
            object_list[0] = error
    if get_world_size() > 1:
        dist.broadcast_object_list(object_list)
    if isinstance(object_list[0], console.UserError):
        raise object_list[0]
    return cast(T, object_list[0])


def wrap_model(model: nn.Module) -> nn.Module:
    """DistributedDataParallel, with BatchNorm over the global batch."""
    if get_world_size() == 1:
        return model
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.BatchNorm2d:
                setattr(module, name, SyncBatchNorm2d(child))
    return nn.parallel.DistributedDataParallel(model)


class AllReduceSum(torch.autograd.Function):
    """A sum over the processes. Its gradient is again a sum over the processes."""

    @staticmethod
    def forward(ctx: object, value: Tensor) -> Tensor:
        return all_reduce_sum(value)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        return all_reduce_sum(gradients[0].contiguous())


class SyncBatchNorm2d(nn.BatchNorm2d):
    """Shares the tensors of `original`. torch's SyncBatchNorm does not run on a CPU."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, original: nn.BatchNorm2d) -> None:
        super().__init__(original.num_features, original.eps, original.momentum)
        for name, tensor in [*original.named_parameters(), *original.named_buffers()]:
            setattr(self, name, tensor)
        self.world_size = get_world_size()

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        x_fp32, count = x.float(), x[:, 0].numel() * self.world_size
        mean = AllReduceSum.apply(x_fp32.sum((0, 2, 3))) / count
        centered = x_fp32 - mean[:, None, None]
        variance = AllReduceSum.apply(centered.square().sum((0, 2, 3))) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        scale = self.weight * torch.rsqrt(variance + self.eps)
        return (centered * scale[:, None, None] + self.bias[:, None, None]).to(x.dtype)
