"""The cases of each section of bench.py."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from benchmarks import baselines, ours
from benchmarks.timing import BenchmarkCase, compute_speedup, measure_throughput
from benchmarks.workload import EXIT_STACK, PreparedCase, Workload
from vitladder import ROOT, console, train
from vitladder.reporting.tables import MISSING_VALUE, format_markdown_table
from vitladder.runtime import compiler, devices
from vitladder.training.flags import parse_flags

MODELS = {  # each section's title, and its flags
    "vit": ("ViT, patch 4", ""),
    "vit8": ("ViT, patch 8", "--patch 8"),
    "small": ("ViT, width 64, depth 4", "--width 64 --depth 4 --heads 2"),
    "resnet": ("ResNet-18", "--model resnet18"),
    "crossvit": ("CrossViT", "--model crossvit --optimizer adamw"),
    "modern": ("Modern ViT, width 128", "--model modern"),  # no library has it
}
EXIT_AFTER_FIRST_STEP = """
import os, train
class ExitingMeter(train.metrics.EpochMeter):
    def update(self, metrics): os._exit(0)
train.metrics.EpochMeter = ExitingMeter
train.main()
"""


def list_augmentation_cases(
    device: torch.device, batch_size: int, size: int
) -> list[BenchmarkCase]:
    steps = max(2**24 // (batch_size * size * size), 4) * (4 if device.type == "cuda" else 1)
    workload = Workload(device, batch_size, steps, size)
    setups = {
        "vitladder": ours.setup_augmentation,
        "torchvision on every core": baselines.setup_torchvision_augmentation,
        "kornia": baselines.setup_kornia_augmentation,
    }
    return [BenchmarkCase(title, "augment", partial(f, workload)) for title, f in setups.items()]


def list_our_variants(flags: str, device: torch.device, can_compile: bool) -> list[str]:
    """Extra flags. The first is what a whole run gets by default."""
    if device.type == "cuda":
        return ["", "--no-cuda-graphs"] if can_compile else [""]
    if not can_compile:
        return ["--no-compile"]
    values = parse_flags(train.build_parser(), flags.split()).resolve()
    precision = devices.get_default_precision(device)
    if compiler.should_compile_on_cpu(values, precision, values["epochs"] * 50_000):
        return ["--compile", "--no-compile"]
    return ["--no-compile", "--compile"]


def list_training_cases(
    name: str, device: torch.device, batch_size: int, can_compile: bool
) -> list[BenchmarkCase]:
    is_gpu, flags = device.type == "cuda", MODELS[name][1]
    steps = 50_000 // batch_size if is_gpu else {"vit8": 4, "small": 20}.get(name, 1)
    step = Workload(device, batch_size, steps)
    epoch = Workload(device, batch_size, max(steps, 4), end_to_end=True)
    cases = []

    def add_case(title: str, setup: Callable, workload: Workload, **kwargs: object) -> None:
        task = "end to end" if workload.end_to_end else "step"
        cases.append(BenchmarkCase(f"{title}, {task}", task, partial(setup, workload, **kwargs)))

    library = "torchvision" if name == "resnet" else "timm"
    is_unfused_best = library == "timm" and not is_gpu
    best_title = f"{library}, attention unfused" if is_unfused_best else library
    setup_best = partial(baselines.setup_training, name=name, fused_attention=not is_unfused_best)
    variants = list_our_variants(flags, device, can_compile)

    for variant in variants:
        add_case(
            f"vitladder {variant}".strip(), ours.setup_training, step, flags=f"{flags} {variant}"
        )
    if name != "modern":
        add_case(library, baselines.setup_training, step, name=name)
        if is_unfused_best:
            add_case(best_title, setup_best, step)
        if can_compile:
            add_case(f"{best_title}, compiled", setup_best, step, compile_mode="default")
        if can_compile and is_gpu:
            add_case(
                f"{library}, reduce-overhead", setup_best, step, compile_mode="reduce-overhead"
            )

    if is_gpu or name in ("vit", "small", "modern"):
        title = f"vitladder {variants[0]}".strip()
        add_case(title, ours.setup_training, epoch, flags=f"{flags} {variants[0]}")
        if name != "modern":
            compile_mode = "default" if is_gpu and can_compile else None
            add_case("stock pipeline", setup_best, epoch, compile_mode=compile_mode)
            if not is_gpu:
                add_case(
                    "stock fp32 script", baselines.setup_training, epoch, name=name, tuned=False
                )

    limit = Workload(device, 1, 50, 8192) if is_gpu else Workload(device, 1, 10, 2048)
    return [*cases, BenchmarkCase("limit", "matmul", partial(baselines.setup_matmul, limit))]


def measure_in_process(
    setups: list[partial[PreparedCase]], device: torch.device, round_count: int
) -> list[BenchmarkCase]:
    cases = [BenchmarkCase("", "", setup) for setup in setups]
    with EXIT_STACK, contextlib.redirect_stdout(io.StringIO()):
        rounds = [case.setup().run_round for case in cases]
        for run_round in rounds:  # the warm-up
            measure_throughput(run_round, device)
        for _ in range(round_count):
            for case, run_round in zip(cases, rounds, strict=True):
                case.throughputs.append(measure_throughput(run_round, device))
    return cases


def measure_sizes(device: torch.device, round_count: int) -> str:
    """Nothing is compiled. The baseline counts with its faster kind of attention."""
    devices.disable_malloc_trim()
    rows = []
    for name, size in itertools.product(("vit", "resnet", "crossvit", "modern"), (32, 64, 128)):
        title, flags = MODELS[name]
        attention_options = {"modern": [], "resnet": [True]}.get(name, [True, False])
        for batch_size, steps in ((2, max(2**13 // size**2, 1)), (2**17 // size**2, 1)):
            console.print_progress(f"{title}, {size} px, batch {batch_size}")
            workload = Workload(device, batch_size, steps, size)
            row = {"model": title, "px": str(size), "batch": str(batch_size)}
            tasks: dict[str, tuple[Callable, Callable]] = {
                "training": (ours.setup_training, baselines.setup_training),
                "predicting": (ours.setup_prediction, baselines.setup_prediction),
            }
            for task, (setup_ours, setup_baseline) in tasks.items():
                setups = [partial(setup_ours, workload, f"{flags} --no-compile")]
                for is_fused in attention_options:
                    setups.append(partial(setup_baseline, workload, name, fused_attention=is_fused))
                our_case, *baseline_cases = measure_in_process(setups, device, round_count)
                speedups = [compute_speedup(our_case, case) for case in baseline_cases]
                row[f"{task}, images/s"] = f"{median(our_case.throughputs):,.1f}"
                row[f"{task}, ours ÷ baseline"] = (
                    f"{min(speedups):.2f}" if speedups else MISSING_VALUE
                )
            rows.append(row)
    return format_markdown_table(rows, list(rows[0]))


def measure_startup(device: torch.device) -> str:
    """Whole processes, which exit after their first step. They share an empty compile cache."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        training = ["-c", EXIT_AFTER_FIRST_STEP, "--data=shapes", f"--device={device}", "--out"]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": scratch, "TRITON_CACHE_DIR": scratch}
        other_flags = ["--seed=1", "--lr=5e-4", "--label-smoothing=0.2"]
        for title, argv in [
            ("`--help`", ["train.py", "--help"]),
            ("first run", [*training, f"{scratch}/first"]),
            (
                "another seed, learning rate and smoothing",
                [*training, f"{scratch}/second", *other_flags],
            ),
        ]:
            start_time = time.perf_counter()
            subprocess.check_output([sys.executable, *argv], cwd=ROOT, env=environment)
            rows.append({"": title, "seconds": f"{time.perf_counter() - start_time:.2f}"})
    return format_markdown_table(rows, ["", "seconds"])
