"""The table of optimizers: for each --optimizer, its builder and its default flags."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from vitladder import muon, optim
from vitladder.runtime.devices import RuntimeConfig
from vitladder.settings import FlagValues, TrainConfig


@dataclass(frozen=True)
class OptimizerEntry:
    build: Callable[[nn.Module, TrainConfig, RuntimeConfig], list[Optimizer]]
    defaults: FlagValues


def build_adamw(network: nn.Module, config: TrainConfig, runtime: RuntimeConfig) -> list[Optimizer]:
    return [optim.build_adamw(network, lr=config.lr, weight_decay=config.weight_decay)]


def build_sgd(network: nn.Module, config: TrainConfig, runtime: RuntimeConfig) -> list[Optimizer]:
    return [optim.build_sgd(network, lr=config.lr, weight_decay=config.weight_decay)]


def build_muon(network: nn.Module, config: TrainConfig, runtime: RuntimeConfig) -> list[Optimizer]:
    """Muon takes the hidden matrices, and AdamW the other parameters."""
    lr, weight_decay, muon_params = config.lr, config.weight_decay, muon.get_muon_params(network)
    dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
    return [
        optim.build_adamw(network, lr=lr, weight_decay=weight_decay, exclude=muon_params),
        muon.Muon(muon_params, lr=lr, weight_decay=weight_decay, dtype=dtype),
    ]


OPTIMIZERS = {
    "adamw": OptimizerEntry(build_adamw, dict(lr=1e-3, weight_decay=0.05, clip=1.0)),
    "sgd": OptimizerEntry(build_sgd, dict(lr=0.1, weight_decay=5e-4, clip=0.0, warmup=0.0)),
    "muon": OptimizerEntry(build_muon, dict(lr=0.012, weight_decay=0.1, clip=0.0)),
}
