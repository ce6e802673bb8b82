"""Tensor files, the training state, and periodic checkpoints.

Writing the ViT and its optimizer after every epoch would slow a run of short epochs. So each epoch
ends with a copy in memory, which goes to disk once a minute, and whenever the run stops.
"""

import copy
import io
import time
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from vitladder import console, files
from vitladder.runs import migrate

CHECKPOINT_INTERVAL_SECONDS = 60

StateDict = dict[str, Any]  # as in PyTorch


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state_dict: StateDict, /) -> object: ...


@dataclass(frozen=True)
class TrainState:
    """All that training changes, and so all that a checkpoint holds."""

    network: nn.Module
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    registered: dict[str, Stateful] = field(default_factory=dict)  # a fork's own, such as an EMA

    def state_dict(self) -> StateDict:
        """A copy, which later steps do not change."""
        state = {
            "weights": self.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "registered": {name: item.state_dict() for name, item in self.registered.items()},
        }
        floats = [t for t in tree_leaves(state) if torch.is_tensor(t) and t.is_floating_point()]
        copies = torch._foreach_mul(floats, 1)  # a few kernels, not one for each tensor
        return copy.deepcopy(state, memo=dict(zip(map(id, floats), copies, strict=True)))

    def load_state_dict(self, state: StateDict) -> None:
        self.network.load_state_dict(state["weights"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            # Keep the current param_groups: options such as `fused` depend on the device.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": stored["state"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for name in self.registered | state["registered"]:  # KeyError if either side lacks one
            self.registered[name].load_state_dict(state["registered"][name])


def save_tensors(path: Path, content: StateDict) -> None:
    buffer = io.BytesIO()  # through memory, so that a full disk raises an ordinary OSError
    torch.save({"format_version": migrate.FORMAT_VERSION, **content}, buffer)
    files.write_atomic(path, buffer.getvalue())


def load_tensors(path: Path) -> StateDict:
    """Tensors and plain values only: no code in the file is ever run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the checksums
                raise zipfile.BadZipFile
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a foreign file, which is reported below
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # a damaged file can raise any exception
        raise console.UserError(f"{path} is damaged, or was not written by vitladder") from None
    migrate.validate_format(content, path)
    return content


class CheckpointWriter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pending_state: StateDict | None = None
        self.last_write_time = time.perf_counter()

    def update(self, state: StateDict) -> None:
        self.pending_state = state
        if time.perf_counter() - self.last_write_time >= CHECKPOINT_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self.pending_state is not None:
            save_tensors(self.path, self.pending_state)
            self.pending_state = None
            self.reset_timer()

    def reset_timer(self) -> None:
        self.last_write_time = time.perf_counter()

    def remove(self) -> None:
        self.pending_state = None
        self.path.unlink(missing_ok=True)

    @contextmanager
    def flush_on_error(self) -> Iterator[None]:
        """Write the latest state on any exception or termination signal."""
        with console.handle_termination_signals():
            try:
                yield
            except BaseException:
                self.flush()
                raise
