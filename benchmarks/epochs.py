"""Times an epoch of each model beside another version: python -m benchmarks.epochs CHECKOUT

A shared machine's speed drifts within a minute, so two whole runs are not comparable. Here both
processes stay alive, and each is suspended while the other trains an epoch. It needs POSIX signals.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from vitladder import ROOT, console
from vitladder.reporting.tables import Row, format_markdown_table

SIZES = "--data shapes --train-size 192 --val-size 38 --batch-size 96 --epochs 1000"
MODELS = {
    "ViT": "",
    "ResNet-18": "--model resnet18",
    "CrossViT": "--model crossvit --optimizer adamw",
    "modern ViT": "--model modern --no-compile",
    "modern ViT, compiled": "--model modern --compile",
}
WARMUP_EPOCHS = 2


def time_epoch(process: subprocess.Popen[str]) -> float:
    """Let the process run until it has printed its next epoch."""
    start_time = time.perf_counter()
    process.send_signal(signal.SIGCONT)
    if not any(line.startswith("epoch") for line in process.stdout or ()):
        raise console.UserError("train.py has failed: see above")
    process.send_signal(signal.SIGSTOP)
    return time.perf_counter() - start_time


@contextmanager
def start_training(checkout: Path, flags: str) -> Iterator[subprocess.Popen[str]]:
    argv = [sys.executable, "-u", str(checkout / "train.py"), *f"{SIZES} {flags}".split()]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(argv, cwd=directory, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            for _ in range(WARMUP_EPOCHS):
                time_epoch(process)
            yield process
        finally:
            process.kill()


def compare_epochs(checkout: Path, flags: str, round_count: int) -> Row:
    with ExitStack() as stack:
        processes = [stack.enter_context(start_training(path, flags)) for path in (ROOT, checkout)]
        rounds = [[time_epoch(process) for process in processes] for _ in range(round_count)]
    return {
        "ours, s": f"{median(ours for ours, _ in rounds):.2f}",
        "other, s": f"{median(other for _, other in rounds):.2f}",
        "ours ÷ other": f"{median(ours / other for ours, other in rounds):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    rows = []
    for title, flags in MODELS.items():
        console.print_progress(title)
        rows.append({"model": title} | compare_epochs(args.checkout.resolve(), flags, args.rounds))
    console.print_rank_zero(format_markdown_table(rows, list(rows[0])))


if __name__ == "__main__":
    with console.exit_on_user_error():
        main()
