import functools
import json
import math
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

import crossvit
import predict
import vit
from conftest import (
    TINY_MODELS,
    capture_error_message,
    create_image_folder,
    read_result,
    read_weights,
    run_predict,
    train_tiny_run,
)
from vitladder import files
from vitladder.reporting import (
    attention,
    confusion,
)
from vitladder.training import attention_weights


@pytest.fixture
def photos(tmp_path):
    create_image_folder(tmp_path / "photos/train", count=22)
    create_image_folder(tmp_path / "photos/val", count=4)
    return tmp_path / "photos"


def test_a_directory_is_learned_and_then_labelled(photos, tmp_path, capsys):
    run = train_tiny_run(
        tmp_path / "run", "--epochs 6 --lr 0.01 --augment crop --no-mix --data", photos
    )
    lines = [
        json.loads(line) for line in run_predict(capsys, run, "--json", photos / "val").splitlines()
    ]
    assert len(lines) == 12
    for line in lines:
        assert line["label"] == line["true_label"] == line["path"].split(os.sep)[-2]
        assert line["probability"] > 0.5
        assert sum(top["probability"] for top in line["top"]) == pytest.approx(1, abs=1e-5)
    alone = run_predict(capsys, run / "model.pt", lines[0]["path"], "--top", 1)
    assert alone == f"{lines[0]['path']}: blue {lines[0]['probability']:.1%}\n"


@pytest.mark.parametrize("model", TINY_MODELS)
def test_the_total_is_the_runs_own_figure(model, photos, tmp_path, capsys):
    run = train_tiny_run(tmp_path / "shapes", "--val-size 333 --precision bf16", model=model)
    expected = f"accuracy {read_result(run)['val_acc']:.2f}% "
    assert expected in run_predict(capsys, run, "--held-out", "--batch-size", 50)
    run = train_tiny_run(
        tmp_path / "directory", "--epochs 1 --image-size 16 --data", photos, model=model
    )
    expected = f"accuracy {read_result(run)['test_acc']:.2f}% "
    assert expected in run_predict(capsys, run, photos / "val")


def test_the_confusion_matrix():
    pairs = Counter({(0, 0): 3, (0, 1): 1, (1, 1): 2})
    uneven = "imbalanced classes: balanced accuracy 87.50%; always predicting the majority class"
    uneven += " scores 66.67%"
    lines = [
        line.split()
        for line in confusion.format_confusion_matrix(pairs, ["cat", "dog", "owl"]).splitlines()
    ]
    assert lines[1:] == [
        ["0", "cat", "4", "75.0%", "3", "1", "0"],
        ["1", "dog", "2", "100.0%", "0", "2", "0"],
        ["2", "owl", "0", "-", "0", "0", "0"],
        uneven.split(),
        ["accuracy", "83.33%", "(5", "of", "6)"],
    ]
    assert "75.0%  c1 (1)" in confusion.format_confusion_matrix(
        pairs, [f"c{i}" for i in range(100)]
    )


def test_one_bad_file_does_not_stop_the_others(photos, tmp_path, capsys):
    run = train_tiny_run(tmp_path / "run")
    (photos / "val/red/bad.jpg").write_text("text")
    with pytest.raises(SystemExit) as stop:
        run_predict(capsys, run, "gone.png", photos / "val/red", "--json")
    out, err = capsys.readouterr()
    assert stop.value.code == 1 and len(out.splitlines()) == 4
    assert "gone.png: No such file" in err and "bad.jpg: not an image" in err


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    "content",
    [Trap(), {"weights": {}}, {"format_version": 1}, {"format_version": 99}, [1], b"text"],
)
def test_a_foreign_model_is_refused_and_never_run(content, tmp_path, capsys):
    path = tmp_path / "model.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    assert "model.pt" in capture_error_message(predict.main, [tmp_path, "a.png"], capsys)
    assert not (tmp_path / "sprung").exists()


def test_one_changed_byte_in_the_weights_is_noticed(tmp_path, capsys):
    run = train_tiny_run(tmp_path / "run")
    content = bytearray((run / "model.pt").read_bytes())
    content[content.index(read_weights(run)["head.weight"].numpy().tobytes())] ^= 1
    (run / "model.pt").write_bytes(content)
    assert "model.pt is damaged" in capture_error_message(predict.main, [run, "a.png"], capsys)


