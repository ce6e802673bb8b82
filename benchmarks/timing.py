"""Times cases in alternating rounds, each in a process of its own, and tabulates them."""

import contextlib
import io
import multiprocessing.util
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch

from benchmarks.workload import EXIT_STACK, PreparedCase
from vitladder import console
from vitladder.reporting.tables import MISSING_VALUE, format_markdown_table
from vitladder.runtime import devices

WORKER_CASES: list[PreparedCase] = []  # in a worker process: its one case


@dataclass
class BenchmarkCase:
    title: str
    task: str  # it is compared with the first case that has the same task
    setup: partial[PreparedCase]
    flops_per_image: int = 0
    throughputs: list[float] = field(default_factory=list)
    peak_memory_mb: float | None = None
    error: str = ""


def measure_throughput(run_round: Callable[[], int], device: torch.device) -> float:
    start_time = time.perf_counter()
    image_count = run_round()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return image_count / (time.perf_counter() - start_time)


def prepare_worker(setup: partial[PreparedCase], device: torch.device) -> int:
    """Set up a case and run its warm-up round. Returns its FLOPs for one image."""
    sys.stdout = io.StringIO()
    multiprocessing.util.Finalize(
        None, EXIT_STACK.close, exitpriority=0
    )  # atexit does not run here
    torch.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif setup.keywords.get("tuned", True):
        devices.disable_malloc_trim()  # the baselines get this too
    WORKER_CASES.append(setup())
    run_worker_round(device)
    return WORKER_CASES[0].flops_per_image


def run_worker_round(device: torch.device) -> tuple[float, float | None]:
    return measure_throughput(WORKER_CASES[0].run_round, device), devices.get_peak_memory_mb(device)


def measure_cases(cases: list[BenchmarkCase], device: torch.device, round_count: int) -> None:
    with contextlib.ExitStack() as exit_stack:
        workers = []
        for case in cases:
            console.print_progress(f"warming up: {case.title}")
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            future = exit_stack.enter_context(worker).submit(prepare_worker, case.setup, device)
            workers.append((case, worker, future))
            if device.type != "cuda":  # beside a GPU, there are enough cores to compile all at once
                future.exception()
        for case, _, future in workers:
            error = future.exception()
            if error:  # the other cases still get their rows
                case.error = f"{type(error).__name__}: {error}".splitlines()[0]
            else:
                case.flops_per_image = future.result()
        for index in range(round_count):
            for case, worker, _ in workers:
                if not case.error:
                    console.print_progress(f"round {index + 1} of {round_count}: {case.title}")
                    throughput, case.peak_memory_mb = worker.submit(
                        run_worker_round, device
                    ).result()
                    case.throughputs.append(throughput)


def compute_speedup(first: BenchmarkCase, second: BenchmarkCase) -> float:
    """The median of the rounds' ratios, which cancels slow drift."""
    return median(a / b for a, b in zip(first.throughputs, second.throughputs, strict=True))


def format_cases(cases: list[BenchmarkCase]) -> str:
    first_by_task = {case.task: case for case in reversed(cases)}
    first_by_task = {task: case for task, case in first_by_task.items() if case.throughputs}
    peak_flops = median(first_by_task["matmul"].throughputs) if "matmul" in first_by_task else 0
    rows, notes = [], [f"{case.title} failed: {case.error}" for case in cases if case.error]
    for case in cases:
        if not case.throughputs or case.task == "matmul":
            continue
        throughput = median(case.throughputs)
        row = {
            "": case.title,
            "images/s": f"{throughput:,.1f}" if throughput < 1000 else f"{throughput:,.0f}",
            "spread": f"±{(max(case.throughputs) - min(case.throughputs)) / 2 / throughput:.0%}",
            "ours ÷ this": MISSING_VALUE,
            "peak memory": MISSING_VALUE,
        }
        if case.task in first_by_task:
            row["ours ÷ this"] = f"{compute_speedup(first_by_task[case.task], case):.2f}"
        if case.peak_memory_mb:
            row["peak memory"] = f"{case.peak_memory_mb / 1000:.1f} GB"
        if peak_flops:
            row["share of limit"] = f"{throughput * case.flops_per_image / peak_flops:.0%}"
        rows.append(row)
    if peak_flops:
        notes.append(f"Limit: matrix products ran at {peak_flops / 1e9:,.0f} GFLOP/s.")
    if "step" in first_by_task and "end to end" in first_by_task:
        overhead = 1 - compute_speedup(first_by_task["end to end"], first_by_task["step"])
        notes.append(f"Augmentation, evaluation and logging: {overhead:.0%} of our epoch.")
    table = format_markdown_table(rows, list(rows[0])) if rows else ""
    return f"{table}\n\n{' '.join(notes)}".strip()
