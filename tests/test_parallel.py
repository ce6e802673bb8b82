"""Two CPU processes on loopback, against one."""

import json
import os
import socket
import sys

import pytest
import torch

from conftest import (
    ROOT,
    has_same_weights,
    make_tiny_argv,
    read_config,
    read_log,
    read_weights,
    run_python,
    train_tiny_run,
)

SCRIPT = """
import contextlib, json, sys
import torch, train
from vitladder.runtime import distributed
torch.nn.functional.relu = torch.nn.functional.silu
get_learning_rate = train.optim.get_learning_rate
with distributed.process_group(torch.device("cpu")):
    distributed.process_group = lambda device: contextlib.nullcontext()  # one serves all the runs
    for argv, stop_at in json.loads(sys.argv[1]):
        def interrupt(step, **kwargs):
            if step + 1 == stop_at:
                raise KeyboardInterrupt
            return get_learning_rate(step, **kwargs)
        train.optim.get_learning_rate = interrupt
        try:
            train.main(argv)
        except SystemExit as stop:
            print(f"rank {distributed.get_rank()} stopped: {stop.code}", flush=True)
"""


def run_torchrun(*argv):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return run_python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1",
        f"--master-port={port}", *argv, env=os.environ | loopback | {"PYTHONPATH": str(ROOT)},
    )  # fmt: skip


@pytest.mark.full_shapes
def test_two_processes_train_and_resume_as_one_does(tmp_path, monkeypatch):
    # A smooth activation on both sides: once rounding tips a ReLU over, two runs drift apart.
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.silu)
    common = "--precision fp32 --val-size 101 --epochs 3"  # 101 images do not split evenly
    cases = {"vit": f"{common} --drop-path 0", "resnet18": f"{common} --image-size 16 --lr 0.01"}
    cases["modern"] = f"{common} --lr 0.001"
    plan = [
        (make_tiny_argv(argv, f"--out {model}", model=model), 0) for model, argv in cases.items()
    ]
    plan += [(make_tiny_argv(common, "--out whole"), 0)]
    plan += [(make_tiny_argv(common, "--out broken"), stop_at) for stop_at in (7, 0)]
    plan += [(make_tiny_argv(common, "--out broken --lr 0.5"), 0)]
    (tmp_path / "script.py").write_text(SCRIPT)
    process = run_torchrun("script.py", json.dumps(plan))
    assert process.returncode == 0, process.stderr

    for model, argv in cases.items():
        one, two = train_tiny_run(tmp_path / f"one-{model}", argv, model=model), tmp_path / model
        assert read_config(two)["processes"] == 2
        for alone, together in zip(read_log(one), read_log(two), strict=True):
            assert together["train_loss"] == pytest.approx(alone["train_loss"], abs=1e-4)
            assert together["val_acc"] == alone["val_acc"]
        for name, tensor in read_weights(one).items():
            # A key's bias has no gradient but rounding noise, which Adam blows up.
            if tensor.is_floating_point() and "qkv.bias" not in name:
                torch.testing.assert_close(read_weights(two)[name], tensor, atol=1e-4, rtol=1e-3)
    assert process.stdout.count("resuming after epoch 1") == 1
    assert has_same_weights(tmp_path / "broken", tmp_path / "whole")
    assert read_log(tmp_path / "broken") == read_log(tmp_path / "whole")
    assert process.stderr.count("--lr was 0.001, now 0.5") == 2  # neither process is left waiting
