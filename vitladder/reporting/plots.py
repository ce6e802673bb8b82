"""A table's plots. Needs matplotlib."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from vitladder import settings
from vitladder.files import JsonObject
from vitladder.reporting.drawing import BLUE, GRAY, GREEN, ORANGE, create_figure
from vitladder.reporting.results import get_accuracy
from vitladder.reporting.studies import RunGroup, Table

MODEL_COLORS = {"vit": BLUE, "crossvit": BLUE, "resnet18": ORANGE, "modern": GREEN}
MODEL_NAMES = {
    "vit": "ViT",
    "crossvit": "CrossViT",
    "resnet18": "ResNet-18",
    "modern": "modern ViT",
}
MAX_CURVES = 20
ARTICLE_RESULTS = {"vit": (50, 92.94), "resnet18": (17, 94.93)}  # PFLOPs and accuracy


@rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def write_plots(table: Table, directory: Path, prefix: str) -> list[Path]:
    plotters_by_study: dict[str, dict[str, Callable[[list[RunGroup]], Figure]]] = {
        "ladder": {"ladder": plot_ladder, "curves": plot_curves},
        "lr": {"lr": plot_learning_rates},
        "stall": {"stall": plot_learning_rates},
        "data": {"data": plot_accuracy_vs_train_size},
        "modern": {"modern": plot_ladder, "compute": plot_accuracy_vs_flops},
        "presets": {"presets": partial(plot_accuracy_vs_flops, show_article=True)},
    }
    study = table.directory.name
    plotters = (
        plotters_by_study.get(study, {study: plot_ladder})
        if table.is_study
        else {"runs": plot_curves}
    )
    configs, paths = [group.config for group in table.groups], []
    data = ", ".join(dict.fromkeys(Path(config.settings["data"]).name for config in configs))
    title = f"{data} on {'; '.join(dict.fromkeys(config.device_name for config in configs))}"
    if table.missing_rungs:
        missing = "; ".join(rung.title for rung in table.missing_rungs)
        title += "\n" + textwrap.shorten(f"not run: {missing}", 100, placeholder=" ...")
    for name, plot in plotters.items():
        figure = plot(table.groups)
        figure.suptitle(title, fontsize="medium", color=GRAY)
        paths.append(directory / f"{prefix}{name}.png")
        figure.savefig(paths[-1])
    return paths


def plot_ladder(groups: list[RunGroup]) -> Figure:
    figure = create_figure(9.5, 1.6 + 0.36 * len(groups))
    axes = figure.subplots()
    references = {}
    for y, group in enumerate(groups):
        color = MODEL_COLORS.get(group.config.settings["model"], GRAY)
        axes.barh(y, group.mean, 0.7, xerr=group.std, color=color, capsize=3)
        axes.text(1, y, f"{group.mean:.1f}", va="center", color="white", weight="bold")
        if group.rung.reference_accuracy is not None:
            references[y] = group.rung.reference_accuracy
    if references:
        label = "reference: the article's, at full size"
        axes.plot(list(references.values()), list(references), "kd", markersize=5, label=label)
        figure.legend(loc="outside lower right", frameon=False)
    has_error_bars = any(group.std is not None for group in groups)
    note = "bars: standard deviation over seeds" if has_error_bars else "one seed"
    axes.set_yticks(range(len(groups)), [group.rung.title for group in groups])
    axes.set(xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5), xlabel=f"accuracy, % ({note})")
    return figure


def plot_accuracy_vs_flops(groups: list[RunGroup], show_article: bool = False) -> Figure:
    """A line for each model and optimizer. At each cost, its last rung counts."""
    figure = create_figure(7.5, 4.6)
    axes = figure.subplots()
    series: dict[tuple[str, str], dict[str, RunGroup]] = {}
    for name in dict.fromkeys(group.rung.name for group in groups):
        group = max((g for g in groups if g.rung.name == name), key=lambda g: len(g.runs))
        recipe = group.config.settings["model"], group.config.settings["optimizer"]
        series.setdefault(recipe, {})[f"{group.pflops:.2g}"] = group

    for (model, optimizer), groups_by_cost in series.items():
        points = sorted(groups_by_cost.values(), key=lambda group: group.pflops)
        axes.plot(
            [group.pflops for group in points],
            [group.mean for group in points],
            "o-" if optimizer == "muon" else "s--",
            color=MODEL_COLORS.get(model),
            label=f"{MODEL_NAMES.get(model, model)}, {optimizer}",
        )
        for group in points:
            if group.rung.name in settings.PRESETS:
                position = group.pflops, group.mean
                axes.annotate(
                    group.rung.name, position, (7, -11), textcoords="offset points", ha="left"
                )
    if show_article:
        for model, position in ARTICLE_RESULTS.items():
            label = f"the article's {MODEL_NAMES[model]}, on CIFAR-10"
            axes.plot(*position, "d", color=MODEL_COLORS[model], label=label)
    axes.set(xlabel="training compute, PFLOPs (each point is a finished run)", ylabel="accuracy, %")
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.minorticks_off()
    axes.margins(0.17, 0.1)
    axes.grid(axis="y", color="#e5e5e5")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_curve(
    axes: Axes, logs: list[list[JsonObject]], get_value: Callable[[JsonObject], float], **style: Any
) -> None:
    """One value by epoch, averaged over the logs."""
    values = [fmean(map(get_value, entries)) for entries in zip(*logs, strict=False)]
    axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 8 else "", **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("epoch")


def plot_log(log: list[JsonObject]) -> Figure:
    """One run's loss and accuracy by epoch."""
    figure = create_figure(9, 3.4)
    split = "val" if "val_acc" in log[0] else "test"
    for axes, metric, title in zip(
        figure.subplots(1, 2), ("loss", "acc"), ("loss", "accuracy, %"), strict=True
    ):
        draw_curve(axes, [log], itemgetter(f"train_{metric}"), color=GRAY, label="train, augmented")
        if all(f"{split}_{metric}" in entry for entry in log):
            draw_curve(axes, [log], itemgetter(f"{split}_{metric}"), color=BLUE, label=split)
        axes.set_title(title)
        axes.legend(frameon=False)
    return figure


