"""Labels and attention maps from a finished run: python predict.py RUN photo.jpg more_photos/"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from vitladder import classifier, console, reporting, settings
from vitladder.data import duplicates, image_folder
from vitladder.data.splits import load_splits
from vitladder.reporting import confusion
from vitladder.runs.config import read_config
from vitladder.runtime import devices

IMAGE_SUFFIXES = {*Image.registered_extensions(), ".heic", ".heif"} - {".pdf"}
MAX_HELD_OUT_MAPS = 32


@dataclass(frozen=True)
class Sample:
    path: str
    label: int | None  # if it is known
    is_trained_on: bool = False


Batch = tuple[Tensor, list[Sample]]


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = console.Parser(
        description="Classify images with a finished run. A directory of classes is also scored."
    )
    count, add = console.make_range_validator(int, 1), parser.add_argument
    add("run", metavar="RUN", help="a run's directory, or its model.pt")
    add("paths", nargs="*", metavar="IMAGE_OR_DIRECTORY")
    add("--held-out", action="store_true", help="score the run's own evaluation split")
    add("--data-dir", metavar="DIR", help="where its data is, if that has moved")
    add("--json", action="store_true", help="one JSON object for each image and line")
    add("--top", type=count, default=3, metavar="N", help="labels to print (default: 3)")
    add("--attention", type=Path, metavar="DIR", help="draw attention maps")
    add("--mistakes", type=Path, metavar="FILE.png", help="draw the most confident errors")
    add("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    add("--batch-size", type=count, default=128, metavar="N", help="default: 128")
    args = parser.parse_intermixed_args(argv)
    if bool(args.paths) == args.held_out:
        parser.error("give images or directories, or else --held-out")
    if args.mistakes and args.mistakes.resolve() in [Path(path).resolve() for path in args.paths]:
        parser.error(f"--mistakes {args.mistakes} would overwrite an input image")
    return args


def report_error(message: str, errors: list[str]) -> None:
    print(f"error: {message}", file=sys.stderr)
    errors.append(message)


def list_samples(paths: list[str], classes: list[str]) -> list[Sample]:
    """In DIRECTORY/CLASS/, the subdirectory's name is the true label."""
    samples = []
    for path in paths:
        if not os.path.isdir(path):
            samples.append(Sample(path, None))
            continue
        root = image_folder.scan_directory(Path(path))
        samples += [Sample(file, None) for file in root.files]
        for directory in root.subdirectories:
            name = image_folder.match_class(directory.name, classes)
            label = None if name is None else classes.index(name)
            samples += [Sample(file, label) for file in directory.list_files()]
    return samples


def iterate_file_batches(
    args: argparse.Namespace, model: classifier.Classifier, errors: list[str]
) -> Iterator[Batch]:
    samples, other_files = list_samples(args.paths, model.classes), []

    def on_error(index: int, reason: str) -> None:
        """A directory may hold notes too: only a named file or a broken image is an error."""
        path = samples[index].path
        if path in args.paths or Path(path).suffix.lower() in IMAGE_SUFFIXES:
            report_error(f"{path}: {reason}", errors)
        else:
            other_files.append(path)

    trained_on, paths = model.config.get_training_images(), [sample.path for sample in samples]
    for images, decoded in model.load_batches(paths, args.batch_size, on_error):
        batch = [samples[index] for index in decoded]
        if any(sample.label is not None for sample in batch):
            hashes = torch.tensor([image.pixel_hash for image in decoded.values()])
            mask = trained_on.contains(hashes, duplicates.compute_sketches(images)).tolist()
            batch = [replace(s, is_trained_on=value) for s, value in zip(batch, mask, strict=True)]
        yield images, batch
    if other_files:
        examples = console.format_list(other_files, 3)
        print(f"note: {len(other_files):,} files are not images: {examples}", file=sys.stderr)
    if len(other_files) == len(samples):
        report_error(f"no images in {console.format_list(args.paths)}", errors)


