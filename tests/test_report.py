import json
import shlex
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import report
import train
from conftest import (
    ROOT,
    capture_error_message,
    has_same_weights,
    read_config,
    read_log,
    read_result,
    resolve_flags,
    train_tiny_run,
)
from tests.test_verdict import parse_table
from vitladder import files, settings
from vitladder.reporting import (
    plots,
    results,
    studies,
)


@pytest.fixture
def copy_run(tmp_path):
    """Copies one real run to anywhere under results/, with another accuracy or config."""
    original = train_tiny_run(tmp_path / "original")

    def copy(name, accuracy, seed=0, **config):
        directory = shutil.copytree(original, tmp_path / "results" / name / f"seed{seed}")
        files.write_json(
            directory / "config.json", read_config(directory) | config | {"seed": seed}
        )
        files.write_json(directory / "result.json", read_result(directory) | {"test_acc": accuracy})
        manifest = ROOT / "results/small" / f"{name.split('/')[0]}.tsv"
        for path in (manifest, ROOT / "results/full" / manifest.name):
            if path.exists():
                shutil.copy(path, tmp_path / "results")
        return directory

    return copy


def run_report(capsys, path="results"):
    """The rows by their title, and the whole text."""
    capsys.readouterr()
    report.main([path, "--no-plots"])
    text = capsys.readouterr().out
    first_table = text[text.index("| run |") :].split("\n\n")[0]
    return parse_table(first_table), text


def test_mean_std_gain_and_missing_rungs(copy_run, capsys):
    for seed, accuracy in enumerate((60, 62, 67)):
        copy_run("ladder/augment", accuracy, seed)
    copy_run("ladder/patch4", 70.5)
    copy_run("ladder/smoothing", 80)
    (copy_run("ladder/warmup", 99) / "result.json").unlink()
    (copy_run("ladder/mix", 99) / "config.json").write_text("{")
    (copy_run("ladder/longer", 99) / "timing.txt").write_text("shared", encoding="utf-16")
    table, text = run_report(capsys)
    assert {title: list(row.values())[1:4] for title, row in table.items()} == {
        "+ crop, flip, RandAugment": ["63.00 ± 3.61", "3", "—"],
        "+ patch 4": ["70.50", "1", "+7.50"],
        "+ label smoothing": ["80.00", "1", "—"],
    }
    [not_run] = [line for line in text.splitlines() if line.startswith("Not run")]
    assert "+ warmup" in not_run and "patch 4" not in not_run
    assert all(f"`{name}/seed0` is left out" in text for name in ("warmup", "mix", "longer"))
    assert text.count(read_config("original")["device_name"]) == 1


@pytest.mark.parametrize(
    "name, value", [("lr", 0.5), ("device_name", "other"), ("code_digest", "0")]
)
def test_unlike_runs_are_not_averaged(name, value, copy_run, capsys):
    copy_run("ladder/mix", 50)
    copy_run("ladder/mix", 70, seed=1, **{name: value})
    table, text = run_report(capsys)
    assert [table[f"+ MixUp or CutMix ({i})"]["accuracy, %"] for i in (1, 2)] == ["50.00", "70.00"]
    assert f"differ in {name}" in text


def test_the_time_of_a_run_that_was_not_alone_is_hidden_or_a_bound(copy_run, capsys):
    (copy_run("ladder/mix", 50) / "timing.txt").write_text("shared\r\n", encoding="utf-8-sig")
    (copy_run("ladder/warmup", 50) / "timing.txt").write_text("upper bound\n")
    table, _ = run_report(capsys)
    assert table["+ MixUp or CutMix"]["time"] == "—" and table["+ warmup"]["time"].startswith("≤ ")


def test_a_gain_across_machines_is_marked(copy_run, capsys):
    copy_run("ladder/mix", 50)
    copy_run("ladder/drop-path", 51, device_name="other")
    assert run_report(capsys)[0]["+ stochastic depth"]["gain"] == "+1.00\\*"


def test_loose_runs_are_grouped_by_their_settings(copy_run, capsys):
    copy_run("a", 50)
    copy_run("b", 52, seed=1)
    copy_run("c", 90, lr=0.5)
    table, _ = run_report(capsys)
    assert [list(row.values())[:3] for row in table.values()] == [
        ["a/seed0", "51.00 ± 1.41", "2"],
        ["c/seed0", "90.00", "1"],
    ]


def test_the_command_of_every_published_run_is_accepted():
    configs = [run.config.settings for run in results.find_runs(ROOT / "results")]
    for command in {settings.format_command(values) for values in configs}:
        resolve_flags(shlex.split(command)[2:])
    assert len(configs) > 100


def test_a_rows_command_trains_that_run(tmp_path, capsys):
    run = train_tiny_run(tmp_path / "run", "--no-mix --warmup 0 --lr 0.0123")
    command = run_report(capsys, "run")[1].split("`python train.py")[1].split("`")[0]
    train.main([*shlex.split(command), "--device", "cpu", "--out", "again"])
    assert has_same_weights(run, tmp_path / "again")


