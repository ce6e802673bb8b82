"""A snapshot of the Python values that a function can reach, which a CUDA graph would freeze.

pickle already traverses arbitrary objects, so the snapshot is a pickle that is never loaded. It
covers closures, the globals that project code names, and the attributes of every object on the
way. A device tensor counts by its address, because a replay does read its current content.
"""

import io
import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LIBRARIES = {"torch", "torchvision", "triton", "numpy", "PIL", *sys.stdlib_module_names}
INFRASTRUCTURE = ("vitladder.runs.", "vitladder.runtime.", "vitladder.data.")
OPAQUE_TYPES = (type, ModuleType, torch.Stream, torch.library.CustomOpDef)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
}


@dataclass(frozen=True)
class Snapshot:
    content: bytes
    tensors: list[Tensor]  # those on the device


def is_library(module_name: str | None) -> bool:
    """Whether the module's globals are assumed to be constant."""
    name = module_name or "builtins"
    return name != "__main__" and (
        name.split(".")[0] in LIBRARIES or name.startswith(INFRASTRUCTURE)
    )


@cache
def get_referenced_names(code: CodeType) -> tuple[str, ...]:
    names = code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += get_referenced_names(constant)
    return names


def get_function_state(function: FunctionType) -> list[object]:
    if is_library(function.__globals__.get("__name__")):  # such as torch.compile's wrapper
        return [getattr(function, "__wrapped__", None)]
    state: list[object] = [id(function.__code__), vars(function)]
    state += [function.__defaults__, function.__kwdefaults__]
    state += [cell.cell_contents for cell in function.__closure__ or ()]
    names = get_referenced_names(function.__code__)
    for value in (function.__globals__.get(name) for name in names):
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            state += [vars(value).get(name) for name in names]  # as in `vit.SCALE`
        else:
            state.append(value)
    return state


class StatePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.device = device
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: object) -> Any:
        """Store what pickle would refuse, or store only by name, as a list of its state."""
        state: list[object]
        if isinstance(value, Tensor):
            state = [value.data_ptr(), value.requires_grad, value.grad if value.is_leaf else None]
            if value.device.type == self.device.type:
                self.tensors.append(value)
            else:
                state.append(value._version)  # counts its in-place writes
        elif isinstance(value, FunctionType) and is_library(value.__module__):
            state = [id(value)]
        elif isinstance(value, FunctionType):
            state = get_function_state(value)
        elif isinstance(value, MethodType):
            state = [value.__self__, value.__func__]
        elif isinstance(value, staticmethod | classmethod):
            state = [value.__func__]
        elif isinstance(value, property):
            state = [value.fget]
        elif isinstance(value, type) and not is_library(value.__module__):
            members = vars(value).items()
            state = [item for name, item in members if name[0] != "_" or callable(item)]
            state += value.__bases__
        elif isinstance(value, nn.Module | torch.optim.Optimizer):
            attributes = vars(value).items()  # __getstate__ leaves some out
            state = [type(value), *(v for k, v in attributes if k not in MODULE_INTERNALS or v)]
        elif isinstance(value, OPAQUE_TYPES) and value is not list:
            state = [id(value)]
        else:
            return NotImplemented
        return list, (), None, iter(state)


def take_snapshot(function: Callable, device: torch.device) -> Snapshot:
    """Raises an exception if some state, such as a generator's, cannot be read."""
    buffer = io.BytesIO()
    pickler = StatePickler(buffer, device)
    pickler.dump(function)
    return Snapshot(buffer.getvalue(), pickler.tensors)


def get_host_random_state(device: torch.device) -> bytes:
    """Of the global generators that a replay does not advance."""
    states = [random.getstate(), np.random.get_state()]
    if device.type != "cpu":
        states.append(torch.get_rng_state().numpy())
    return pickle.dumps(states)
