"""Draw what each fix does to an image: python fixes.py photo.jpg other.jpg"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from vitladder import console, reporting, settings
from vitladder.data import image_io, shapes
from vitladder.data.splits import load_splits


def load_image_pair(args: argparse.Namespace) -> Tensor:
    """uint8 (2, 3, size, size): the image, and the one that it is mixed with."""
    if args.images:
        decoded = []
        attempts = image_io.decode_images(args.images, args.image_size, "squash")
        for path, image in zip(args.images, attempts, strict=True):
            if isinstance(image, str):
                raise console.UserError(f"{path}: {image}")
            decoded.append(image)
        ring = shapes.render_shapes(shapes.SHAPES["ring"], 1, args.image_size, torch.Generator())
        return torch.cat([image_io.stack_images(decoded, {}), ring])[:2]
    split = load_splits(settings.build_config(settings.DataConfig, vars(args))).train
    if args.index >= len(split):
        raise console.UserError(f"--index {args.index}: there are only {len(split):,} images")
    other_classes = (split.labels != split.labels[args.index]).nonzero()[:, 0]
    return split.images[[args.index, int(other_classes[args.index % len(other_classes)])]]


def main(argv: list[str] | None = None) -> None:
    parser = console.Parser(
        description="Draw the patches, shuffled too, RandAugment's operations, MixUp and CutMix.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    in_range, add = console.make_range_validator, parser.add_argument
    add("images", nargs="*", metavar="IMAGE", help="yours, and a second one to mix it with")
    add("--data", default="cifar10", help="with no IMAGE: the data set to take one from")
    add("--data-dir", default="data", help="where CIFAR is stored")
    add("--index", type=in_range(int, 0), default=0, help="which training image")
    add("--image-size", type=in_range(int, 8), default=32, help="as in training")
    add("--seed", type=in_range(int, 0, 2**63), default=0, help="for the augmentation")
    add("--out", type=Path, default=Path("fixes.png"), help="the figure to write")
    with console.exit_on_user_error():
        args = parser.parse_args(argv)
        if len(args.images) > 2:
            parser.error("at most two images: one to draw, and one to mix it with")
        if args.out.resolve() in [Path(path).resolve() for path in args.images]:
            parser.error(f"--out {args.out} would overwrite the image itself")
        figures, drawing = reporting.import_figures("figures"), reporting.import_figures("drawing")
        drawing.save_figure(figures.plot_fixes(*load_image_pair(args), args.seed), args.out)
        console.print_rank_zero(f"wrote {args.out}")


if __name__ == "__main__":
    main()
