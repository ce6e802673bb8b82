"""Tables and plots from run directories or results/*.jsonl: python report.py runs/full

Given several paths, it compares their runs, with the first as the baseline.
"""

import argparse
import importlib.util
import io
import os
import re
import sys
from pathlib import Path

import vitladder
from vitladder import console, files, reporting
from vitladder.reporting import results, studies, tables, verdict
from vitladder.reporting.studies import Table
from vitladder.runs import source_hash

# In a Markdown file: <!-- figures of results/small/ladder --> a table <!-- end -->
MARKED_BLOCK = re.compile(
    r"(<!-- (figures|summary|commands) of (\S+) -->\n).*?(<!-- end -->)", re.DOTALL
)
TABLE_FORMATTERS = {
    "figures": tables.format_results_table,
    "summary": tables.format_summary_table,
    "commands": tables.format_commands_table,
}


def update_tables(text: str, root: Path) -> str:
    """Markdown with each marked block rebuilt from the study that it names, under `root`."""

    def rebuild_block(match: re.Match[str]) -> str:
        found = studies.load_tables(root / match[3])
        if not found or not found[0].groups:
            raise console.UserError(f"no finished run is in {root / match[3]}: nothing is updated")
        return f"{match[1]}\n{TABLE_FORMATTERS[match[2]](found[0])}\n\n{match[4]}"

    return MARKED_BLOCK.sub(rebuild_block, text)


def copy_runs(root: Path, target: Path) -> None:
    """Into STUDY.jsonl for each study, and runs.jsonl for the other runs. No weights are copied."""
    contents = {}
    for table in studies.load_tables(root):
        directory = (
            table.directory.with_suffix("") if table.directory.is_file() else table.directory
        )
        stem = target / "runs"
        if table.is_study:
            is_inside_root = table.directory.parent.is_relative_to(os.path.abspath(root))
            stem = target / (os.path.relpath(directory, root) if is_inside_root else directory.name)
            manifest = studies.get_manifest_path(directory).read_bytes()
            contents[studies.get_manifest_path(stem)] = manifest
        runs = [run for group in table.groups for run in group.runs]
        runs_by_name = {studies.format_relative_path(run.path, directory): run for run in runs}
        if runs:
            contents[Path(f"{stem}.jsonl")] = results.pack_runs(runs_by_name, Path(f"{stem}.jsonl"))
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomic(path, content)


def render_report(found: list[Table], root: Path, write_plots: bool) -> str:
    sections = []
    for table in found:
        relative_path = Path(os.path.relpath(table.directory, root))
        title = f"{table.title} (`{relative_path.as_posix()}`)" if table.is_study else table.title
        sections += [
            f"## {title}",
            tables.format_results_table(table),
            tables.format_commands_table(table),
        ]
        if write_plots and table.groups:
            plots = reporting.import_figures("plots")
            prefix = "".join(f"{part}-" for part in relative_path.parent.parts if part != "..")
            sections += [
                f"![{png.stem}]({png.name})" for png in plots.write_plots(table, root, prefix)
            ]
    return "\n\n".join(filter(None, sections)) + "\n"


def write_report(path: Path, write_plots: bool) -> None:
    """Print the tables of the runs under `path`, and save them there with their plots."""
    found = studies.load_tables(path)
    if write_plots and not importlib.util.find_spec("matplotlib"):
        write_plots = False
        print("no plots: they need matplotlib (the `plot` extra)", file=sys.stderr)
    root = path if path.is_dir() else path.parent
    console.print_rank_zero(
        render_report(found, root, write_plots=False)
    )  # even if it is read-only
    if path.is_dir():
        (root / "report.md").write_text(render_report(found, root, write_plots), encoding="utf-8")
        print(
            f"wrote {root / 'report.md'}{' and its plots' if write_plots else ''}", file=sys.stderr
        )

    groups = [group for table in found for group in table.groups]
    outdated_count = sum(len(g.runs) for g in groups if not is_current_code(g.config.code_files))
    if outdated_count:
        print(
            f"note: other code than is here now trained {outdated_count} of these runs",
            file=sys.stderr,
        )


def is_current_code(code_files: dict[str, str]) -> bool:
    return all(
        (vitladder.ROOT / name).is_file()
        and source_hash.hash_content((vitladder.ROOT / name).read_bytes()) == digest
        for name, digest in code_files.items()
        if name.endswith(".py")
    )


def run_report(args: argparse.Namespace) -> None:
    root = args.paths[0]
    if len(args.paths) > 1 and (args.update or args.copy_to):
        raise console.FlagError("--update and --copy-to take one directory")
    if args.update:
        texts = {path: update_tables(path.read_text("utf-8"), root) for path in args.update}
        for path, text in texts.items():
            files.write_atomic(path.resolve(), text.encode())
        return
    for path in args.paths:
        if not any(results.find_runs(path)):
            raise console.UserError(f"there are no runs under {path}")
    if len(args.paths) > 1:
        sides = [list(results.find_runs(path)) for path in args.paths]
        if all(len(side) == 1 for side in sides):  # single runs may be seeds of one another
            sides = [[run for side in sides for run in side]]
        console.print_rank_zero(verdict.compare_runs(sides))
        return
    if args.copy_to:
        copy_runs(root, args.copy_to)
    write_report(args.copy_to or root, args.plots)


def main(argv: list[str] | None = None) -> None:
    parser = console.Parser(description="Print tables of the runs under PATH, and save them there.")
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="PATH", help="several are compared")
    add("--no-plots", dest="plots", action="store_false", help="tables only")
    add(
        "--copy-to",
        type=Path,
        metavar="DIR",
        help="pack the logs into DIR/*.jsonl, and report there",
    )
    add("--update", type=Path, nargs="+", metavar="FILE", help="rebuild the marked tables")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the tables hold ± and —
    with console.exit_on_user_error():
        run_report(parser.parse_args(argv))


if __name__ == "__main__":
    main()
