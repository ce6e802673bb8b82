import errno
import json
import os
import shlex
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest

import train
import vitladder
from conftest import (
    ROOT,
    TINY_MODELS,
    append_text,
    capture_error_message,
    copy_source_tree,
    create_image_folder,
    create_trainer,
    has_same_weights,
    make_tiny_argv,
    read_config,
    read_files,
    read_log,
    run_python,
    train_tiny_run,
    train_until_interrupt,
)
from vitladder import files
from vitladder.data import shapes
from vitladder.reporting import (
    studies,
)
from vitladder.runs import checkpoint
from vitladder.training import metrics


def assert_equals_uninterrupted_run(directory, model="vit"):
    whole = train_tiny_run(directory.with_name("whole"), "--epochs 4", model=model)
    assert has_same_weights(directory, whole) and read_log(directory) == read_log(whole)


@pytest.mark.parametrize("model", TINY_MODELS)
def test_ctrl_c_loses_only_the_epoch_under_way(model, tmp_path, monkeypatch, capsys):
    directory = train_until_interrupt(tmp_path / "run", model=model)
    train_tiny_run(directory, "--epochs 4", model=model)
    assert "resuming after epoch 2" in capsys.readouterr().out
    assert_equals_uninterrupted_run(directory, model)


@pytest.mark.parametrize("name, kept", [("SIGTERM", 2), ("SIGHUP", 2), ("SIGKILL", 1)])
def test_a_killed_process_ends_on_the_same_bits(name, kept, tmp_path, capsys):
    script = f"""
import os, signal, train
from vitladder.data import shapes
from vitladder.runs import checkpoint
shapes.TRAIN_SIZE, shapes.TEST_SIZE = {shapes.TRAIN_SIZE}, {shapes.TEST_SIZE}
signal.signal(signal.SIGHUP, signal.SIG_DFL)
get_learning_rate = train.optim.get_learning_rate
def kill_at_step_nine(step, **kwargs):
    checkpoint.CHECKPOINT_INTERVAL_SECONDS = 0 if step < 4 else 1e9  # only epoch 1 goes to disk
    if step == 9:
        os.kill(os.getpid(), signal.{name})
    return get_learning_rate(step, **kwargs)
train.optim.get_learning_rate = kill_at_step_nine
train.main()
"""
    directory = tmp_path / "run"
    process = run_python("-c", script, *make_tiny_argv("--epochs 4 --out", directory), cwd=ROOT)
    assert process.returncode in (130, -signal.SIGKILL) and not process.stderr
    assert len(read_log(directory)) == 2
    with open(directory / "log.jsonl", "a") as file:
        file.write('{"epoch": 3, "lr')
    train_tiny_run(directory, "--epochs 4")
    assert f"resuming after epoch {kept}" in capsys.readouterr().out
    assert_equals_uninterrupted_run(directory)


@pytest.mark.parametrize("first_failure", range(8))
def test_a_disk_that_fills_at_any_write(first_failure, tmp_path, monkeypatch, capsys):
    writes = iter(range(99))

    def fsync(_):
        if next(writes) >= first_failure:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        patch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
        assert "No space left" in capture_error_message(
            train.main, make_tiny_argv("--epochs 4 --out run"), capsys
        )
    assert not list(tmp_path.glob("run/*.partial")) and not (tmp_path / "run/result.json").exists()
    assert_equals_uninterrupted_run(train_tiny_run(tmp_path / "run", "--epochs 4"))


