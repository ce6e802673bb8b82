"""Times what a user waits for, as whole processes: python -m benchmarks.interfaces [CHECKOUT]

CHECKOUT is another version of this repository, which takes turns with this one. All the images are
generated. The stock column is a script on timm and torchvision that does the same job.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from vitladder import ROOT, console
from vitladder.reporting.tables import format_markdown_table

SMALL_VIT = "--width 64 --depth 4 --heads 2"
# Each script runs in a checkout. Those that time only a part of themselves print its seconds.
UNTIL_FIRST_BATCH = """
import os, sys, train, mix
mix.mix = lambda *args: os._exit(0)
train.main(sys.argv[1:])
"""
PREDICT_IN_PYTHON = """
import glob, sys, time, classifier
model, paths = classifier.load(sys.argv[1]), glob.glob(sys.argv[2] + "/*/*")
start = time.perf_counter()
model.predict(paths)
print("seconds", time.perf_counter() - start)
"""
MAKE_DATASET = """
import os, torch
dataset = torch.utils.data.TensorDataset(torch.rand(20_000, 3, 32, 32), torch.arange(20_000) % 10)
"""
FIT_DATASET = """
import train, mix
mix.mix = lambda *args: os._exit(0)
train.fit(data=dataset, width=64, depth=4, heads=2)
"""
STOCK_SETUP = """
import sys, time, timm, torch
from PIL import Image
from torchvision import datasets, transforms
transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
model = timm.models.VisionTransformer(32, 4, num_classes=10, embed_dim=64, depth=4, num_heads=2)
torch.set_grad_enabled(False)
model.eval()
def iterate(path):
    return torch.utils.data.DataLoader(datasets.ImageFolder(path, transform), 128, num_workers=2)
"""
STOCK_LOAD = STOCK_SETUP + "images = torch.cat([x for x, _ in iterate(sys.argv[1])])"
STOCK_PREDICT_FILE = STOCK_SETUP + "print(model(transform(Image.open(sys.argv[1]))[None]).argmax())"
STOCK_PREDICT = STOCK_SETUP + "for x, _ in iterate(sys.argv[1]): print(model(x).argmax(1))"


def write_photos(directory: Path, count: int) -> None:
    """Smooth JPEGs of 200 x 150 pixels, in ten classes."""
    rng = np.random.default_rng(count)
    for index in range(count):
        path = directory / f"class{index % 10}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(9, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((200, 150), Image.Resampling.BILINEAR).save(path)


def time_process(argv: list[str], checkout: Path, scratch: Path) -> float:
    argv = [arg.replace("CHECKOUT", str(checkout)) for arg in argv]
    argv = [arg.replace("RUN", str(scratch / checkout.name)) for arg in argv]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        output = subprocess.run(
            [sys.executable, *argv], cwd=directory, env=environment, capture_output=True, check=True
        ).stdout
        elapsed = time.perf_counter() - start_time
    words = output.split()
    return float(words[-1]) if words[-2:-1] == [b"seconds"] else elapsed


def list_cases(scratch: Path) -> dict[str, tuple[list[str], list[str]]]:
    """For each title: our arguments to Python, and the stock script's."""
    first_batch = ["-c", UNTIL_FIRST_BATCH]
    cases = {
        "command to first batch, generated data": ([*first_batch, "--data=shapes"], list[str]())
    }
    for count in (5000, 50_000):
        photos = str(scratch / f"photos{count}")
        ours = [*first_batch, "--data", photos, *SMALL_VIT.split()]
        cases[f"command to first batch, {count:,} photos"] = ours, ["-c", STOCK_LOAD, photos]
    photos, photo = str(scratch / "photos10000"), str(scratch / "photos10000/class0/0.jpg")
    return cases | {
        "`predict.py`, 1 file": (
            ["CHECKOUT/predict.py", "RUN", photo],
            ["-c", STOCK_PREDICT_FILE, photo],
        ),
        "`predict.py`, 10,000 files": (
            ["CHECKOUT/predict.py", "RUN", photos],
            ["-c", STOCK_PREDICT, photos],
        ),
        "`model.predict`, 10,000 files": (["-c", PREDICT_IN_PYTHON, "RUN", photos], []),
        "`fit` to first batch, a Dataset of 20,000": (["-c", MAKE_DATASET + FIT_DATASET], []),
        "`report.py`, the small studies": (
            ["CHECKOUT/report.py", "CHECKOUT/results/small", "--no-plots"],
            [],
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the cases whose title has this text")
    args = parser.parse_args()
    checkouts = {"vitladder": ROOT}
    if args.checkout:
        checkouts[args.checkout.name] = args.checkout.resolve()

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        for count in (5000, 10_000, 50_000):
            write_photos(scratch / f"photos{count}", count)
        for checkout in checkouts.values():
            flags = f"--data {scratch}/photos5000 --epochs 1 --epoch-size 512 {SMALL_VIT} --out RUN"
            time_process(["CHECKOUT/train.py", *flags.split()], checkout, scratch)
        for title, (argv, stock_argv) in list_cases(scratch).items():
            if args.only not in title:
                continue
            console.print_progress(title)
            commands = {name: (argv, checkout) for name, checkout in checkouts.items()}
            if "Dataset" in title:  # earlier versions took no Dataset
                commands = {"vitladder": commands["vitladder"]}
            if stock_argv:
                commands["stock"] = stock_argv, ROOT
            seconds: dict[str, list[float]] = {name: [] for name in commands}
            for _ in range(args.rounds):
                for name, (command, checkout) in commands.items():
                    seconds[name].append(time_process(command, checkout, scratch))
            rows.append(
                {"seconds": title} | {name: f"{median(s):.2f}" for name, s in seconds.items()}
            )
    console.print_rank_zero(format_markdown_table(rows, ["seconds", *checkouts, "stock"]))


if __name__ == "__main__":
    main()
