"""Machines that are not at hand, as mocks."""

import errno
import io
import os
import sys
import sysconfig
from unittest.mock import Mock

import pytest
import torch
from torch._inductor import config

import train
from conftest import (
    capture_error_message,
    create_trainer,
    make_tiny_argv,
    read_log,
    resolve_flags,
    train_tiny_run,
)
from vitladder import files
from vitladder.runtime import compiler, devices


@pytest.mark.parametrize("model", ["resnet18", "modern"])
def test_on_a_mac_batch_norm_never_gets_channels_last(model, monkeypatch):
    argv = make_tiny_argv("--image-size 16 --width 8", model=model)

    def layouts(device):
        network, seen = create_trainer(argv).model.network, []
        monkeypatch.setattr(network, "to", lambda device: network)
        for layer in devices.move_to_device(network, torch.device(device)).modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.register_forward_hook(lambda _, x, y: seen.append(x[0].is_contiguous()))
        network(torch.randn(2, 3, 16, 16))
        return set(seen)

    assert layouts("mps") == {True} and layouts("cpu") == {False}


def test_a_gpu_that_torch_has_no_kernels_for_is_named(monkeypatch, capsys):
    argv = "CUDA error: no kernel image is available for execution on the device\nMore advice"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(argv)))
    message = capture_error_message(train.main, [], capsys)
    assert "no kernel image" in message and "--device cpu" in message


@pytest.mark.parametrize("capability, compiled", [((7, 5), False), ((8, 0), True)])
def test_a_t4_is_not_compiled_for(capability, compiled, monkeypatch):
    monkeypatch.setattr(compiler, "can_compile", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    runtime = compiler.resolve_runtime(
        resolve_flags(["--precision", "fp16"]), [], torch.device("cuda"), 1
    )
    assert runtime.compile == runtime.cuda_graphs == compiled


@pytest.mark.parametrize(
    "argv, system, has_compiler, compiled",
    [
        ("--model modern --epochs 200", "linux", True, True),
        ("--model crossvit --epochs 1000 --precision bf16", "linux", True, True),
        ("--model crossvit --epochs 1000 --precision fp32", "linux", True, False),
        ("--model modern --epochs 100 --no-rope", "linux", True, True),
        ("--model modern --epochs 100 --no-rope --no-qk-norm", "linux", True, False),
        ("--model modern --epochs 1", "linux", True, False),
        ("--model modern --epochs 200 --no-compile", "linux", True, False),
        ("--model modern --epochs 200", "darwin", True, False),
        ("--model modern --epochs 200", "linux", False, False),
        ("--model resnet18 --epochs 1000", "linux", True, False),
    ],
)
def test_a_cpu_compiles_only_what_repays_it(argv, system, has_compiler, compiled, monkeypatch):
    monkeypatch.setattr(compiler, "sys", Mock(platform=system))
    monkeypatch.setattr(compiler, "can_compile", lambda device: has_compiler)
    argv += " --data shapes --train-size 20 --epoch-size 50000 --width 16 --device cpu"
    trainer = create_trainer(argv.split())
    assert trainer.runtime.compile is trainer.run.config.settings["compile"] is compiled


def test_only_the_compiler_that_inductor_uses_counts(monkeypatch):
    with config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert not compiler.can_compile(torch.device("cpu"))


@pytest.mark.parametrize(
    "scheme, expected", [(None, True), ("posix_prefix", True), ("none", False)]
)
def test_headers_are_found_where_inductor_finds_them(scheme, expected, tmp_path, monkeypatch):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(compiler, "get_cpp_compiler", Mock())
    monkeypatch.setattr(
        sysconfig, "get_path", lambda _, s=None: tmp_path if s == scheme else "absent"
    )
    assert compiler.can_compile(torch.device("cpu")) == expected


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_disk_without_locks_trains_and_is_not_left_locked(code, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    killed = files.lock_directory(tmp_path / "run")
    with killed:
        assert len(read_log(train_tiny_run(tmp_path / "run"))) == 2


def test_a_file_that_a_scanner_holds_is_replaced_later(tmp_path, monkeypatch):
    replace, refusals = os.replace, [PermissionError()] * 2

    def held(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", held)
    files.write_atomic(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new" and not refusals


def test_a_console_that_cannot_spell_a_path(tmp_path, monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", screen)
    train_tiny_run(tmp_path / "猫")
    assert b"\\u732b" in screen.buffer.getvalue()


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_memory_limit_is_seen(name, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "CGROUP_DIRECTORY", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("123456\n")
    assert devices.get_available_bytes(torch.device("cpu")) == 123456