def test_a_checkpoint_is_written_once_a_minute(tmp_path, monkeypatch):
    now, written_epochs = [0.0], []
    monkeypatch.setattr(checkpoint.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(
        checkpoint, "save_tensors", lambda _, state: written_epochs.append(state["epoch"])
    )
    writer = checkpoint.CheckpointWriter(tmp_path / "checkpoint.pt")
    for epoch in range(1, 200):
        now[0] += 1
        writer.update({"epoch": epoch})
    assert written_epochs == [60, 120, 180]


def test_resume_needs_no_other_flag(tmp_path, monkeypatch, capsys):
    directory = train_until_interrupt(tmp_path / "run")
    assert "--lr" in capture_error_message(
        train.main, ["--resume", directory, "--lr", "0.5"], capsys
    )
    train.main(["--resume", str(directory)])
    assert_equals_uninterrupted_run(directory)


def test_a_fine_tuning_resumes_after_its_source_is_gone(tmp_path, monkeypatch):
    source = train_tiny_run(tmp_path / "source", "--train-size 20")
    whole = train_tiny_run(tmp_path / "whole", "--epochs 4 --init", source)
    directory = train_until_interrupt(tmp_path / "run", "--init", source)
    shutil.rmtree(source)
    train.main(["--resume", str(directory)])
    assert has_same_weights(directory, whole)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the code, which is hashed in place of the real one."""
    copy = copy_source_tree(tmp_path / "source")
    monkeypatch.setattr(vitladder, "ROOT", copy)
    monkeypatch.setattr(vitladder, "PACKAGE_DIRECTORY", copy / "vitladder")
    monkeypatch.setattr(train, "__file__", str(copy / "train.py"))
    return copy


def test_other_settings_or_code_get_a_fresh_directory(source, tmp_path, capsys):
    def directories_after(*flags):
        train.main(make_tiny_argv(*flags))
        return len(list((tmp_path / "runs").iterdir()))

    assert directories_after() == 1
    append_text(source / "report.py", "NOT_TRAINING = 1\n")
    (source / "vit.py").write_bytes((source / "vit.py").read_bytes().replace(b"\n", b"\r\n"))
    assert directories_after("--lr 0.001 --data-dir elsewhere") == 1
    assert "finished already" in capsys.readouterr().out
    assert directories_after("--lr 0.002") == 2
    (source / "my_idea.py").write_text("A = 1\n")
    append_text(source / "vit.py", "from my_idea import A\n")
    assert directories_after() == 3
    append_text(source / "my_idea.py", "A = 2\n")
    assert directories_after() == 4


@pytest.mark.parametrize(
    "name, is_hashed",
    [
        ("train.py", True), ("vit.py", True), ("augment.py", True), ("short_attention.py", True),
        ("vitladder/data/cifar.py", True), ("vitladder/training/metrics.py", True),
        ("resnet.py", False), ("report.py", False), ("vitladder/reporting/plots.py", False),
    ],
)  # fmt: skip
def test_every_file_that_a_run_imports_is_hashed(name, is_hashed, source):
    before = create_trainer(make_tiny_argv()).run.config.code_digest
    append_text(source / name, "def looked_up_by_name():\n    return 1\n")
    assert (create_trainer(make_tiny_argv()).run.config.code_digest != before) == is_hashed


def test_after_an_edit_the_unfinished_run_is_pointed_out(source, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "compute_costs", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(SystemExit):
            train.main(make_tiny_argv())
    [first] = Path("runs").iterdir()
    append_text(source / "vit.py", "EDIT = 1\n")
    train.main(make_tiny_argv())
    assert f"--resume {first}" in capsys.readouterr().out and len(os.listdir("runs")) == 2


def test_keep_old_moves_another_run_aside_and_brings_it_back(source, tmp_path):
    directory = train_tiny_run(tmp_path / "ladder/mix/seed0", "--keep-old")
    (directory / ".notes").write_text("mine")
    first, text = read_files(directory), (source / "vit.py").read_text()
    append_text(source / "vit.py", "EDIT = 1\n")
    train_tiny_run(directory, "--keep-old")
    [aside] = directory.parent.glob("seed0-*")
    assert read_files(aside) == first != read_files(directory)
    [table] = studies.load_tables(tmp_path / "ladder")
    assert [len(group.runs) for group in table.groups] == [1, 1]
    (source / "vit.py").write_text(text)
    assert (
        read_files(train_tiny_run(directory, "--keep-old")) == first
        and (directory / ".notes").exists()
    )


def test_overwrite_keeps_the_old_run_until_the_new_one_is_finished(tmp_path, monkeypatch, capsys):
    directory = train_tiny_run(tmp_path / "run")
    before = read_files(directory)
    with monkeypatch.context() as patch:
        patch.setattr(train.optim, "get_learning_rate", lambda *_, **__: float("inf"))
        assert "not finite" in capture_error_message(
            train.main, make_tiny_argv("--lr 9 --overwrite --out run"), capsys
        )
    train_until_interrupt(directory, "--overwrite")
    [backup] = tmp_path.glob("run-*")
    assert read_files(backup) == before
    train_tiny_run(directory, "--epochs 4 --overwrite")
    assert "resuming after epoch 2" in capsys.readouterr().out
    assert_equals_uninterrupted_run(directory)
    after = read_files(directory)
    assert read_files(train_tiny_run(directory, "--epochs 4 --overwrite")) == after
    assert "finished already" in capsys.readouterr().out and not backup.exists()


def test_overwrite_starts_an_ordinary_run_again_and_can_be_resumed(tmp_path, monkeypatch):
    directory = train_tiny_run(tmp_path / "run", "--epochs 4")
    (directory / "model.pt").write_text("corrupted")
    train_until_interrupt(directory, "--overwrite")
    train.main(["--resume", str(directory)])
    assert_equals_uninterrupted_run(directory)


@pytest.mark.parametrize("name", ["config.json", "log.jsonl", "model.pt", "result.json"])
@pytest.mark.parametrize("is_in_backup", [True, False])
def test_an_overwrite_that_fails_at_any_write_loses_nothing(
    name, is_in_backup, tmp_path, monkeypatch, capsys
):
    directory, write_atomic = train_tiny_run(tmp_path / "run"), files.write_atomic
    before = read_files(directory)

    def fail_on_file(path, content):
        if path.name == name and (path.parent.name != "run") == is_in_backup:
            raise OSError(errno.ENOSPC, "full")
        write_atomic(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomic", fail_on_file)
        capture_error_message(
            train.main, make_tiny_argv("--epochs 4 --overwrite --out run"), capsys
        )
    assert before in [read_files(path) for path in tmp_path.glob("run*")]
    assert_equals_uninterrupted_run(train_tiny_run(directory, "--epochs 4 --overwrite"))


@pytest.mark.parametrize("length", [0, 7, 300])
def test_overwrite_replaces_a_run_whose_config_is_truncated(length, tmp_path, capsys):
    directory = train_tiny_run(tmp_path / "run")
    os.truncate(directory / "config.json", length)
    assert "--overwrite" in capture_error_message(train.main, make_tiny_argv("--out run"), capsys)
    assert_equals_uninterrupted_run(train_tiny_run(directory, "--epochs 4 --overwrite"))
    assert not list(tmp_path.glob("run-*"))


def test_a_finished_run_without_its_model_is_an_error_that_gives_the_command(tmp_path, capsys):
    directory = train_tiny_run(tmp_path / "run", "--epochs 4")
    (directory / "model.pt").unlink()
    message = capture_error_message(train.main, ["--resume", "run"], capsys)
    train.main([*shlex.split(message.split("python train.py")[1]), "--device=cpu"])
    assert_equals_uninterrupted_run(directory)


def test_a_run_resumes_after_its_images_have_moved(tmp_path, monkeypatch, capsys):
    photos = create_image_folder(tmp_path / "photos", count=30)
    whole = train_tiny_run(tmp_path / "whole", "--epochs 4 --data", photos)
    directories = [train_until_interrupt(tmp_path / name, "--data", photos) for name in "ab"]
    moved = photos.rename(tmp_path / "moved")
    assert "add --data" in capture_error_message(train.main, ["--resume", "a"], capsys)
    train.main(["--resume", "a", "--data", "moved"])
    train_tiny_run(directories[1], "--epochs 4 --data", moved)
    assert capsys.readouterr().out.count("resuming after") == 2
    assert all(has_same_weights(directory, whole) for directory in directories)


def test_a_mismatch_is_refused_and_nothing_is_touched(source, tmp_path, capsys):
    directory = train_tiny_run(tmp_path / "run")
    before = read_files(directory)
    assert "--lr was 0.001, now 0.5" in capture_error_message(
        train.main, make_tiny_argv("--lr 0.5 --out run"), capsys
    )
    assert "--val-size" in capture_error_message(
        train.main, make_tiny_argv("--val-size 99999 --overwrite --out run"), capsys
    )
    append_text(source / "vit.py", "EDIT = 1\n")
    assert "vit.py" in capture_error_message(train.main, make_tiny_argv("--out run"), capsys)
    assert "vit.py" in capture_error_message(train.main, ["--resume", "run"], capsys)
    assert read_files(directory) == before
    (directory / "notes.txt").write_text("mine")
    train_tiny_run(directory, "--epochs 1 --overwrite")
    assert len(read_log(directory)) == 1 and (directory / "notes.txt").read_text() == "mine"


def test_resume_goes_on_under_new_code_and_records_it(source, tmp_path, monkeypatch, capsys):
    directory = train_until_interrupt(tmp_path / "run")
    append_text(source / "vit.py", "EDIT = 1\n")
    train.main(["--resume", str(directory)])
    assert "the code changed (vit.py)" in capsys.readouterr().out
    assert read_config(directory)["changes"] == ["the code changed (vit.py)"]


def test_a_run_does_not_resume_on_changed_images(tmp_path, monkeypatch, capsys):
    photos = create_image_folder(tmp_path / "photos", count=30)
    directory = train_until_interrupt(tmp_path / "run", "--data", photos)
    for split in ("red/0.png", "red/1.png"):
        shutil.copy(photos / "blue/0.png", photos / split)
    assert "images or labels changed" in capture_error_message(
        train.main, ["--resume", directory], capsys
    )


@pytest.mark.parametrize(
    "name, text",
    [
        ("model.pt", "mine"),
        ("config.json", '{"mine": 1}'),
        ("config.json", "mine"),
        ("config.json", '{"format_version": 99}'),
    ],
)
def test_a_strangers_files_are_never_overwritten(name, text, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert name in capture_error_message(train.main, make_tiny_argv("--out . --overwrite"), capsys)
    assert (tmp_path / name).read_text() == text


def test_a_damaged_checkpoint_is_reported_and_kept(tmp_path, monkeypatch, capsys):
    directory = train_until_interrupt(tmp_path / "run")
    (directory / "checkpoint.pt").write_bytes((directory / "checkpoint.pt").read_bytes()[:5000])
    before = read_files(directory)
    assert "checkpoint.pt is damaged" in capture_error_message(
        train.main, ["--resume", directory], capsys
    )
    assert read_files(directory) == before


def test_two_processes_cannot_write_to_one_run(tmp_path, capsys):
    directory = train_tiny_run(tmp_path / "run")
    with files.lock_directory(directory):
        assert "another process" in capture_error_message(
            train.main, make_tiny_argv("--out run --overwrite"), capsys
        )
    assert json.loads((directory / "result.json").read_text())
