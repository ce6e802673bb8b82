"""What a run prints: its config, a line for each epoch, its result, and warnings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitladder import classifier, console
from vitladder.console import print_rank_zero
from vitladder.data.splits import Splits
from vitladder.files import JsonObject
from vitladder.runs.writer import RunWriter
from vitladder.training import metrics
from vitladder.training.setup import BatchPlan


def format_data_name(data: str) -> str:
    return "shapes (generated, not CIFAR-10)" if data == "shapes" else data


def is_epoch_resized(run: RunWriter) -> bool:
    return bool(run.config.settings["epoch_size"] or run.config.settings["pflops"])


def print_config(
    run: RunWriter, model: classifier.Classifier, splits: Splits, plan: BatchPlan
) -> None:
    values = run.config.settings
    shape = [f"{n} {values[n]}" for n in ("patch", "width", "depth", "heads") if values.get(n)]
    machine = [f"{values['device']} ({run.config.device_name})", values["precision"]]
    machine.append("compiled" if values["compile"] else "not compiled")
    if run.config.processes > 1:
        machine.append(f"{run.config.processes} processes")
    class_sizes = splits.train.labels.bincount(minlength=len(model.classes)).tolist()
    classes = [f"{name} ({size:,})" for name, size in zip(model.classes, class_sizes, strict=True)]
    eval_name = "validation" if splits.config.val_size else "test"

    length = f"{values['epochs']} epochs of {plan.steps_per_epoch} steps"
    if is_epoch_resized(run):
        passes = plan.total_steps * plan.batch_size / len(splits.train)
        length = f"{passes:,.{0 if passes >= 10 else 1}f} passes over the data, logged as {length}"

    print_rank_zero(
        f"model   {', '.join([values['model'], *shape])}: {model.count_parameters():,} parameters\n"
        f"device  {', '.join(machine)}\n"
        f"data    {format_data_name(values['data'])}: {len(splits.train):,} training and "
        f"{len(splits.eval):,} {eval_name} images\n"
        f"classes {console.format_list(classes, 100)}\n"
        f"recipe  {length}, "
        f"batch {plan.batch_size}, {values['optimizer']} at {values['lr']:g}\n"
        f"run     {run.path}"
    )
    if values["mix"]:
        console.print_note(
            "'train' stays low: on a mixed image, it is the predicted class's fraction"
        )
    if "formula" in run.config.attention_kernels:
        console.print_note("the attention was edited, so it runs as written, with no fused kernel")


def print_epoch(run: RunWriter, splits: Splits, plan: BatchPlan) -> None:
    log, entry, epochs = run.log, run.log[-1], run.config.settings["epochs"]
    seconds_per_epoch = sum(recent["seconds"] for recent in log[-5:]) / len(log[-5:])
    balanced = f" (balanced {entry['balanced_acc']:.1f}%)" if "balanced_acc" in entry else ""
    position = f"epoch {entry['epoch']:>{len(str(epochs))}}/{epochs}"
    if is_epoch_resized(run):
        passes = entry["epoch"] * plan.steps_per_epoch * plan.batch_size / len(splits.train)
        position += f" (pass {passes:,.1f})"
    print_rank_zero(
        f"{position}  loss {entry['train_loss']:.3f}  "
        f"train {entry['train_acc']:5.1f}%  "
        f"{splits.eval_name} {entry[f'{splits.eval_name}_acc']:5.1f}%{balanced}  "
        f"{plan.steps_per_epoch * plan.batch_size / entry['seconds']:,.0f} images/s  "
        f"{console.format_duration(seconds_per_epoch * (epochs - len(log)))} left"
    )
    class_count = len(splits.train.classes)
    earlier_stalls = (is_stalled(log[:length], class_count) for length in range(len(log)))
    if is_stalled(log, class_count) and not any(earlier_stalls):
        print_rank_zero(
            "warning: training has stalled, and attention has collapsed onto single tokens. "
            "Try a longer --warmup or a lower --lr"
        )


def is_stalled(log: list[JsonObject], class_count: int) -> bool:
    """A plateau with collapsed attention. A plateau alone may be a slow start."""
    if len(log) < 4 or min(log[-1].get("attention_entropy", [1])) > 0.1:
        return False
    loss = log[-1]["train_loss"]
    accuracy = log[-1]["val_acc" if "val_acc" in log[-1] else "test_acc"] / 100
    is_near_chance = loss > 0.83 * math.log(class_count) and accuracy < 0.25 + 0.75 / class_count
    return is_near_chance and loss > 0.99 * log[-4]["train_loss"]


def print_finished(run: RunWriter) -> None:
    advice = "delete it to train it again" if run.config.overwrote else "see --overwrite"
    print_rank_zero(f"{run.path} is finished already; {advice}")


def print_result(result: JsonObject, run: RunWriter, splits: Splits) -> None:
    log = run.log  # empty if the run had finished earlier
    key = f"{splits.eval_name}_acc"
    chance = 100 / len(splits.eval.labels.unique())
    threshold = min(1.5 * chance, chance + (100 - chance) / 10)
    accuracy = result["balanced_acc" if "balanced_acc" in result else key]
    if log and chance < 100 and accuracy <= threshold:
        print_rank_zero(
            f"warning: the accuracy is no better than chance ({chance:.0f}%). "
            f"The train accuracy is {log[-1]['train_acc']:.0f}%"
        )
    if log and not run.config.settings["eval_size"] and abs(log[-1][key] - result[key]) > 1:
        console.print_note(f"the last epoch logged {log[-1][key]:.2f}%; the result is model.pt's")
    if "balanced_acc" in result:
        print_rank_zero(metrics.format_balance_metrics(result))
    print_rank_zero(
        f"{splits.eval_name} accuracy {result[key]:.2f}% "
        f"on {format_data_name(splits.config.data)}, "
        f"after {console.format_duration(result['train_seconds'])} "
        f"at {result['images_per_second']:,.0f} images/s"
    )


@contextmanager
def explain_interrupt(directory: Path, from_python: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        call = f"train.fit(resume={str(directory)!r})" if from_python else "the same command"
        print_rank_zero(f"stopped; {call} resumes from the last finished epoch")
        raise
