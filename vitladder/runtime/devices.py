"""Devices: which one to use, at which precision, and how much memory it has."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitladder import console
from vitladder.runtime import distributed

if sys.platform != "win32":
    import resource

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")  # a container may have less memory than its machine
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class RuntimeConfig:
    """settings.RuntimeOptions, with every choice made."""

    device: torch.device
    precision: str
    compile: bool = False
    cuda_graphs: bool = False
    # If --compile or --cuda-graphs is explicit, its failure is an error and has no fallback.
    require_compile: bool = False
    require_cuda_graphs: bool = False

    def autocast(self) -> AbstractContextManager:
        """Matrix products run in half precision. Parameters and their updates stay in fp32."""
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        device_type = "cpu" if self.device.type == "meta" else self.device.type
        return torch.autocast(device_type, dtype, enabled=self.precision != "fp32")


@contextmanager
def setup_device(name: str) -> Iterator[torch.device]:
    """Select and configure the device of --device, and join torchrun's process group."""
    device = resolve_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
        torch.backends.cudnn.benchmark = True  # shapes never change, so the search pays
    elif device.type == "cpu":
        disable_malloc_trim()
    with distributed.process_group(device), select_sdpa_backends(device), translate_memory_errors():
        yield device


def resolve_device(name: str) -> torch.device:
    has_mps = torch.backends.mps.is_available()
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if has_mps and "WORLD_SIZE" not in os.environ else "cpu"  # MPS has no torchrun
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun gives each process its own

    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if has_mps:
        available.append("mps")
    if name not in available:
        raise console.UserError(
            f"--device {name} is unavailable; choose from {', '.join(available)}"
        )
    if name.startswith("cuda"):
        try:
            torch.ones(1, device=name).add_(1).item()
        except RuntimeError as error:  # such as a GPU that is too old for this build of torch
            raise console.UserError(
                f"torch {torch.__version__} cannot use {name} ({str(error).splitlines()[0]}). "
                "Choose another GPU, install a torch that is built for it, or add --device cpu"
            ) from None
    return torch.device(name)


def get_default_precision(device: torch.device) -> str:
    """Emulated bf16 is slower than the alternatives, so only native support counts."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and re.search(r"\b(avx512_|amx_)?bf16\b", read_cpu_info()):
        return "bf16" if torch.backends.mkldnn.is_available() else "fp32"
    return "fp32"


def select_sdpa_backends(device: torch.device) -> AbstractContextManager:
    """On short sequences the efficient kernel beats flash. cuDNN's is reported to give NaNs."""
    order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(order, set_priority=True) if device.type == "cuda" else nullcontext()


def move_to_device(model: Model, device: torch.device) -> Model:
    if device.type == "mps":  # there, BatchNorm's gradients are wrong for channels-last input
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return model.to(device)


def read_cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    match = re.search(r"model name\s*: (.+)", read_cpu_info())
    thread_count = torch.get_num_threads()
    unit = "thread" if thread_count == 1 else "threads"
    return f"{match[1] if match else platform.machine()}, {thread_count} {unit}"


def disable_malloc_trim() -> None:
    """glibc returns large blocks to the system, which must then zero them again in every step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)


def get_max_chunk_pixels(device: torch.device) -> int:
    """To augment at once, at about 25 bytes each. Sampling depends on it, so it is a constant."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 256
    return 2**23


def get_available_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if sys.platform == "win32":
        return float("inf")
    limits: list[float] = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup versions 2 and 1
        if (CGROUP_DIRECTORY / name).exists():
            limits.append(float((CGROUP_DIRECTORY / name).read_text().replace("max", "inf")))
    return min(limits)


def get_peak_memory_mb(device: torch.device) -> float | None:
    """On CUDA what the allocator reserved; elsewhere the resident size of the whole process."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_reserved(device) / 1e6, 1)
    if sys.platform == "win32":
        return None
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6, 1)


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:  # only CUDA has an exception type for it
        has_message = re.search("out of memory|can't allocate memory|not enough memory", str(error))
        if has_message or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise console.UserError(
                "out of memory. Lower --batch-size, --image-size or --width, or raise --patch"
            ) from None
        raise
