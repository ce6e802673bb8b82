"""The benchmark's arithmetic and fairness. Speed itself is never tested."""

import pytest
import torch

from benchmarks import baselines, ours, sections, timing
from benchmarks.timing import BenchmarkCase
from benchmarks.workload import EXIT_STACK, Workload
from conftest import resolve_flags
from test_models import build_network, count_parameters

CPU = torch.device("cpu")


def test_medians_ratios_and_shares():
    text = timing.format_cases([
        BenchmarkCase("ours", "step", None, 10**9, [90, 100, 130], 2000),
        BenchmarkCase("baseline", "step", None, 10**9, [45, 50, 20], 3000),
        BenchmarkCase("whole", "end to end", None, 10**9, [81, 90, 117], 2000),
        BenchmarkCase("broken", "step", None, error="no compiler"),
        BenchmarkCase("limit", "matmul", None, 0, [200e9] * 3),
    ])  # fmt: skip
    assert "| ours | 100.0 | ±20% | 1.00 | 2.0 GB | 50% |" in text
    assert "| baseline | 45.0 | ±33% | 2.00 | 3.0 GB | 22% |" in text
    assert "broken failed: no compiler" in text and "10% of our epoch" in text


@pytest.mark.parametrize("model", ["vit", "vit8", "small", "resnet", "crossvit"])
def test_a_baseline_has_as_many_parameters_as_we_do(model):
    values = resolve_flags(sections.MODELS[model][1].split())
    with torch.device("meta"):
        assert count_parameters(build_network(values)) == count_parameters(
            baselines.build_network(model)
        )


def test_both_predictors_classify_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    workload = Workload(CPU, batch_size=2, steps=2, image_size=16)
    with EXIT_STACK:
        assert ours.setup_prediction(workload, sections.MODELS["small"][1]).run_round() == 4
        assert baselines.setup_prediction(workload, "small").run_round() == 4


def test_end_to_end_rounds_do_the_same_work(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    workload = Workload(CPU, batch_size=5, steps=2, end_to_end=True)
    with EXIT_STACK:
        our_case = ours.setup_training(workload, "--model resnet18")
        baseline = baselines.setup_training(workload, "resnet", tuned=False)
        assert our_case.run_round() == baseline.run_round() == 10
        [log] = tmp_path.glob("*/log.jsonl")
        assert len(log.read_text().splitlines()) == 1
    assert our_case.flops_per_image == baseline.flops_per_image == pytest.approx(3.33e9, rel=0.01)