def iterate_eval_batches(args: argparse.Namespace, model: classifier.Classifier) -> Iterator[Batch]:
    config = read_config(Path(args.run).parent if os.path.isfile(args.run) else Path(args.run))
    data_config = config.get_data_config()
    is_builtin = settings.is_builtin_name(data_config.data)
    if args.data_dir and is_builtin:
        data_config = replace(data_config, data_dir=args.data_dir)
    elif args.data_dir:
        data_config = replace(data_config, data=os.path.abspath(args.data_dir))
    with redirect_stdout(sys.stderr):  # stdout is for predictions
        splits = load_splits(data_config, model.config.get_parent_images())
    if not is_builtin and splits.hash_tensors() != config.data_digest:
        raise console.UserError(
            f"{data_config.data} has changed since {args.run} was trained on it"
        )
    pairs = zip(splits.eval.names, splits.eval.labels.tolist(), strict=True)
    yield splits.eval.images, [Sample(name, label) for name, label in pairs]


def format_prediction(
    sample: Sample, top: list[tuple[int, float]], classes: list[str], as_json: bool
) -> str:
    if not as_json:
        return f"{sample.path}: " + ", ".join(f"{classes[label]} {p:.1%}" for label, p in top)
    ranked = [{"label": classes[label], "probability": round(p, 6)} for label, p in top]
    prediction = {"path": sample.path, **ranked[0], "top": ranked}
    if sample.label is not None:
        prediction["true_label"] = classes[sample.label]
    return json.dumps(prediction)


def run_prediction(args: argparse.Namespace) -> list[str]:
    """Returns the errors, which do not stop the other images."""
    device = devices.resolve_device(args.device)
    devices.disable_malloc_trim()
    model = classifier.load(args.run).to(device)
    maps = mistakes = None
    if args.attention:
        maps = reporting.import_figures("attention_report").AttentionReport(model, args.attention)
    if args.mistakes:
        mistakes = reporting.import_figures("mistakes").MistakeReport(model, args.mistakes)
    errors: list[str] = []
    confusion_counts: Counter[tuple[int, int]] = Counter()  # by (true, predicted) label
    unlabelled_count = trained_on_count = 0

    if args.held_out:
        batches = iterate_eval_batches(args, model)
    else:
        batches = iterate_file_batches(args, model, errors)
    for images, samples in batches:
        logits = classifier.compute_logits(model, images, device, args.batch_size).cpu()
        top_labels = logits.argsort(dim=1, descending=True, stable=True)[:, : args.top]
        top_probabilities = torch.softmax(logits, dim=1).gather(1, top_labels)
        rows = zip(samples, top_labels.tolist(), top_probabilities.tolist(), strict=True)
        for index, (sample, labels, probabilities) in enumerate(rows):
            if args.json or not args.held_out:
                top = list(zip(labels, probabilities, strict=True))
                print(format_prediction(sample, top, model.classes, args.json))
            if sample.label is None:
                unlabelled_count += 1
            elif sample.is_trained_on:
                trained_on_count += 1
            else:
                confusion_counts[sample.label, labels[0]] += 1
                if mistakes and sample.label != labels[0]:
                    mistakes.add_mistake(images[index], sample.label, probabilities[0])
            if maps and not (args.held_out and index >= MAX_HELD_OUT_MAPS):
                maps.add_image(images[index], sample.path)

    output = sys.stderr if args.json else sys.stdout
    if unlabelled_count and (confusion_counts or trained_on_count):
        print(
            f"not scored: {unlabelled_count:,} images in no directory of a known class", file=output
        )
    if trained_on_count:
        print(
            f"not scored: {trained_on_count:,} training images, or their copies",
            file=output,
        )
    if confusion_counts:
        print(confusion.format_confusion_matrix(confusion_counts, model.classes), file=output)
    if maps:
        maps.finish()
        print(
            f"wrote attention maps of {len(maps.images)} images to {args.attention}",
            file=sys.stderr,
        )
    if mistakes and not confusion_counts:
        report_error("--mistakes needs scored images: --held-out, or class directories", errors)
    elif mistakes:
        mistakes.finish()
        print(f"wrote {args.mistakes}", file=sys.stderr)
    return errors


def main(argv: list[str] | None = None) -> None:
    with console.exit_on_user_error():
        if run_prediction(parse_args(argv)):
            sys.exit(1)


if __name__ == "__main__":
    main()
