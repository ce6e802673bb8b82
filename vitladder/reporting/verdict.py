"""Does a change help? Its gain over a baseline, with a confidence interval from the seeds."""

import bisect
import itertools
import math
from functools import cache
from pathlib import Path
from statistics import fmean, variance

from vitladder import console, settings
from vitladder.reporting import studies, tables
from vitladder.reporting.results import RunRecord, UnusableRun
from vitladder.reporting.studies import Rung, RunGroup
from vitladder.runs.config import RunConfig

COLUMNS = ["run", "accuracy, %", "gain, 95% interval", "verdict"]
OPTIONAL_COLUMNS = ["seeds", "held-out loss", "parameters", "PFLOPs", "time"]


@cache
def get_t_critical_value(degrees_of_freedom: int) -> float:
    """Two-sided, at 95%. With t = sqrt(df) tan(angle), the density is cos(angle) ** (df - 1)."""
    angles = [(index + 0.5) * math.pi / 2e5 for index in range(100_000)]
    cdf = list(
        itertools.accumulate(math.cos(angle) ** (degrees_of_freedom - 1) for angle in angles)
    )
    return degrees_of_freedom**0.5 * math.tan(angles[bisect.bisect(cdf, 0.95 * cdf[-1])])


def compute_ci_half_width(baseline: dict[int, float], variant: dict[int, float]) -> float:
    """Of the gain's 95% interval, from each side's accuracies by seed."""
    if min(len(baseline), len(variant)) < 2:
        return math.inf
    if baseline.keys() == variant.keys():  # a paired test
        gains = [variant[seed] - baseline[seed] for seed in baseline]
        return get_t_critical_value(len(gains) - 1) * (variance(gains) / len(gains)) ** 0.5
    degrees_of_freedom = len(baseline) + len(variant) - 2
    squares = sum((len(side) - 1) * variance(side.values()) for side in (baseline, variant))
    squared_error = squares / degrees_of_freedom * (1 / len(baseline) + 1 / len(variant))
    return get_t_critical_value(degrees_of_freedom) * squared_error**0.5


def classify_difference(gain: float, half_width: float) -> str:
    if abs(gain) <= half_width:
        return "cannot tell"
    return "better" if gain > 0 else "worse"


def describe_difference(group: RunGroup, baseline: RunGroup) -> str:
    values, configs = group.config.settings, [baseline.config, group.config]
    keys = studies.find_differing_keys(configs)
    flag_names = [key for key in keys if values.get(key) is not None]
    # Leave out the defaults that followed from an explicit flag, such as an optimizer's rate.
    explicit = {*group.config.explicit_flags, *baseline.config.explicit_flags}
    flag_names = [name for name in flag_names if name in explicit] or flag_names
    parts = []
    if flag_names:
        parts.append(f"`{' '.join(settings.to_argv({name: values[name] for name in flag_names}))}`")
    for key in keys:
        is_flag = key in values or key in baseline.config.settings
        if is_flag and values.get(key) is None and "model" not in keys:
            parts.append(f"no {settings.to_flag_name(key)}")
        elif key == "data_digest" and not flag_names:
            parts.append("other images")
        elif not is_flag and key not in ("code_digest", "data_digest"):
            parts.append(f"other {key.replace('_', ' ')}")
    parts += [f"edited {file}" for file in tables.find_edited_files(baseline, group)]
    if not parts and "code_digest" in keys:
        return "other code"
    return ", ".join(parts) or f"the same recipe ({group.rung.name})"


def has_same_eval_split(first: RunConfig, second: RunConfig) -> bool:
    if first.eval_digest and second.eval_digest:
        return first.eval_digest == second.eval_digest
    # Format versions 1 and 2 have no hash of the evaluation split alone.
    if settings.is_builtin_name(first.settings["data"]):
        return all(first.settings[name] == second.settings[name] for name in ("data", "val_size"))
    return first.data_digest == second.data_digest


def format_verdict_row(group: RunGroup, baseline: RunGroup) -> tables.Row:
    row = tables.format_row(group) | {"run": "baseline", "gain, 95% interval": "", "verdict": ""}
    row["parameters"] = f"{group.runs[0].result['params']:,}"
    loss_key = "val_loss" if group.config.settings.get("val_size") else "test_loss"
    if all(loss_key in run.result for run in group.runs):
        row["held-out loss"] = f"{fmean(run.result[loss_key] for run in group.runs):.3f}"
    if group is baseline:
        return row

    gain = group.mean - baseline.mean
    half_width = compute_ci_half_width(
        {run.seed: run.accuracy for run in baseline.runs},
        {run.seed: run.accuracy for run in group.runs},
    )
    interval = f"{gain - half_width:+.2f} to {gain + half_width:+.2f}"
    row["run"] = describe_difference(group, baseline)
    row["gain, 95% interval"] = (
        f"{gain:+.2f} ({'needs two seeds' if math.isinf(half_width) else interval})"
    )
    row["verdict"] = classify_difference(gain, half_width)
    if not has_same_eval_split(baseline.config, group.config):
        row["gain, 95% interval"] = tables.MISSING_VALUE
        row["verdict"] = "cannot tell: scored on other images"
    return row


def compare_runs(sides: list[list[RunRecord | UnusableRun]]) -> str:
    """The first side is the baseline. A side with an unusable run gets no verdict."""
    groups: list[tuple[RunGroup, int]] = []  # each with the number of its side's unusable runs
    notes: list[str] = []
    for side in sides:
        unusable_runs = [run for run in side if isinstance(run, UnusableRun)]
        notes += [studies.format_unusable_run(run, Path()) for run in unusable_runs]
        for runs in studies.group_by_config([run for run in side if isinstance(run, RunRecord)]):
            groups.append((RunGroup(Rung(str(runs[0].path), ""), runs), len(unusable_runs)))
        if not groups:
            raise console.UserError(f"the baseline has no finished run. {' '.join(notes)}")

    baseline, baseline_unusable_count = groups[0]
    rows = []
    for group, unusable_count in groups:
        rows.append(format_verdict_row(group, baseline))
        if group is not baseline and (unusable_count or baseline_unusable_count):
            # A seed that diverged is part of the result, so the survivors alone would mislead.
            rows[-1]["verdict"] = "cannot tell: a run has failed or is unfinished"
    table = tables.format_compact_table(rows, COLUMNS + OPTIONAL_COLUMNS, required=COLUMNS)
    command = settings.format_command(baseline.config.settings)
    return "\n\n".join([table, f"Baseline: `{command}`, on {baseline.config.device_name}.", *notes])
