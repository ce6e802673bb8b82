import random
import shutil

import pytest

import report
from conftest import (
    capture_error_message,
    create_image_folder,
    read_config,
    read_result,
    train_tiny_run,
)
from vitladder import files
from vitladder.reporting import (
    verdict,
)


@pytest.mark.parametrize(
    "degrees_of_freedom, t", [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)]
)
def test_students_t_is_that_of_the_tables(degrees_of_freedom, t):
    assert verdict.get_t_critical_value(degrees_of_freedom) == pytest.approx(t, abs=2e-3)


@pytest.mark.parametrize(
    "seeds, shared_luck", [((0, 1, 2), 0), ((0, 1, 2), 2), ((3, 4, 5), 0), ((0, 1, 2, 3, 4), 0)]
)
def test_equal_recipes_are_called_different_one_time_in_twenty(seeds, shared_luck):
    rng, calls = random.Random(0), 0
    for _ in range(4000):
        luck = [rng.gauss(0, shared_luck) for _ in range(6)]
        a, b = ({s: 80 + luck[s] + rng.gauss(0, 1) for s in own} for own in ((0, 1, 2), seeds))
        gain = sum(b.values()) / len(b) - sum(a.values()) / len(a)
        calls += (
            verdict.classify_difference(gain, verdict.compute_ci_half_width(a, b)) != "cannot tell"
        )
    assert 0.04 < calls / 4000 < 0.06


def parse_table(text):
    lines = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return {line[0]: dict(zip(lines[0], line, strict=True)) for line in lines[2:]}


def test_report_compares_any_runs_and_names_them_by_what_differs(tmp_path, capsys):
    original = train_tiny_run(tmp_path / "original")
    config, result = read_config(original), read_result(original)
    edited = dict(code_files=config["code_files"] | {"vit.py": "0"}, code_digest="0")
    for name, changes, scores in [
        ("a", {}, (50, 52, 54)), ("b", dict(lr=0.5), (54, 57, 60)),
        ("c", dict(mix=False), (40, 42, 45)), ("d", edited, (53, 50, 56)),
        ("e", dict(val_size=9, eval_digest="0"), (90, 92, 94)),
        ("f", dict(optimizer="muon", lr=0.012, explicit_flags=["optimizer"]), (99,)),
    ]:  # fmt: skip
        for seed, score in enumerate(scores):
            directory = shutil.copytree(original, tmp_path / name / str(seed))
            files.write_json(directory / "config.json", config | changes | {"seed": seed})
            files.write_json(directory / "result.json", result | {"test_acc": score})
    report.main(list("abcdef"))
    text = capsys.readouterr().out
    rows = parse_table(text)
    assert {name: line["verdict"] for name, line in rows.items()} == {
        "baseline": "",
        "`--lr 0.5`": "better",
        "`--no-mix`": "worse",
        "edited vit.py": "cannot tell",
        "`--val-size 9`": "cannot tell: scored on other images",
        "`--optimizer muon`": "cannot tell",
    }
    assert rows["`--lr 0.5`"]["gain, 95% interval"] == "+5.00 (+2.52 to +7.48)"  # 4.303 / sqrt(3)
    assert rows["baseline"]["held-out loss"] == f"{result['test_loss']:.3f}"
    assert f"parameters: {result['params']:,}" in text
    report.main(["a/0", "b/0", "a/1", "b/1"])
    text = capsys.readouterr().out
    assert len(parse_table(text)) == 2 and "seeds: 2" in text
    assert "no runs under gone" in capture_error_message(report.main, ["a", "gone"], capsys)


def test_a_side_with_a_failed_seed_gets_no_verdict(tmp_path, capsys):
    original = train_tiny_run(tmp_path / "original")
    for name, accuracies in (("before", (50, 51, 52)), ("after", (60, 61.1, 62))):
        for seed, accuracy in enumerate(accuracies):
            directory = shutil.copytree(original, tmp_path / name / str(seed))
            files.write_json(directory / "config.json", read_config(original) | {"seed": seed})
            files.write_json(
                directory / "result.json", read_result(original) | {"test_acc": accuracy}
            )
    report.main(["before", "after"])
    assert "| better |" in capsys.readouterr().out
    (tmp_path / "after/2/result.json").unlink()
    for argv in (["before", "after"], ["after", "before"]):
        report.main(argv)
        text = capsys.readouterr().out
        assert "| cannot tell: a run has failed" in text and "`after/2` is left out" in text


def test_evaluation_sets_are_compared_by_content(tmp_path, capsys):
    create_image_folder(tmp_path / "photos/train", count=22)
    create_image_folder(tmp_path / "photos/val", count=4)
    train_tiny_run("before", "--data photos")
    (tmp_path / "photos").rename("moved")
    train_tiny_run("resized", "--data moved --image-size 16")
    (tmp_path / "moved").rename("photos")
    (tmp_path / "photos/val/red/0.png").unlink()
    train_tiny_run("after", "--data photos")
    capsys.readouterr()
    report.main(["before", "resized", "after"])
    verdicts = [row["verdict"] for row in parse_table(capsys.readouterr().out).values()]
    assert verdicts == ["", "cannot tell", "cannot tell: scored on other images"]
