"""Replays a function as a CUDA graph, for as long as that equals calling it.

A small model's step is hundreds of kernels, and Python takes longer to launch each than the GPU
takes to run it. A replay launches them all at once, but runs no Python: a counter, a sample from
`random` or an attribute would be frozen at its captured value. So there are three checks, and if
one fails, the function runs eagerly from then on:

1. The first two calls are eager. The second must not change any Python state, or print.
2. After the capture, a replay must give the result of an eager call from the same tensors.
3. At calls 4, 8, 16, ... and at the start of every epoch, the Python state must be unchanged.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor

from vitladder.runtime import python_state

RELATIVE_TOLERANCE = 0.1  # of a call's update: some kernels sum in a nondeterministic order


class NotReplayable(Exception):
    """A replay would differ from an eager call."""


class GraphedFunction:
    """`function` takes tensors and floats, and returns a tensor. New shapes start a new graph."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        device: torch.device,
        calls_per_epoch: int,
        on_fallback: Callable[[Exception], None],
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        self.function = function
        self.device = device
        self.calls_per_epoch = calls_per_epoch
        self.on_fallback = on_fallback
        self.stream = stream
        self.pool = pool
        self.call_count = 0
        self.is_enabled = True
        self.input_shapes: list[torch.Size | None] | None = None
        self.static_inputs: list[object] = []
        self.static_output = torch.empty(0)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.captured_state = b""

    def __call__(self, *args: object) -> Tensor:
        self.call_count += 1
        with self.fall_back_on_error():
            if self.is_enabled:
                self.copy_inputs(args)
                self.validate_python_state()
        if not self.is_enabled:
            return self.function(*args)
        if self.graph is not None:
            self.graph.replay()  # torch advances its CUDA generator, so each replay samples anew
            return self.static_output.clone()
        if self.call_count == 1:  # creates lazy state, such as the optimizer's
            return self.function(*self.static_inputs)

        with self.fall_back_on_error():
            state_before = self.read_python_state() + python_state.get_host_random_state(
                self.device
            )
        output = self.function(*self.static_inputs)
        with self.fall_back_on_error():
            if self.is_enabled:
                state = self.read_python_state() + python_state.get_host_random_state(self.device)
                if state != state_before:
                    raise NotReplayable("it changes Python state")
                self.capture()
        return output

    @contextmanager
    def fall_back_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.is_enabled = False
            self.release_graph()
            self.on_fallback(error)

    def copy_inputs(self, args: tuple[object, ...]) -> None:
        """A graph reads the same addresses in every replay, so a float becomes a tensor too."""
        shapes = [value.shape if isinstance(value, Tensor) else None for value in args]
        if shapes != self.input_shapes:  # start over
            self.input_shapes, self.static_inputs, self.call_count = shapes, [], 1
            self.release_graph()
            for value in args:
                if isinstance(value, Tensor | float):
                    value = torch.as_tensor(value, device=self.device).clone()
                self.static_inputs.append(value)
        for static_input, value in zip(self.static_inputs, args, strict=True):
            if isinstance(static_input, Tensor) and isinstance(value, Tensor):
                static_input.copy_(value)
            elif isinstance(static_input, Tensor) and isinstance(value, float):
                static_input.fill_(value)
            elif value != static_input:
                raise NotReplayable("an argument that is neither a tensor nor a float has changed")

    def release_graph(self) -> None:
        self.graph, self.static_output = None, torch.empty(0)

    def read_python_state(self) -> bytes:
        return python_state.take_snapshot(self.function, self.device).content

    def validate_python_state(self) -> None:
        is_epoch_start = (self.call_count - 1) % self.calls_per_epoch == 0
        is_due = is_epoch_start or self.call_count.bit_count() == 1
        if self.graph is not None and is_due and self.read_python_state() != self.captured_state:
            raise NotReplayable("Python state that it reads has changed")

    def capture(self) -> None:
        """The function runs twice more here, and what that does to tensors is undone."""
        tensors = python_state.take_snapshot(self.function, self.device).tensors
        initial = [tensor.detach().clone() for tensor in tensors]

        torch.cuda.empty_cache()  # another stream cannot reuse the cached activations
        self.stream.wait_stream(torch.cuda.current_stream())
        with (
            preserve_tensors(tensors, initial, self.device),
            redirect_stdout(io.StringIO()) as text,
        ):
            try:
                with torch.cuda.stream(self.stream), forbid_cuda_sync():
                    expected_output = self.function(*self.static_inputs)
            finally:
                torch.cuda.current_stream().wait_stream(self.stream)
            expected = [tensor.detach().clone() for tensor in tensors]
        if text.getvalue():
            raise NotReplayable("it prints")

        graph = torch.cuda.CUDAGraph()
        with (
            preserve_tensors(tensors, initial, self.device),
            torch.cuda.graph(graph, pool=self.pool, stream=self.stream),
        ):
            self.static_output = self.function(*self.static_inputs)
        with preserve_tensors(tensors, initial, self.device):
            graph.replay()
            is_same_output = torch.allclose(self.static_output, expected_output, 0.02, 0.02, True)
            if not is_same_output or not is_same_update(initial, expected, tensors):
                raise NotReplayable("a replay differs from an eager call")
        self.graph, self.captured_state = graph, self.read_python_state()


@torch.no_grad()
def is_same_update(initial: list[Tensor], expected: list[Tensor], actual: list[Tensor]) -> bool:
    """Matrices only: some biases have rounding noise for a gradient, which Adam scales up."""
    squared_update, squared_error = 0.0, 0.0
    for before, expected_after, actual_after in zip(initial, expected, actual, strict=True):
        if before.ndim > 1 and before.is_floating_point():
            squared_update += (expected_after - before).square().sum().item()
            squared_error += (actual_after - expected_after).square().sum().item()
    return not squared_error > RELATIVE_TOLERANCE**2 * squared_update


@contextmanager
def preserve_tensors(
    tensors: list[Tensor], values: list[Tensor], device: torch.device
) -> Iterator[None]:
    """Restore the values and the random state. In place, because a graph holds the addresses."""
    gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, value in zip(tensors, values, strict=True):
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)
        for tensor, gradient in gradients:
            tensor.grad = gradient


@contextmanager
def forbid_cuda_sync() -> Iterator[None]:
    """Raise on host-device synchronization, which would invalidate CUDA graph capture."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