def test_each_plot_shows_its_runs(copy_run, tmp_path, monkeypatch):
    figures, save = {}, Figure.savefig

    def keep(figure, path, **options):
        figures[path.stem] = figure
        save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    for name in (
        "ladder/patch4",
        "lr/1e-3-warmup",
        "stall/16e-3",
        "data/vit-25",
        "modern/mean",
        "presets/fast",
    ):
        directory = copy_run(name, 57.5)
    report.main(["results"])
    assert set(figures) == {
        "ladder",
        "curves",
        "lr",
        "stall",
        "data",
        "modern",
        "compute",
        "presets",
    }

    def curves(name):
        return [list(line.get_ydata()) for axes in figures[name].axes for line in axes.lines]

    for name in ("ladder", "modern"):
        assert [bar.get_width() for bar in figures[name].axes[0].patches] == [57.5]
    assert 77.73 in figures["ladder"].axes[0].lines[-1].get_xdata()  # the reference
    assert [57.5] in curves("data") and [80.8] in curves("data") and [57.5] in curves("compute")
    assert curves("presets") == [[57.5], [92.94], [94.93]]  # beside the article's two models
    for name in ("curves", "lr"):
        for key in ("train_loss", "test_acc"):
            assert [entry[key] for entry in read_log(directory)] in curves(name)
    assert [min(entry["attention_entropy"]) for entry in read_log(directory)] in curves("lr")
    for name in figures:
        assert f"({name}.png)" in (tmp_path / "results/report.md").read_text(encoding="utf-8")
        with Image.open(tmp_path / f"results/{name}.png") as plot:
            red, _, blue = np.asarray(plot.convert("RGB"), int).T
            assert (abs(red - blue) > 50).sum() > 20  # something in color


def test_tables_need_no_matplotlib(copy_run, monkeypatch, capsys):
    copy_run("ladder/mix", 50)
    monkeypatch.setitem(report.sys.modules, "matplotlib", None)
    report.main(["results"])
    out, err = capsys.readouterr()
    assert "50.00" in out and "need matplotlib" in err


def test_logs_are_copied_without_weights_and_replace_nothing(copy_run, tmp_path, capsys):
    directory = copy_run("ladder/mix", 50)
    report.main(["results", "--copy-to", "copy", "--no-plots"])
    assert not list(tmp_path.glob("copy/**/*.pt"))
    assert str(tmp_path) not in (tmp_path / "copy/ladder.jsonl").read_text()
    assert run_report(capsys, "copy") == run_report(capsys)
    assert run_report(capsys, "copy/ladder.jsonl")[0] == run_report(capsys)[0]
    [line] = map(json.loads, (tmp_path / "copy/ladder.jsonl").read_text().splitlines())
    assert line["result"] == read_result(directory) and len(line["log"]) == 2
    assert line["git_commit"] == read_config(directory)["git_commit"]
    with open(tmp_path / "copy/ladder.jsonl", "a") as file:
        file.write('{"name": "truncated')
    assert "line 2" in run_report(capsys, "copy")[1] and "50.00" in run_report(capsys, "copy")[1]
    assert "repair" in capture_error_message(report.main, ["results", "--copy-to", "copy"], capsys)
    (tmp_path / "copy/ladder.jsonl").write_text(json.dumps(line))
    files.write_json(directory / "result.json", read_result(directory) | {"test_acc": 60})
    assert "another run" in capture_error_message(
        report.main, ["results", "--copy-to", "copy"], capsys
    )


def test_it_says_when_the_code_has_changed_since(copy_run, capsys):
    copy_run("ladder/mix", 50)
    report.main(["results", "--no-plots"])
    assert "other code" not in capsys.readouterr().err
    copy_run("ladder/warmup", 50, code_files={"vit.py": "0"})
    report.main(["results", "--no-plots"])
    assert "other code than is here now trained 1 of" in capsys.readouterr().err


def test_update_from_the_wrong_directory_changes_nothing(copy_run, capsys, tmp_path):
    copy_run("ladder/mix", 50)
    page = tmp_path / "page.md"
    page.write_text("<!-- figures of ladder -->\n<!-- end -->")
    report.main(["results", "--update", "page.md"])
    text = page.read_text(encoding="utf-8")
    assert "no finished run" in capture_error_message(
        report.main, ["original", "--update", page], capsys
    )
    assert page.read_text(encoding="utf-8") == text and "50.00" in text


def test_foreign_runs_odd_names_and_links_are_reported(copy_run, tmp_path, capsys):
    copy_run("fork", 51, model="mixer", optimizer="lion", token_mixing=[1, 2])
    copy_run("$a^{ and _$", 52, lr=0.3)
    with open(copy_run("chatty", 53, lr=0.4) / "log.jsonl", "a") as file:
        file.write('{"note": "saved"}\n[1]\nplain text\n\n')
    files.write_json(copy_run("broken", 54) / "result.json", {"top1": 54})
    (tmp_path / "results/linked").symlink_to(copy_run("../elsewhere", 55, lr=0.5))
    (tmp_path / "results/loop").symlink_to(tmp_path / "results")
    report.main(["results"])
    table, text = run_report(capsys)
    assert [table[name]["accuracy, %"] for name in ("fork/seed0", "chatty/seed0", "linked")] == [
        "51.00",
        "53.00",
        "55.00",
    ]
    assert "52.00" in text and "`broken/seed0` is left out" in text and "loop" not in text


def test_no_runs_is_an_error(capsys):
    assert "no runs" in capture_error_message(report.main, ["."], capsys)


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_docs_tables_are_those_of_the_committed_logs(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert report.update_tables(text, ROOT) == text, f"run: python report.py . --update {page}"
    tampered = text.replace("| accuracy, % |", "| score |", 1)
    assert report.update_tables(tampered, ROOT) == text != tampered


@pytest.mark.parametrize("lone", [0, 2])
def test_a_rung_of_several_rows_is_plotted_by_the_one_with_most_seeds(copy_run, tmp_path, lone):
    for seed in range(3):
        copy_run("presets/fast", 90 if seed == lone else 60, seed, device_name=str(seed == lone))
    (table,) = studies.load_tables(tmp_path / "results")
    assert [
        list(line.get_ydata()) for line in plots.plot_accuracy_vs_flops(table.groups).axes[0].lines
    ] == [[60]]
