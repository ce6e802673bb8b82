"""Train a model: python train.py --patch 4 --warmup 10 --epochs 200

From the top: the flags, an epoch's batches, one step, evaluation, the loop, and a whole run.
The vitladder package has the infrastructure: loading images, the run's directory, printing.
Shapes: B images of H x W pixels, C classes.
"""

import argparse
import copy
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitladder import augment, classifier, console, mix, optim, settings
from vitladder.data import datasets
from vitladder.data.splits import Splits, load_splits
from vitladder.files import JsonObject
from vitladder.runs.checkpoint import TrainState
from vitladder.runs.writer import RunWriter, open_run
from vitladder.runtime import compiler, devices, distributed
from vitladder.runtime.devices import RuntimeConfig
from vitladder.settings import TrainConfig
from vitladder.training import acceleration, finetune, metrics, progress, setup
from vitladder.training.fit_result import FitResult, load_fit_result
from vitladder.training.flags import DefaultsHelpFormatter, Flags, build_train_config, parse_flags
from vitladder.training.optimizers import OPTIMIZERS
from vitladder.training.setup import BatchPlan

Step = Callable[..., Tensor]
EpochCallback = Callable[[JsonObject], object]
LossFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# Flags --------------------------------------------------------------------------------------------


def build_parser() -> argparse.ArgumentParser:
    parser = console.Parser(
        description="Train a small Vision Transformer, or a baseline, from scratch. "
        "With no flags: the ViT with every fix, for 100 epochs of CIFAR-10.",
        usage="%(prog)s [flags]",
        formatter_class=DefaultsHelpFormatter,
        allow_abbrev=False,
    )
    switch = argparse.BooleanOptionalAction  # --mix and --no-mix
    in_range = console.make_range_validator
    count, size = in_range(int, 1, settings.MAX_COUNT), in_range(int, 1, 10_000)
    non_negative_int = in_range(int, 0, 10_000)
    non_negative, fraction = in_range(float, 0, settings.MAX_COUNT), in_range(float, 0, 1)
    positive = in_range(float, 0, settings.MAX_COUNT, exclude_low=True)

    # Each of these is a keyword of the model's constructor, and has its default there.
    g = parser.add_argument_group("model")
    g.add_argument("--model", choices=settings.MODELS, default="vit", help="the network")
    g.add_argument("--patch", type=size, help="patch size in pixels; CrossViT's small one")
    g.add_argument(
        "--width", type=size, help="channels of the first blocks; CrossViT's large branch"
    )
    g.add_argument("--depth", type=size, help="blocks; CrossViT's stages")
    g.add_argument("--heads", type=size, help="attention heads")
    g.add_argument("--drop-path", type=fraction, help="stochastic depth rate of the last block")
    g.add_argument("--rope", action=switch, help="rotary position embeddings")
    g.add_argument("--qk-norm", action=switch, help="normalize queries and keys")
    g.add_argument("--lean-mlp", action=switch, help="an MLP half as wide, with a squared ReLU")
    g.add_argument("--zero-init", action=switch, help="initialize the residual branches to zero")
    g.add_argument("--merge", action=switch, help="halfway, pool 2x2 tokens and double the width")
    g.add_argument("--conv-stem", action=switch, help="compute the tokens with 3x3 convolutions")
    g.add_argument("--depthwise", action=switch, help="a depthwise 3x3 convolution in each block")
    g.add_argument("--slim", action=switch, help="attention half as wide, and a wider lean MLP")
    g.add_argument("--whiten", action=switch, help="whiten the input of the convolutional stem")
    g.add_argument("--stem-width", type=non_negative_int, help="(default 0: 3/4 of --width)")

    # Each flag from here on is a field of a dataclass in vitladder/settings.py.
    g = parser.add_argument_group("optimizer")
    g.add_argument("--epochs", type=count, default=100, help="passes over the training set")
    g.add_argument("--batch-size", type=count, default=512, help="over all processes")
    g.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw", help="update rule")
    g.add_argument("--schedule", choices=("cosine", "linear"), default="cosine", help="of decay")
    g.add_argument("--lr", type=positive, help="peak learning rate")
    g.add_argument("--weight-decay", type=non_negative, help="decoupled, but L2 for sgd")
    g.add_argument("--warmup", type=non_negative, help="epochs (default: a tenth, up to 10; sgd 0)")
    g.add_argument("--clip", type=non_negative, help="maximum gradient norm; 0 disables clipping")

    g = parser.add_argument_group("augmentation")
    modes = ("none", "crop", "rand")
    g.add_argument("--augment", choices=modes, default="rand", help="rand: crop and RandAugment")
    g.add_argument("--flip", action=switch, help="horizontal flips (default: on for built-in data)")
    g.add_argument("--alternate", action=switch, default=False, help="flip in every other epoch")
    g.add_argument("--shift", type=non_negative_int, default=4, help="the crop's padding in pixels")
    g.add_argument("--magnitude", type=in_range(int, 0, 31), default=9, help="RandAugment's, 0-30")
    g.add_argument(
        "--calm",
        type=fraction,
        default=0.0,
        help="final fraction of the epochs trained without RandAugment, MixUp or CutMix",
    )
    g.add_argument(
        "--progressive",
        type=fraction,
        default=0.0,
        help="initial fraction of the epochs trained at 1/2, then 3/4, of the image size",
    )
    g.add_argument(
        "--small-crop",
        type=fraction,
        default=0.0,
        help="initial fraction of the epochs trained on random crops of 3/4 of the image size",
    )
    g.add_argument("--label-smoothing", type=fraction, default=0.1, help="uniform target mass")
    g.add_argument("--mix", action=switch, default=True, help="MixUp or CutMix, equally likely")
    g.add_argument("--mix-skip", type=fraction, default=0.0, help="probability of an unmixed batch")

    g = parser.add_argument_group("data")
    g.add_argument("--data", default="cifar10", help="cifar10, cifar100, shapes, DIR or FILE.npz")
    g.add_argument(
        "--layout",
        choices=("auto", "nested", "classes"),
        help="nested: a class directory may have subdirectories; classes: also look for no splits",
    )
    g.add_argument("--data-dir", default="data", metavar="DIR", help="where CIFAR is stored")
    g.add_argument("--data-url", metavar="URL", help="where to download CIFAR from")
    g.add_argument("--image-size", type=in_range(int, 8, 10_000), default=32, help="in pixels")
    g.add_argument("--train-size", type=count, help="train on only N images")
    g.add_argument(
        "--val-size", type=non_negative, help="hold out N training images, or a fraction"
    )
    g.add_argument("--epoch-size", type=count, help="images an epoch, repeating the set if needed")
    g.add_argument(
        "--eval-size", type=count, help="log each epoch on N images; the result uses all"
    )
    g.add_argument("--pflops", type=positive, help="size the epochs so that the run costs this")

    g = parser.add_argument_group("runtime")
    precisions = ("auto", *devices.DTYPES)
    g.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    g.add_argument("--precision", choices=precisions, default="auto", help="auto: the fastest")
    g.add_argument("--compile", action=switch, help="torch.compile (default: where it pays)")
    g.add_argument("--cuda-graphs", action=switch, help="replay steps (default: if CUDA compiles)")

    g = parser.add_argument_group("run")
    g.add_argument("--preset", choices=settings.PRESETS, help="a set of defaults; other flags win")
    g.add_argument("--seed", type=in_range(int, 0, 2**63), default=0, help="for all randomness")
    g.add_argument("--out", metavar="RUN", help="the run's directory (default: one under runs/)")
    g.add_argument("--resume", metavar="RUN", help="continue a run, with its stored settings")
    g.add_argument("--overwrite", action="store_const", const=True, help="replace the old run")
    g.add_argument("--keep-old", action="store_const", const=True, help="move the old run aside")
    g.add_argument("--init", metavar="RUN", help="fine-tune from a finished run, or a model.pt")
    return parser