@pytest.mark.parametrize("model, heads", [("vit", [2]), ("crossvit", [2] * 5), ("modern", [2, 4])])
def test_attention_is_drawn_for_each_image(model, heads, photos, tmp_path, capsys):
    run = train_tiny_run(tmp_path / "run", model=model)
    run_predict(
        capsys, run, photos / "val/red/0.png", photos / "val/blue/0.png", "--attention", "maps"
    )
    names = sorted(path.name for path in (tmp_path / "maps").iterdir())
    expected = ["0001-0-heads.png", "0001-0.png", "0002-0-heads.png", "0002-0.png", "distance.json"]
    assert names == [*expected, "distance.png", *(["positions.png"] if model != "modern" else [])]
    distances = files.read_json(tmp_path / "maps/distance.json")
    assert list(map(len, distances.values())) == heads


def test_a_resnet_has_no_attention(photos, tmp_path, capsys):
    run = train_tiny_run(tmp_path / "run", model="resnet18")
    assert "no attention" in capture_error_message(
        predict.main, [run, photos, "--attention", "maps"], capsys
    )


@pytest.mark.parametrize("kind, queries", [(vit.Attention, 5), (crossvit.CrossAttention, 1)])
def test_attention_weights_equal_torchs(kind, queries):
    layer, oracle = kind(12, 3), torch.nn.MultiheadAttention(12, 3, batch_first=True)
    oracle.in_proj_weight, oracle.in_proj_bias = layer.qkv.weight, layer.qkv.bias
    x = 3 * torch.randn(2, 5, 12)
    [weights] = attention_weights.record_attention_weights(layer, x).values()
    torch.testing.assert_close(weights, oracle(x[:, :queries], x, x, average_attn_weights=False)[1])


def compute_distance(weights, num_prefix_tokens):
    layer = attention.AttentionLayer("layer", weights, num_prefix_tokens, grid_size=2)
    return attention.compute_distances([layer], image_size=8)["layer"].item()


@pytest.mark.parametrize("num_prefix_tokens", [0, 1, 5])
def test_entropy_and_distance_of_known_patterns(num_prefix_tokens):
    count = num_prefix_tokens + 4
    uniform, identity = torch.full((1, 1, count, count), 1 / count), torch.eye(count)[None, None]
    assert attention_weights.compute_entropy(uniform).item() == pytest.approx(1)
    assert attention_weights.compute_entropy(identity) == 0
    assert compute_distance(identity, num_prefix_tokens) == 0
    assert compute_distance(uniform, num_prefix_tokens) == pytest.approx((8 + math.hypot(4, 4)) / 4)


@pytest.mark.parametrize("num_prefix_tokens", [1, 9])  # with 9, there are 25 tokens: a square too
def test_a_map_shows_the_patch_that_the_class_token_attends_to(num_prefix_tokens):
    weights = torch.zeros(1, 1, 1, num_prefix_tokens + 16)
    weights[..., num_prefix_tokens + 3] = 1  # the top right of 4 x 4
    maps = attention.AttentionLayer("", weights, num_prefix_tokens, 4).get_readout_maps()
    assert maps[0, 0].nonzero().tolist() == [[0, 3]]


def test_without_a_class_token_every_query_counts_and_no_patch_is_dropped():
    weights = torch.zeros(1, 1, 16, 16)
    weights[..., 0, 15], weights[..., 1:, 0] = 1, 1  # all but the first attend to the top left
    [[heat]] = attention.AttentionLayer("", weights, 0, 4).get_readout_maps()
    assert (heat.sum(), heat[0, 0], heat[3, 3]) == (1, 15 / 16, 1 / 16)


@pytest.mark.parametrize("is_declared", [True, False])
def test_register_tokens_are_declared_or_the_error_says_so(
    is_declared, photos, capsys, monkeypatch
):
    add_tokens, construct = vit.add_cls_and_pos_embed, vit.ViT.__init__

    def add_registers(*args):
        x = add_tokens(*args)
        return torch.cat([x[:, :1].expand(-1, 5, -1), x[:, 1:]], dim=1)

    @functools.wraps(construct)
    def declare_registers(self, **kwargs):
        construct(self, **kwargs)
        self.num_prefix_tokens = 5 if is_declared else 1

    monkeypatch.setattr(vit, "add_cls_and_pos_embed", add_registers)
    monkeypatch.setattr(vit.ViT, "__init__", declare_registers)
    argv = [train_tiny_run("run"), photos / "val/red/0.png", "--attention", "maps"]
    if is_declared:
        run_predict(capsys, *argv)
        assert 2 < files.read_json(Path("maps/distance.json"))["block 0"][0] < 5  # on 2 x 2 patches
    else:
        assert "num_prefix_tokens" in capture_error_message(predict.main, argv, capsys)
