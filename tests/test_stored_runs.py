"""Runs that earlier releases wrote must open in every later release.

fixtures/freeze_runs.py made the archives: formats 1, 2 and 3 with beff13c, b7d5220 and c89ddc7.
"""

import json
import subprocess
from pathlib import Path

import pytest
import torch

import classifier
import predict
import report
import train
from conftest import ROOT

CASES = ["vit", "resnet18", "crossvit", "modern", "custom"]
pytestmark = pytest.mark.full_shapes


@pytest.fixture(autouse=True, params=[1, 2, 3])
def format_version(request):
    archive = ROOT / f"tests/fixtures/format{request.param}.tar.xz"
    subprocess.run(["tar", "xf", archive], check=True)
    return request.param


def assert_same_weights(actual_run, expected_run, tolerance=5e-4):
    """Within the rounding of another CPU. A key's bias gets only rounding noise as its gradient."""
    actual = classifier.load(actual_run).state_dict()
    for name, expected in classifier.load(expected_run).named_parameters():
        if "qkv.bias" not in name:
            torch.testing.assert_close(actual[name], expected, atol=tolerance, rtol=1e-3, msg=name)


@pytest.mark.parametrize("case", CASES)
def test_a_finished_run_predicts_what_it_predicted(case):
    model = classifier.load(f"{case}/finished")
    for line in Path(case, "predictions.jsonl").read_text().splitlines():
        prediction = json.loads(line)
        [probabilities] = model.predict([prediction["path"]])
        for expected in prediction["top"]:
            actual = probabilities[model.classes.index(expected["label"])].item()
            assert actual == pytest.approx(expected["probability"], abs=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_finished_run_is_scored_reported_and_fine_tuned(case, capsys):
    run = f"{case}/finished"
    accuracy = json.loads(Path(run, "result.json").read_text())["test_acc"]
    predict.main([run, "--held-out", "--data-dir=photos"])
    assert f"accuracy {accuracy:.2f}% " in capsys.readouterr().out
    report.main([run, "--no-plots"])
    assert f"| {accuracy:.2f} |" in capsys.readouterr().out
    train.main(["--init", run, "--data=photos", "--epochs=1", "--out=child", "--device=cpu"])
    assert classifier.load("child").classes == ["green", "red"]


@pytest.mark.parametrize("case", CASES)
def test_an_unfinished_run_resumes_to_the_weights_of_its_release(case, format_version):
    data = ["--data=photos"] if case == "custom" else []
    train.main(["--resume", f"{case}/unfinished", *data])
    # On AVX2, beff13c computed wrong gradients for the shortcuts of so narrow a ResNet.
    tolerance = 0.05 if (case, format_version) == ("resnet18", 1) else 5e-4
    assert_same_weights(f"{case}/unfinished", f"{case}/finished", tolerance)


def test_an_interrupted_overwrite_resumes():
    train.main(["--resume", "overwritten"])
    assert_same_weights("overwritten", "vit/finished")
