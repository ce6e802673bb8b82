"""Tables of runs as Markdown."""

from statistics import fmean

from vitladder import console, settings
from vitladder.reporting.studies import RunGroup, Table, get_conditions

MISSING_VALUE = "—"
Row = dict[str, str]


def format_markdown_table(rows: list[Row], columns: list[str]) -> str:
    body = [[row.get(name, MISSING_VALUE).replace("|", "\\|") for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *body])


def format_compact_table(rows: list[Row], columns: list[str], required: list[str]) -> str:
    """A column that is the same in every row is stated once, unless it is `required`."""
    kept_columns, constants = [], []
    for name in columns:
        values = {row.get(name, MISSING_VALUE) for row in rows}
        if name not in required and values <= {"", MISSING_VALUE}:
            continue
        if name not in required and len(values) == 1 and len(rows) > 1:
            constants.append(f"{name}: {values.pop()}")
        else:
            kept_columns.append(name)
    table = format_markdown_table(rows, kept_columns)
    return f"{table}\n\nIn every row, {'; '.join(constants)}." if constants else table


def format_row(group: RunGroup) -> Row:
    config, results = group.config, [run.result for run in group.runs]
    accuracy = f"{group.mean:.2f}"
    if group.std is not None:
        accuracy += f" ± {group.std:.2f}"
    if config.settings.get("val_size"):
        accuracy += " (validation)"
    if all("balanced_acc" in result for result in results):
        accuracy += f" (balanced {fmean(result['balanced_acc'] for result in results):.2f})"
    row = {
        "run": group.rung.title,
        "accuracy, %": accuracy,
        "seeds": str(len(group.runs)),
        "PFLOPs": f"{group.pflops:.3g}",
        "hardware": config.device_name,
    }
    if config.processes > 1:
        row["hardware"] = f"{config.processes} x {config.device_name}"
    timed_runs = [run for run in group.runs if run.timing != "shared"]
    if timed_runs:
        duration = console.format_duration(fmean(run.result["train_seconds"] for run in timed_runs))
        row["time"] = f"≤ {duration}" if any(run.timing for run in timed_runs) else duration
    peak_memory_mb = max(result.get("peak_memory_mb") or 0 for result in results)
    if peak_memory_mb:
        row["peak memory"] = f"{peak_memory_mb / 1000:.1f} GB"
    return row


def find_edited_files(first: RunGroup, second: RunGroup) -> list[str]:
    first_files, second_files = first.config.code_files, second.config.code_files
    names = first_files.keys() & second_files.keys()
    is_same_model = first.config.settings["model"] == second.config.settings["model"]
    if not is_same_model and first.runs[0].stored_config["format_version"] == 2:
        names -= {"vit.py"}  # that version hashed only the part of it that a model used
    return sorted(name for name in names if first_files[name] != second_files[name])


def has_same_conditions(first: RunGroup, second: RunGroup) -> bool:
    is_same_machine = get_conditions(first.config) == get_conditions(second.config)
    return is_same_machine and not find_edited_files(first, second)


def format_gain(group: RunGroup, table: Table) -> str:
    if not group.rung.baseline:
        return ""
    baselines = [other for other in table.groups if other.rung.name == group.rung.baseline]
    baselines = [other for other in baselines if has_same_conditions(group, other)] or baselines
    if len(baselines) != 1:
        return MISSING_VALUE
    marker = "" if has_same_conditions(group, baselines[0]) else "\\*"
    return f"{group.mean - baselines[0].mean:+.2f}{marker}"


def format_notes(table: Table) -> list[str]:
    notes = list(table.notes)
    if table.missing_rungs:
        notes.insert(0, f"Not run: {'; '.join(rung.title for rung in table.missing_rungs)}.")
    for group in table.groups:
        if group.config.changes:
            notes.append(
                f"`{group.rung.name}` changed while it ran: {'; '.join(group.config.changes)}."
            )
        if "train.fit" in group.config.code_files and len(group.runs) > 1:
            notes.append(
                f"`{group.rung.name}` averages runs of train.fit, which records no edit in memory."
            )
    return notes


def format_results_table(table: Table) -> str:
    rows = [
        format_row(group)
        | {"gain": format_gain(group, table), "reference, full size": group.rung.reference}
        for group in table.groups
    ]
    columns = ["run", "accuracy, %", "seeds", "gain", "time", "peak memory", "hardware"]
    if any(group.rung.reference for group in table.groups):
        columns.append("reference, full size")
    elif table.is_study:
        columns.insert(columns.index("time"), "PFLOPs")
    parts = [format_compact_table(rows, columns, ["run", "accuracy, %"])] if rows else []
    if any(row["gain"].endswith("*") for row in rows):
        parts.append(
            "A gain with \\* compares runs of different code, torch, precision or hardware."
        )
    return "\n\n".join([*parts, *format_notes(table)])


def format_summary_table(table: Table) -> str:
    """Four narrow columns, for a README."""
    rows = [
        format_row(group) | {"change": group.rung.title, "the article's, %": group.rung.reference}
        for group in table.groups
    ]
    columns = ["change", "accuracy, %", "the article's, %", "time", "seeds", "hardware"]
    return "\n\n".join([format_compact_table(rows, columns, columns[:2]), *format_notes(table)])


def format_commands_table(table: Table) -> str:
    rows = []
    for group in table.groups:
        values = group.config.settings
        runtime = [group.config.torch_version, values["precision"]]
        if values.get("compile"):
            runtime.append("compiled")
        rows.append(
            {
                "run": group.rung.title,
                "command": f"`{settings.format_command(values)}`",
                "`--seed`": ", ".join(map(str, sorted(run.seed for run in group.runs))),
                "code": group.config.code_digest,
                "torch": ", ".join(runtime),
            }
        )
    return format_compact_table(rows, list(rows[0]), ["run", "command"]) if rows else ""
