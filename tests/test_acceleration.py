"""What a CPU can verify of compilation, CUDA graphs and the attention kernel."""

import contextlib
import importlib.util
import os
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train
import vit
from conftest import (
    ROOT,
    TINY_MODELS,
    create_trainer,
    has_same_weights,
    make_tiny_argv,
    read_config,
    read_log,
    read_result,
    read_weights,
    run_python,
    train_tiny_run,
    train_until_interrupt,
)
from tests.graph_cases import PYTHON_STATE_EDITS, assert_trained_eagerly, wrap_train_step
from vitladder.runtime import compiler, devices
from vitladder.training.optimizers import OPTIMIZERS


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    "check",
    [
        "check_in_the_models",
        pytest.param("check_every_size", marks=pytest.mark.slow),
        pytest.param("check_shared_memory", marks=pytest.mark.slow),
    ],
)
def test_the_attention_kernel(check):
    variables = {
        "TRITON_INTERPRET": str(int(check != "check_shared_memory")),
        "PYTHONPATH": str(ROOT),
    }
    process = run_python(ROOT / "tests/kernel_checks.py", check, env=os.environ | variables)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", ["resnet18", "modern"])
def test_a_tensor_learning_rate_equals_a_float(model, optimizer):
    states = []
    for convert in (float, torch.tensor):
        trainer = create_trainer(
            make_tiny_argv("--precision fp32 --optimizer", optimizer, model=model)
        )
        train_step, _ = trainer.build_step()
        for lr, batch in zip((2**-8, 2**-6), trainer.iterate_batches(), strict=False):
            train_step(*batch, convert(lr))
        states.append({k: v for k, v in trainer.model.state_dict().items() if "qkv.bias" not in k})
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


