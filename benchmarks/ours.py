"""vitladder's cases, through train.py's own functions."""

import tempfile
from functools import partial

import torch

from benchmarks.workload import (
    CLASSES,
    EXIT_STACK,
    PreparedCase,
    Workload,
    make_random_split,
    write_random_files,
)
from vitladder import augment, classifier, settings, train
from vitladder.data.splits import Splits
from vitladder.runs.checkpoint import TrainState
from vitladder.runs.writer import open_run
from vitladder.runtime import compiler, devices
from vitladder.training import finetune, setup
from vitladder.training.flags import build_train_config, parse_flags
from vitladder.training.optimizers import OPTIMIZERS


def setup_augmentation(workload: Workload) -> PreparedCase:
    images = make_random_split(workload.batch_size, workload.image_size).images.to(workload.device)
    return PreparedCase(partial(workload.repeat, lambda: augment.augment(images)))


def setup_training(workload: Workload, flags: str) -> PreparedCase:
    """As train.run_training, on random images."""
    size, directory = workload.image_size, EXIT_STACK.enter_context(tempfile.TemporaryDirectory())
    flags += (
        f" --batch-size {workload.batch_size} --epoch-size {workload.image_count} --epochs 1000"
    )
    parsed = parse_flags(train.build_parser(), f"{flags} --image-size {size}".split())
    values, parent = parsed.resolve(), finetune.Parent()
    device = EXIT_STACK.enter_context(devices.setup_device(str(workload.device)))
    EXIT_STACK.enter_context(compiler.setup_compiler(values, device))
    splits = Splits(
        make_random_split(50_000 * 32**2 // size**2, size),
        make_random_split(max(workload.image_count // 5, 1), size),
        settings.build_config(settings.DataConfig, values),
    )
    config = build_train_config(values)
    model = devices.move_to_device(setup.build_model(config, splits, parent), device)
    plan = setup.plan_batches(config, splits, model, device)
    runtime = compiler.resolve_runtime(values, parsed.explicit, device, workload.image_count)
    run_config = setup.describe_run(parsed, {}, runtime, model, splits, parent)
    options = settings.RunOptions(out=directory)
    run = EXIT_STACK.enter_context(open_run(run_config, options, parent.images))
    splits = splits.to(device)

    if workload.end_to_end:
        epochs = train.train(config, runtime, plan, model, splits, run)

        def run_epoch() -> int:
            run.checkpoints.reset_timer()  # the other cases' turns must not make a checkpoint due
            next(epochs)
            return workload.image_count

        return PreparedCase(run_epoch, model.count_training_flops())

    optimizers = OPTIMIZERS[config.optimizer].build(model.network, config, runtime)
    scaler = torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16")
    state = TrainState(model.network, optimizers, scaler)
    train_step, _, _ = train.build_steps(config, runtime, plan, model, splits, state, run)
    model.train()
    run_round = workload.feed_from_memory(lambda images, targets: train_step(images, targets, 1e-4))
    return PreparedCase(run_round, model.count_training_flops())


def setup_prediction(workload: Workload, flags: str) -> PreparedCase:
    """From files to probabilities, in fp32, as in predict.py."""
    config = build_train_config(parse_flags(train.build_parser(), flags.split()).resolve())
    model_config = classifier.ModelConfig(
        config.model, config.model_kwargs, workload.image_size, CLASSES, [0.5] * 3, [0.25] * 3
    )
    model = classifier.Classifier(model_config).to(workload.device)
    paths = write_random_files(workload)
    return PreparedCase(lambda: len(model.predict(paths, workload.batch_size)))
