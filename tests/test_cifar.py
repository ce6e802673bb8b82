"""A miniature CIFAR in the official layout, served on loopback."""

import io
import pickle
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10, CIFAR100

import train
from conftest import (
    capture_error_message,
    load_data,
    make_tiny_argv,
)
from vitladder import console
from vitladder.data import cifar

TORCHVISION_CLASSES = {"cifar10": CIFAR10, "cifar100": CIFAR100}


def edit_source(monkeypatch, name, **fields):
    monkeypatch.setitem(cifar.SOURCES, name, replace(cifar.SOURCES[name], **fields))


def hash_splits(splits):
    return [(split.images.numpy().tobytes(), split.labels.tolist()) for split in splits]


@pytest.mark.parametrize("name", cifar.SOURCES)
def test_the_names_and_checksums_are_torchvisions(name):
    source, oracle = cifar.SOURCES[name], TORCHVISION_CLASSES[name]
    assert (source.archive_name, source.archive_md5) == (oracle.filename, oracle.tgz_md5)
    assert (source.directory_name, source.classes_key) == (oracle.base_folder, oracle.meta["key"])
    assert source.meta_file == {oracle.meta["filename"]: oracle.meta["md5"]}
    assert (source.train_files, source.test_files) == (
        dict(oracle.train_list),
        dict(oracle.test_list),
    )


def make_fake_cifar(name, monkeypatch):
    """Its archive, and its checksums in place of the official ones."""
    source, rng, members = cifar.SOURCES[name], np.random.default_rng(0), {}
    for file in source.train_files | source.test_files:
        pixels = rng.integers(256, size=(80, 3072), dtype=np.uint8)
        members[file] = pickle.dumps({"data": pixels, source.labels_key: [0, 1] * 40})
    members[min(source.meta_file)] = pickle.dumps({source.classes_key: ["cat", "dog"]})
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for file, content in members.items():
            member = tarfile.TarInfo(f"{source.directory_name}/{file}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    checksums = {
        field: {file: cifar.compute_md5(members[file]) for file in getattr(source, field)}
        for field in ("meta_file", "train_files", "test_files")
    }
    edit_source(monkeypatch, name, archive_md5=cifar.compute_md5(buffer.getvalue()), **checksums)
    return buffer.getvalue()


@pytest.fixture
def archive(monkeypatch):
    return make_fake_cifar("cifar10", monkeypatch)


@pytest.fixture
def server(archive):
    requests, is_closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path == "/missing" or "Python" in self.headers["User-Agent"]:
                return self.send_error(404)
            body = b"<html>Sign in</html>" if self.path == "/portal" else archive
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:-9] if self.path in ("/cut", "/silent") else body)
            if self.path == "/silent":
                is_closing.wait(30)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", requests=requests)
        is_closing.set()
        http.shutdown()


@pytest.mark.parametrize("name", cifar.SOURCES)
def test_an_archive_on_disk_reads_as_it_does_in_torchvision(name, monkeypatch, tmp_path):
    source = TORCHVISION_CLASSES[name]
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    (tmp_path / source.filename).write_bytes(make_fake_cifar(name, monkeypatch))
    for split, is_train in zip(load_data(name, data_dir=tmp_path), (True, False), strict=True):
        oracle = source(tmp_path, train=is_train)
        assert torch.equal(split.images, torch.from_numpy(oracle.data).permute(0, 3, 1, 2))
        assert (split.labels.tolist(), split.classes) == (oracle.targets, oracle.classes)
    assert load_data(name, data_dir=tmp_path, image_size=48)[1].images.shape == (80, 3, 48, 48)


def test_it_downloads_once_from_data_url_into_data_dir(server, tmp_path):
    for seed in (0, 1):
        train.main(
            make_tiny_argv(
                f"--data cifar10 --data-dir here --data-url {server.url}/good --seed {seed}"
            )
        )
    assert (
        server.requests == ["/good"] and (tmp_path / "here/cifar-10-batches-py/test_batch").exists()
    )


def test_runs_that_start_together_download_once(server):
    with ThreadPoolExecutor(3) as pool:
        loaded = list(
            pool.map(lambda _: load_data("cifar10", data_url=f"{server.url}/good"), range(3))
        )
    assert all(
        hash_splits(splits) == hash_splits(loaded[0]) for splits in loaded
    ) and server.requests == ["/good"]


@pytest.mark.parametrize("fault", ["/cut", "/silent", "/portal", "/missing"])
def test_a_bad_mirror_leaves_nothing_and_the_next_host_is_tried(fault, server, monkeypatch):
    monkeypatch.setattr(cifar, "TIMEOUT_SECONDS", 0.3 if fault == "/silent" else 20)
    edit_source(monkeypatch, "cifar10", urls=[server.url + fault])
    with pytest.raises(console.UserError, match=fault):
        load_data("cifar10")
    assert not list(Path("data").glob("[!.]*"))
    edit_source(monkeypatch, "cifar10", urls=[server.url + fault, server.url + "/good"])
    assert len(load_data("cifar10")[0]) == 400
    assert server.requests == [fault, fault, "/good"]


def test_offline_says_what_to_put_where(capsys, tmp_path):
    message = capture_error_message(train.main, [], capsys)
    assert str(tmp_path / "data/cifar-10-python.tar.gz") in message and "--preset demo" in message
    assert not (tmp_path / "runs").exists()


def test_a_cut_off_archive_is_named_and_a_damaged_file_is_restored(archive, tmp_path):
    path = tmp_path / "cifar-10-python.tar.gz"
    path.write_bytes(archive[: len(archive) // 2])
    with pytest.raises(console.UserError, match="truncated or damaged"):
        load_data("cifar10", data_dir=tmp_path)
    path.write_bytes(archive)
    whole = hash_splits(load_data("cifar10", data_dir=tmp_path))
    (tmp_path / "cifar-10-batches-py/data_batch_2").write_bytes(b"damaged")
    assert hash_splits(load_data("cifar10", data_dir=tmp_path)) == whole


def test_validation_leaves_the_test_set_unread(server):
    load_data("cifar10", data_url=f"{server.url}/good")
    Path("data/cifar-10-batches-py/test_batch").unlink()
    assert [len(split) for split in load_data("cifar10", val_size=40)] == [360, 40]


def test_data_dir_may_be_the_unpacked_directory_itself(server):
    expected = hash_splits(load_data("cifar10", data_url=f"{server.url}/good"))
    assert hash_splits(load_data("cifar10", data_dir="data/cifar-10-batches-py")) == expected