def plot_curves(groups: list[RunGroup]) -> Figure:
    figure = create_figure(12, 5.4)
    loss_axes, train_axes, eval_axes = figure.subplots(1, 3)
    eval_axes.sharey(train_axes)
    for index, group in enumerate(groups[:MAX_CURVES]):
        logs = [run.log for run in group.runs]
        style = {
            "color": colormaps["tab20"](2 * index % 20 + index // 10 % 2),
            "linestyle": "--" if group.config.settings["model"] == "resnet18" else "-",
        }
        draw_curve(loss_axes, logs, itemgetter("train_loss"), label=group.rung.title, **style)
        draw_curve(train_axes, logs, itemgetter("train_acc"), **style)
        draw_curve(eval_axes, logs, get_accuracy, **style)
    loss_axes.set_title("training loss")
    train_axes.set_title("training accuracy, % (mixing lowers it)")
    eval_axes.set_title("held-out accuracy, %")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_learning_rates(groups: list[RunGroup]) -> Figure:
    """A column for each learning rate that has been run."""
    rates = sorted({group.config.settings["lr"] for group in groups})
    figure = create_figure(max(2.4 * len(rates), 7), 8.5)
    grid = figure.subplots(3, len(rates), sharex=True, sharey="row", squeeze=False)
    for group in groups:
        values, logs = group.config.settings, [run.log for run in group.runs]
        eval_axes, loss_axes, entropy_axes = grid[:, rates.index(values["lr"])]
        eval_axes.set_title(f"learning rate {values['lr']:g}")
        label, color = ("warmup", BLUE) if values["warmup"] else ("no warmup", ORANGE)
        if values.get("qk_norm"):
            label, color = f"{label}, QK-norm", GREEN
        draw_curve(eval_axes, logs, get_accuracy, color=color, label=label)
        draw_curve(loss_axes, logs, itemgetter("train_loss"), color=color)
        loss_axes.axhline(math.log(10), color=GRAY, ls="--", lw=1, label="chance, of 10 classes")
        if all("attention_entropy" in entry for log in logs for entry in log):
            draw_curve(entropy_axes, logs, lambda e: fmean(e["attention_entropy"]), color=color)
            draw_curve(
                entropy_axes, logs, lambda e: min(e["attention_entropy"]), color=color, ls=":"
            )
        entropy_axes.plot(
            [], [], ":", color=GRAY, label="the most collapsed layer (solid: the mean)"
        )
    grid[0, 0].set(ylabel="held-out accuracy, %")
    grid[1, 0].set(ylabel="training loss")
    grid[2, 0].set(ylabel="attention entropy\n(0: one token; 1: uniform)", ylim=(0, 1))
    handles_by_label = {}
    for axes in grid.flat:
        axes.label_outer()
        for handle in axes.get_legend_handles_labels()[0]:
            handles_by_label[handle.get_label()] = handle
    figure.legend(
        handles=handles_by_label.values(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure


def plot_accuracy_vs_train_size(groups: list[RunGroup]) -> Figure:
    figure = create_figure(7, 4.8)
    axes = figure.subplots()
    for model in dict.fromkeys(group.config.settings["model"] for group in groups):
        points = [group for group in groups if group.config.settings["model"] == model]
        sizes = [group.config.settings["train_size"] for group in points]
        means, errors = [group.mean for group in points], [group.std or 0 for group in points]
        name, color = MODEL_NAMES.get(model, model), MODEL_COLORS.get(model)
        axes.errorbar(sizes, means, errors, color=color, marker="o", label=name)
        references = [group.rung.reference_accuracy or 0 for group in points]
        if all(references):
            label = f"{name}: the reference, at that fraction of 50,000"
            axes.plot(sizes, references, "d:", color=color, label=label)
    all_sizes = sorted({group.config.settings["train_size"] for group in groups})
    axes.set(xscale="log", xlabel="training images (equal steps)", ylabel="accuracy, %")
    axes.set_xticks(all_sizes, [f"{size:,}" for size in all_sizes])
    axes.minorticks_off()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
