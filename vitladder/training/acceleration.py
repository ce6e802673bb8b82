"""Warms up a compiled model and wraps steps in CUDA graphs, with a recorded fallback for each."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from vitladder import console
from vitladder.runs.checkpoint import TrainState
from vitladder.runs.writer import RunWriter
from vitladder.runtime import attention_kernels, compiler, cuda_graph, distributed
from vitladder.runtime.devices import RuntimeConfig


def compile_blocks(network: nn.Module) -> None:
    """Compile only the transformer blocks. Those of one shape share a compilation."""
    for block in network.get_submodule("blocks").children():
        block.compile(dynamic=False)
        for layer in block.modules():
            if isinstance(layer, nn.Conv2d) and layer.weight.is_cpu:  # slower there if compiled
                layer.forward = torch.compiler.disable(layer.forward)  # type: ignore[method-assign]


def record_kernels(network: nn.Module, run: RunWriter) -> None:
    names = attention_kernels.get_kernel_names(network)
    if names != run.config.attention_kernels:
        run.update_config(replace(run.config, attention_kernels=names))


def warm_up(
    dry_run: Callable[[], None], network: nn.Module, runtime: RuntimeConfig, run: RunWriter
) -> None:
    """Compile by calling `dry_run`, which must not update the parameters."""

    def try_dry_run(is_required: bool, feature: str) -> bool:
        buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        try:
            dry_run()
            return True
        except Exception as error:  # if the model itself is at fault, the first step raises again
            if is_required:
                raise
            run.record_change(f"{feature} failed with {type(error).__name__}, and is turned off")
            return False
        finally:
            network.zero_grad()
            for buffer, value in buffers:  # BatchNorm's statistics
                buffer.copy_(value)

    start_time, is_ready = time.perf_counter(), False
    if runtime.compile:
        console.print_rank_zero("compiling, which is slow the first time")
    if (
        runtime.cuda_graphs
        and runtime.precision != "fp32"
        and compiler.supports_triton(runtime.device)
    ):
        attention_kernels.enable_triton(network)
    if "triton" in attention_kernels.get_kernel_names(network):
        is_ready = try_dry_run(runtime.require_cuda_graphs, "the Triton attention kernel")
    if not is_ready:
        attention_kernels.disable_triton(network)
        if runtime.compile and not try_dry_run(runtime.require_compile, "torch.compile"):
            torch.compiler.set_stance("force_eager")  # compiler.setup_compiler undoes this
    record_kernels(network, run)
    run.compile_seconds = time.perf_counter() - start_time


def can_capture(runtime: RuntimeConfig) -> bool:
    """fp16's scaler decides in Python whether to step, and processes communicate through Python."""
    return runtime.cuda_graphs and runtime.precision != "fp16" and distributed.get_world_size() == 1


class GraphFactory:
    """Its graphs share one stream and one memory pool, since they never run at the same time."""

    def __init__(self, state: TrainState, runtime: RuntimeConfig, run: RunWriter) -> None:
        self.network, self.runtime, self.run = state.network, runtime, run
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                if group.get("fused"):  # its step counter is on the device already
                    group["capturable"] = True
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

    def capture(
        self, function: Callable[..., Tensor], calls_per_epoch: int
    ) -> Callable[..., Tensor]:
        on_fallback = partial(self.record_fallback, function.__name__)
        return cuda_graph.GraphedFunction(
            function, self.runtime.device, calls_per_epoch, on_fallback, self.stream, self.pool
        )

    def record_fallback(self, name: str, error: Exception) -> None:
        if isinstance(error, cuda_graph.NotReplayable):
            reason = str(error)
        elif self.runtime.require_cuda_graphs:
            raise error
        else:
            reason = f"its capture failed with {type(error).__name__}"
        self.run.record_change(f"{name} runs with no CUDA graph, because {reason}")
        attention_kernels.disable_if_edited(self.network)  # it may read the state that changed
        record_kernels(self.network, self.run)
