"""Whether to compile, and the choices of the runtime that follow from it."""

import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._dynamo import config as dynamo_config
from torch._inductor.cpp_builder import get_cpp_compiler
from torch.utils._triton import has_triton

from vitladder import console, settings
from vitladder.runtime import devices

# In images x tokens x width x depth: the size from which a CPU run repays its compilation.
COMPILE_THRESHOLDS = {"modern": 1e10, "crossvit": 5e10}


def can_compile(device: torch.device) -> bool:
    try:
        get_cpp_compiler()  # the one that Inductor will look for
    except RuntimeError:
        return False
    # Debian's default scheme points to /usr/local, so Inductor also searches posix_prefix.
    include_paths = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    has_headers = any(Path(path, "Python.h").exists() for path in include_paths)
    return has_headers and (device.type != "cuda" or has_triton())


def supports_triton(device: torch.device) -> bool:
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and can_compile(device)


def should_compile_on_cpu(values: settings.FlagValues, precision: str, image_count: int) -> bool:
    """Decided from the settings, not from a clock, so that one command is always one run."""
    model = values["model"]
    if model not in COMPILE_THRESHOLDS or sys.platform != "linux":  # on a Mac it has given NaNs
        return False
    if model == "crossvit" and precision == "fp32":  # matrix products take all the time
        return False
    token_count = (values["image_size"] // values["patch"]) ** 2
    activations = image_count * token_count * values["width"] * values["depth"]
    if model == "modern" and not (values["rope"] or values["qk_norm"]):
        activations /= 5  # fusing those two is most of the gain
    return activations >= COMPILE_THRESHOLDS[model] and can_compile(torch.device("cpu"))


@contextmanager
def setup_compiler(values: settings.FlagValues, device: torch.device) -> Iterator[None]:
    """Check --compile and --cuda-graphs, and confine the compiler's settings to this run."""
    options = settings.build_config(settings.RuntimeOptions, values)
    if options.compile and not can_compile(device):
        raise console.UserError(
            "--compile needs a C++ compiler and Python's headers, and on CUDA also Triton"
        )
    if options.cuda_graphs and device.type != "cuda":
        raise console.UserError("--cuda-graphs needs a CUDA device")
    # Blocks that are compiled one by one need a compilation for each stochastic depth rate.
    recompile_limit = 8 + 2 * (values["depth"] or 0) if device.type == "cpu" else 8
    with torch.compiler.set_stance("default"), dynamo_config.patch(recompile_limit=recompile_limit):
        yield


def resolve_runtime(
    values: settings.FlagValues, explicit: Collection[str], device: torch.device, image_count: int
) -> devices.RuntimeConfig:
    """Make the choices that the flags leave open, for a run that trains on `image_count` images."""
    options = settings.build_config(settings.RuntimeOptions, values)
    precision = options.precision
    if precision == "auto":
        precision = devices.get_default_precision(device)
    should_compile = options.compile
    if should_compile is None and device.type == "cpu":
        should_compile = should_compile_on_cpu(values, precision, image_count)
    elif should_compile is None:
        should_compile = supports_triton(device)
    cuda_graphs = options.cuda_graphs
    if cuda_graphs is None:
        cuda_graphs = device.type == "cuda" and should_compile
    return devices.RuntimeConfig(
        device,
        precision,
        should_compile,
        cuda_graphs,
        require_compile="compile" in explicit,
        require_cuda_graphs="cuda_graphs" in explicit,
    )