class FakeCUDAGraph(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: a replay runs the same operations on the same tensors."""

    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "Python read a value"
        result = op(*args, **kwargs or {})
        if op.namespace == "aten":
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        FakeCUDAGraph.replay_count += 1
        for op, args, kwargs, captured in self.calls:
            outputs = tree_leaves(op(*args, **kwargs))
            for old, new in zip(tree_leaves(captured), outputs, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def override_runtime(monkeypatch, **choices):
    """As if they were this machine's defaults."""
    resolve_runtime = compiler.resolve_runtime
    monkeypatch.setattr(
        compiler, "resolve_runtime", lambda *args: replace(resolve_runtime(*args), **choices)
    )


def enable_fake_cuda(monkeypatch):
    """Returns the mock of torch.cuda.graph, which counts the captures."""
    capture = Mock(side_effect=lambda graph, **_: graph)
    override_runtime(monkeypatch, cuda_graphs=True)
    monkeypatch.setattr(FakeCUDAGraph, "replay_count", 0)
    for name in ("Stream", "current_stream", "set_sync_debug_mode", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCUDAGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    return capture


@pytest.mark.parametrize("model", TINY_MODELS)
def test_a_replayed_run_that_is_resumed_equals_an_eager_one(model, monkeypatch):
    flags = "--precision fp32 --lr 0.002 --epochs 4"
    eager_run, capture = train_tiny_run("eager", flags, model=model), enable_fake_cuda(monkeypatch)
    run = train_tiny_run(train_until_interrupt("run", flags, model=model), flags, model=model)
    assert not read_config(run)["changes"]
    assert capture.call_count == 2 * (2 if model == "resnet18" else 3)
    assert FakeCUDAGraph.replay_count > 25
    for actual, expected in zip(read_log(run), read_log(eager_run), strict=True):
        for key in expected.keys() - {"seconds"}:
            assert actual[key] == pytest.approx(expected[key], abs=2e-3), key
    for name, expected in read_weights(eager_run).items():
        if "qkv.bias" not in name:
            torch.testing.assert_close(read_weights(run)[name], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("apply_edit", PYTHON_STATE_EDITS)
def test_python_state_in_the_step_trains_as_it_does_eagerly(apply_edit, monkeypatch):
    apply_edit(monkeypatch)
    eager_run = train_tiny_run("eager", "--precision fp32 --epochs 5")
    enable_fake_cuda(monkeypatch)
    assert_trained_eagerly(train_tiny_run("run", "--precision fp32 --epochs 5"), eager_run)


def test_a_step_that_prints_keeps_printing(monkeypatch, capsys):
    wrap_train_step(monkeypatch, lambda step, *_: lambda *args: print("my step") or step(*args))
    enable_fake_cuda(monkeypatch)
    train_tiny_run("run", "--precision fp32")
    assert capsys.readouterr().out.count("my step") == 8


def test_a_replay_that_computes_something_else_is_not_used(monkeypatch):
    eager_run = train_tiny_run("eager", "--precision fp32")
    enable_fake_cuda(monkeypatch)
    monkeypatch.setattr(FakeCUDAGraph, "replay", lambda self: None)
    assert_trained_eagerly(train_tiny_run("run", "--precision fp32"), eager_run)


def test_tensors_outside_the_train_state_are_updated_once_a_step(monkeypatch):
    counter = torch.zeros(())
    wrap_train_step(monkeypatch, lambda step, *_: lambda *args: step(*args) + 0 * counter.add_(1))
    enable_fake_cuda(monkeypatch)
    assert not read_config(train_tiny_run("run", "--precision fp32"))["changes"]
    assert counter == 8


def test_fp16_takes_the_eager_step(monkeypatch):
    capture = enable_fake_cuda(monkeypatch)
    assert len(read_log(train_tiny_run("run", "--precision fp16"))) == 2 and not capture.called


def replace_backend(monkeypatch, backend):
    real_compile = torch.compile
    monkeypatch.setattr(compiler, "can_compile", lambda device: True)
    monkeypatch.setattr(
        torch, "compile", lambda f, **kwargs: real_compile(f, backend=backend, **kwargs)
    )


@pytest.fixture
def compiled_graphs(monkeypatch):
    graphs = []
    replace_backend(monkeypatch, lambda graph, inputs: graphs.append(graph.code) or graph.forward)
    return graphs


@pytest.mark.parametrize("model", TINY_MODELS)
def test_a_compiled_run_has_one_graph_to_train_and_one_to_evaluate(model, compiled_graphs):
    run = train_tiny_run("run", "--compile --precision fp32 --epochs 3", model=model)
    # A CPU compiles the modern ViT's two shapes of block, each in two parts around its convolution.
    part_count = 4 if model == "modern" else 1
    assert len(compiled_graphs) == 2 * part_count and read_result(run)["compile_seconds"] > 0
    assert model != "modern" or not any("conv2d" in code for code in compiled_graphs)
    eager_run = train_tiny_run("eager", "--precision fp32 --epochs 3", model=model)
    assert has_same_weights(run, eager_run)  # so the warm-up changed nothing
    assert read_log(run) == read_log(eager_run)


def test_runs_that_differ_in_numbers_compile_the_same_graphs(compiled_graphs):
    train_tiny_run("first", "--compile")
    train_tiny_run("second", "--compile --seed 1 --lr 0.02 --label-smoothing 0 --weight-decay 0")
    assert len(compiled_graphs) == 4 and compiled_graphs[:2] == compiled_graphs[2:]


def test_a_compiled_step_is_captured(monkeypatch, compiled_graphs):
    capture = enable_fake_cuda(monkeypatch)
    monkeypatch.setattr(
        torch.cuda, "graph", Mock(side_effect=MemoryError)
    )  # no tracing under a mode
    run = train_tiny_run("run", "--compile --precision fp32")
    assert all("MemoryError" in change for change in read_config(run)["changes"])
    assert torch.cuda.graph.call_count == 3 and not capture.called


@pytest.mark.parametrize("model", ["vit", "modern"])
def test_only_an_explicit_compilation_may_not_fail(model, monkeypatch):
    eager_run = train_tiny_run("eager", model=model)
    replace_backend(
        monkeypatch, Mock(side_effect=RuntimeError("PassManager::run failed"), __name__="x")
    )
    with pytest.raises(RuntimeError, match="PassManager"):
        train_tiny_run("explicit", "--compile", model=model)
    override_runtime(monkeypatch, compile=True)
    run = train_tiny_run("default", model=model)
    assert has_same_weights(eager_run, run) and "torch.compile" in read_config(run)["changes"][0]
    with pytest.raises(RuntimeError, match="PassManager"):  # the fallback ended with its run
        torch.compile(torch.sin)(torch.ones(1))


@pytest.mark.slow
def test_a_really_compiled_run_resumes_exactly_and_agrees_with_the_eager_one(monkeypatch):
    if not compiler.can_compile(torch.device("cpu")):
        pytest.skip("there is no C++ compiler")
    monkeypatch.setitem(compiler.COMPILE_THRESHOLDS, "modern", 0)
    flags = "--precision fp32 --no-merge --whiten --slim --alternate --calm 0.25 --epochs 4"
    whole_run = train_tiny_run("whole", flags, model="modern")
    run = train_until_interrupt("run", flags, model="modern")
    train.main(["--resume", "run"])
    assert has_same_weights(run, whole_run) and not read_config(run)["changes"]
    assert read_config(run)["compile"] == (sys.platform == "linux")
    eager_run = train_tiny_run("eager", flags, "--no-compile", model="modern")
    assert read_result(run)["test_loss"] == pytest.approx(
        read_result(eager_run)["test_loss"], abs=1e-3
    )


class EditedSoftmax(torch.nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.call_count = edit, 0

    def forward(self, scores):
        self.call_count += 1
        return self.edit(self, scores).softmax(-1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda _, scores: scores.clamp(-1e4, 1e4),  # no test input reaches it
        lambda _, scores: scores * 1.0,  # a temperature that the loop will change
        lambda self, scores: torch.dropout(scores, 0.1, True) if self.training else scores,
        lambda _, scores: scores[..., [1, 0, *range(2, scores.shape[-1])]],  # no further arithmetic
    ],
)
def test_an_edited_attention_runs_where_a_fused_kernel_would(edit, monkeypatch):
    assert read_config(train_tiny_run("plain"))["attention_kernels"] == ["pytorch"] * 2
    monkeypatch.setattr(vit, "is_sdpa_faster", lambda q: True)  # as on a GPU
    monkeypatch.setattr(torch.nn, "Softmax", lambda dim: EditedSoftmax(edit))
    trainer = create_trainer(make_tiny_argv("--out run"))
    trainer.build_step()[0](*next(trainer.iterate_batches()), 1e-3)
    assert [block.attn.softmax.call_count for block in trainer.model.network.blocks] == [1, 1]
    assert read_config("run")["attention_kernels"] == ["formula"] * 2


@pytest.mark.parametrize(
    "flags", ["", "--no-rope", "--no-qk-norm --slim", "--no-rope --no-qk-norm"]
)
def test_the_modern_vit_counts_as_unedited(flags):
    config = create_trainer(make_tiny_argv(flags, model="modern")).run.config
    assert config.attention_kernels == ["pytorch"] * 2


def test_cuda_prefers_the_efficient_attention_and_never_takes_cudnns():
    with devices.select_sdpa_backends(torch.device("cuda")):
        assert torch._C._get_sdp_priority_order()[0] == int(devices.SDPBackend.EFFICIENT_ATTENTION)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
