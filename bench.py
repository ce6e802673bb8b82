"""Time this project beside timm, torchvision and kornia: python bench.py

The cases take turns, round after round, so that a busy moment affects them all alike. Each has a
process of its own, which gives it its own peak memory. It needs `pip install '.[bench]'`.
"""

import argparse

import torch

from benchmarks import sections, timing
from vitladder import console
from vitladder.runtime import compiler, devices

SECTIONS = ("augment", *sections.MODELS, "start", "sizes")
AUGMENTATION_SHAPES = [(512, 32), (64, 32), (5120, 32), (256, 96), (32, 224)]  # images, pixels


def parse_args() -> argparse.Namespace:
    parser = console.Parser(description="Time vitladder and its baselines, and print Markdown.")
    in_range, add = console.make_range_validator, parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    add("--device", default="auto", help="as in train.py")
    add("--rounds", type=in_range(int, 1), default=5, help="default: 5")
    add("--batch-size", type=in_range(int, 5), help="default: 512; on a CPU 128")
    add("--no-compile", action="store_true", help="on a CPU, skip the compiled rows")
    args = parser.parse_args()
    for name in args.sections:
        if name not in SECTIONS:
            parser.error(f"unknown section {name}: choose from {', '.join(SECTIONS)}")
    return args


def print_section(title: str, text: str) -> None:
    console.print_rank_zero(f"\n### {title}\n\n{text}")


def run_benchmarks(args: argparse.Namespace) -> None:
    device = devices.resolve_device(args.device)
    is_gpu = device.type == "cuda"
    wants_compile = is_gpu or (device.type == "cpu" and not args.no_compile)
    can_compile = wants_compile and compiler.can_compile(device)
    optional = ("sizes", "crossvit", "small") if is_gpu else ("sizes", "vit8")
    names = args.sections or [name for name in SECTIONS if name not in optional]
    console.print_rank_zero(
        f"{devices.get_device_name(device)}; torch {torch.__version__}, "
        f"{devices.get_default_precision(device)}\n"
        f"Medians of {args.rounds} rounds; the spread is half their range."
    )

    cases_by_title = {}
    if "augment" in names:
        for count, size in AUGMENTATION_SHAPES[:1] if is_gpu else AUGMENTATION_SHAPES:
            title = f"Crop, flip and RandAugment: {count} images of {size} px"
            cases_by_title[title] = sections.list_augmentation_cases(device, count, size)
    batch_size = args.batch_size or (512 if is_gpu else 128)
    for name, (title, _) in sections.MODELS.items():
        if name in names:
            cases = sections.list_training_cases(name, device, batch_size, can_compile)
            cases_by_title[f"{title}, batch {batch_size}"] = cases

    all_cases = [case for cases in cases_by_title.values() for case in cases]
    if is_gpu:  # all at once, so that the compilations overlap
        timing.measure_cases(all_cases, device, args.rounds)
    for title, cases in cases_by_title.items():
        if not is_gpu:
            timing.measure_cases(cases, device, args.rounds)
        print_section(title, timing.format_cases(cases))
    if "start" in names:
        print_section(
            "From the command to the end of the first step", sections.measure_startup(device)
        )
    if "sizes" in names:
        print_section("Other image and batch sizes", sections.measure_sizes(device, args.rounds))
    if any(case.error for case in all_cases):
        raise console.UserError("some cases failed: see above")


if __name__ == "__main__":
    with console.exit_on_user_error():
        run_benchmarks(parse_args())