# Batches ------------------------------------------------------------------------------------------


def iterate_batches(
    config: TrainConfig, plan: BatchPlan, model: classifier.Classifier, splits: Splits, epoch: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch of normalized images (B, 3, H, W) and target probabilities (B, C).

    There is no DataLoader: the whole split is one uint8 tensor, and a batch is an index into it.
    """
    split, device = splits.train, model.mean.device
    # All randomness follows from the seed and the epoch, so a checkpoint needs no random state.
    generator = torch.Generator().manual_seed(setup.derive_seed(config.seed, epoch, 0))
    image_count = plan.steps_per_epoch * plan.batch_size
    repeat_count = math.ceil(image_count / len(split))  # above 1 if --epoch-size repeats the split
    shuffles = [torch.randperm(len(split), generator=generator) for _ in range(repeat_count)]
    order = augment.copy_to_device(torch.cat(shuffles)[:image_count], split.images.device)
    class_indices = torch.arange(len(split.classes), device=device)
    is_calm = epoch > config.epochs - round(config.calm * config.epochs)
    image_size = plan.image_sizes[epoch - 1]

    for index in order.split(plan.augment_chunk_size):  # many batches at once: fewer kernels
        images = split.images.index_select(0, index).to(device)
        targets = (split.labels[index].to(device)[:, None] == class_indices).float()  # one-hot
        if config.augment != "none":
            # With --alternate, any two consecutive epochs show an image in both orientations.
            flip = (index + epoch) % 2 == 1 if config.flip and config.alternate else config.flip
            if config.small_crop and image_size != images.shape[-1]:  # 56% of the pixels
                images = augment.crop_flip(images, generator, pad=0, flip=flip, size=image_size)
            else:
                images = augment.crop_flip(images, generator, config.shift, flip)
        if config.augment == "rand" and not is_calm:
            images = augment.rand_augment(images, generator, magnitude=config.magnitude)
        for x, y in zip(images.split(plan.batch_size), targets.split(plan.batch_size), strict=True):
            x = model.normalize(x)
            if image_size != x.shape[-1]:  # the early epochs of --progressive
                x = F.interpolate(x, image_size, mode="bilinear", antialias=True)
            if config.mix and not is_calm:
                x, y = mix.mix(x, y, generator, config.mix_skip)
            yield distributed.shard_batch(x), distributed.shard_batch(y)  # under torchrun


# One step, and evaluation -------------------------------------------------------------------------


def make_loss_function(config: TrainConfig, model: classifier.Classifier) -> LossFunction:
    network = distributed.wrap_model(model.network)  # under torchrun, it averages the gradients
    # Tensors, not floats, so that runs which differ only in smoothing share a compilation.
    confidence = model.mean.new_tensor(1 - config.label_smoothing)
    smoothing = model.mean.new_tensor(config.label_smoothing / len(model.classes))

    def compute_loss(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = network(images).float()  # (B, C)
        loss = F.cross_entropy(logits, targets * confidence + smoothing)
        # Soft-label accuracy: the target probability of the argmax class.
        accuracy = targets.gather(1, logits.argmax(1, keepdim=True)).mean()
        return loss, accuracy

    return compute_loss


def make_train_step(
    config: TrainConfig, runtime: RuntimeConfig, state: TrainState, compute_loss: LossFunction
) -> Step:
    scaler = state.scaler  # scales the loss, so that fp16 gradients do not underflow; else a no-op

    def train_step(images: Tensor, targets: Tensor, lr: float | Tensor) -> Tensor:
        """One update. Returns (loss, accuracy) on the device, without synchronizing."""
        with runtime.autocast():
            loss, accuracy = compute_loss(images, targets)
        scaler.scale(loss).backward()
        if config.clip:  # clip the global gradient L2 norm
            params = list(state.network.parameters())
            norm = nn.utils.get_total_norm([p.grad for p in params if p.grad is not None])
            if scaler.is_enabled():  # unscale; after an overflow, NaN makes every optimizer skip
                scale = scaler.scale(torch.ones_like(norm))
                norm = torch.where(norm.isfinite(), norm / scale, torch.nan)
            nn.utils.clip_grads_with_norm_(params, config.clip, norm)
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            scaler.step(optimizer)  # optimizer.step(), unless fp16 has overflowed
            optimizer.zero_grad()
        scaler.update()
        return torch.stack([loss.detach(), accuracy])

    return train_step


def make_eval_step(runtime: RuntimeConfig, forward: Step) -> Step:
    def eval_step(images: Tensor) -> Tensor:
        with torch.no_grad(), runtime.autocast():
            return forward(images)

    return eval_step


def evaluate(eval_step: Step, splits: Splits, plan: BatchPlan, device: torch.device) -> JsonObject:
    """The accuracy and loss on the evaluation split. The model must be in eval mode."""
    images = distributed.shard_batch(splits.eval.images)
    labels = distributed.shard_batch(splits.eval.labels).to(device)
    logits = classifier.compute_logits(eval_step, images, device, plan.eval_batch_size)
    return metrics.compute_eval_metrics(logits, labels, splits)


def build_steps(
    config: TrainConfig,
    runtime: RuntimeConfig,
    plan: BatchPlan,
    model: classifier.Classifier,
    splits: Splits,
    state: TrainState,
    run: RunWriter,
) -> tuple[Step, Step, Step | None]:
    """The training step, the evaluation step and the entropy probe, compiled and captured."""
    device = runtime.device
    compute_loss, forward = make_loss_function(config, model), model.forward
    if runtime.compile:  # fuse the model's many small operations into a few kernels
        torch.compiler.reset()
        if config.model == "modern" and device.type == "cpu":  # its compiled stem is slower there
            acceleration.compile_blocks(model.network)
        else:
            compute_loss = torch.compile(compute_loss, dynamic=False)
            forward = torch.compile(forward, dynamic=False)
    train_step = make_train_step(config, runtime, state, compute_loss)
    eval_step = make_eval_step(runtime, forward)
    entropy_probe = metrics.make_entropy_probe(model, splits)

    def dry_run() -> None:
        model.train()
        images, targets = next(iterate_batches(config, plan, model, splits, epoch=1))
        with runtime.autocast():
            loss, _ = compute_loss(images, targets)
        loss.backward()
        model.eval()
        evaluate(eval_step, splits, plan, device)

    acceleration.warm_up(dry_run, model.network, runtime, run)  # compile before the clock starts
    if acceleration.can_capture(runtime):  # replay each as a CUDA graph, while that equals a call
        graphs = acceleration.GraphFactory(state, runtime, run)
        train_step = graphs.capture(train_step, calls_per_epoch=plan.steps_per_epoch)
        eval_step = graphs.capture(eval_step, calls_per_epoch=plan.eval_steps)
        if entropy_probe:
            entropy_probe = graphs.capture(entropy_probe, calls_per_epoch=1)
    return train_step, eval_step, entropy_probe


# The loop -----------------------------------------------------------------------------------------


def train(
    config: TrainConfig,
    runtime: RuntimeConfig,
    plan: BatchPlan,
    model: classifier.Classifier,
    splits: Splits,
    run: RunWriter,
) -> Iterator[JsonObject]:
    """Train to the last epoch, and yield each epoch's log entry."""
    device = runtime.device
    state = TrainState(
        network=model.network,
        optimizers=OPTIMIZERS[config.optimizer].build(model.network, config, runtime),
        scaler=torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16"),
        registered={},  # add anything else with a state_dict that --resume must restore
    )
    run.load_checkpoint(state)  # if the run was interrupted
    train_step, eval_step, entropy_probe = build_steps(
        config, runtime, plan, model, splits, state, run
    )

    for epoch in range(len(run.log) + 1, config.epochs + 1):
        meter = metrics.EpochMeter(epoch, plan, device)  # it stops a run whose loss is not finite
        setup.seed_global_generators(config.seed, epoch, 1 + distributed.get_rank())
        model.train()
        batches = iterate_batches(config, plan, model, splits, epoch)
        for step, (images, targets) in enumerate(batches, (epoch - 1) * plan.steps_per_epoch):
            lr = optim.get_learning_rate(
                step,
                peak=config.lr,
                warmup_steps=round(config.warmup * plan.steps_per_epoch),
                total_steps=plan.total_steps,
                decay=config.schedule,
            )
            meter.update(train_step(images, targets, lr))
        entry = {"epoch": epoch, "lr": lr, **meter.compute_means(model)}

        model.eval()  # no stochastic depth, and BatchNorm uses its running statistics
        if epoch == config.epochs and plan.total_steps < 300:  # those still lag behind the weights
            calibration_batches, _ = setup.get_calibration_batches(splits, plan, device)
            shards = [distributed.shard_batch(batch) for batch in calibration_batches]
            with torch.compiler.set_stance("force_eager"):
                model.recalibrate_batch_norm(shards)
        entry |= evaluate(eval_step, splits, plan, device)
        if entropy_probe:
            entry["attention_entropy"] = [round(value, 4) for value in entropy_probe().tolist()]
        entry["seconds"] = meter.get_elapsed_seconds()
        run.save_checkpoint(state, entry)
        yield entry


# A whole run --------------------------------------------------------------------------------------


def run_training(
    flags: Flags, from_python: bool = False, on_epoch_end: EpochCallback | None = None
) -> Path:
    """Set up a run, train it unless it is finished, and return its directory."""
    values = flags.resolve()
    options = settings.build_config(settings.RunOptions, values)
    data_config = settings.build_config(settings.DataConfig, values)

    with devices.setup_device(values["device"]) as device, compiler.setup_compiler(values, device):
        parent = finetune.load_parent(options, data_config)  # of --init
        splits = load_splits(data_config, parent.images, parent.val_size)
        values = flags.resolve(image_count=len(splits.train))
        config = build_train_config(values)
        model = devices.move_to_device(setup.build_model(config, splits, parent), device)
        plan = setup.plan_batches(config, splits, model, device)
        image_count = plan.total_steps * plan.batch_size // distributed.get_world_size()
        runtime = compiler.resolve_runtime(values, flags.explicit, device, image_count)

        code_files = setup.hash_code(__file__, config.model, from_python)
        run_config = setup.describe_run(flags, code_files, runtime, model, splits, parent)
        splits = splits.to(device)
        if parent.model is not None:
            batches, labels = setup.get_calibration_batches(splits, plan, device)
            finetune.load_pretrained(model, parent.model, batches, labels)

        restart = from_python and not options.resume
        with (
            open_run(run_config, options, parent.images, restart) as run,
            progress.explain_interrupt(run.path, from_python),
        ):
            if run.is_finished():
                result = run.read_result()
                progress.print_finished(run)
            else:
                progress.print_config(run, model, splits, plan)
                epoch_splits = splits.limit_eval(config.eval_size)
                for entry in train(config, runtime, plan, model, epoch_splits, run):
                    progress.print_epoch(run, splits, plan)
                    if on_epoch_end and distributed.get_rank() == 0:
                        on_epoch_end(copy.deepcopy(entry))
                # Score what model.pt will hold, in fp32, as predict.py does. It is the last
                # epoch's model, never the best one: that would tune on the test set.
                model_state = model.serialize()
                saved_model = devices.move_to_device(classifier.deserialize(model_state), device)
                result = evaluate(saved_model, splits, plan, device)
                result |= metrics.compute_costs(saved_model, plan, run)
                run.save_result(model_state, result)
        progress.print_result(result, run, splits)
        return run.path


def fit(*, on_epoch_end: EpochCallback | None = None, **flags: object) -> FitResult:
    """Train from Python, with each flag as a keyword: fit(preset="demo", mix=False).

    `data` may also be a Dataset of (image, label), or a tuple of a training and a test Dataset.
    It always trains a new run, unless it is given `resume`: the code in memory may have changed.
    """
    data = flags.get("data")
    if data is not None and not isinstance(data, str | os.PathLike):
        other_flags = settings.to_argv(flags | {"data": os.curdir})  # checked before it is read
        values = parse_flags(build_parser(), other_flags).resolve()
        flags["data"] = datasets.write_npz(data, values["image_size"], Path(values["data_dir"]))
    parsed_flags = parse_flags(build_parser(), settings.to_argv(flags))
    return load_fit_result(run_training(parsed_flags, from_python=True, on_epoch_end=on_epoch_end))


def main(argv: list[str] | None = None) -> None:
    with console.exit_on_user_error():
        run_training(parse_flags(build_parser(), argv))


if __name__ == "__main__":
    main()
