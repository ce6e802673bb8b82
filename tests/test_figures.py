"""The figures, read back from their artists, and the notebook."""

import json
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from nbclient import NotebookClient
from PIL import Image

import classifier
import fixes
import predict
import train
import vit
from conftest import (
    ROOT,
    TINY_MODELS,
    capture_error_message,
    create_image_folder,
    make_tiny_kwargs,
    read_log,
    run_predict,
    train_tiny_run,
)
from vitladder import console
from vitladder.reporting import attention, figures
from vitladder.training import attention_weights

IMAGES = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator())


def get_tiles(axes):
    return [np.asarray(image.get_array(), int) for image in axes.images]


@pytest.fixture
def saved_figures(monkeypatch):
    saved, savefig = {}, Figure.savefig

    def record_figure(figure, path, **options):
        saved[Path(path).name] = figure
        savefig(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return saved


def test_the_maps_show_the_original_image_and_light_what_matters(
    saved_figures, capsys, monkeypatch
):
    run, weights = train_tiny_run("run"), torch.zeros(1, 2, 5, 5)
    weights[..., 2] = 1  # the top right of 2 x 2
    monkeypatch.setattr(
        attention_weights, "record_attention_weights", lambda *_: {"network.blocks.0.attn": weights}
    )

    def read_bottom_left(_, x):
        return x[:, 2, 6:, :2].sum((1, 2))[:, None] * torch.eye(10)[0]

    monkeypatch.setattr(vit.ViT, "forward", read_bottom_left)
    image = Image.new("RGB", (512, 400), (200, 20, 20))
    image.paste("blue", (0, 300, 128, 400))
    image.save("wide.png")
    run_predict(capsys, run, "wide.png", "--attention", "maps")
    (original, occlusion), layers = map(get_tiles, saved_figures["0001-wide.png"].axes)
    [heads] = map(get_tiles, saved_figures["0001-wide-heads.png"].axes)
    assert np.array_equal(original, image) and len(layers) == len(heads) == 2
    assert occlusion[-50, 75].sum() > 2 * occlusion[20, -20].sum()
    for tile in layers + heads:
        assert tile[5, -5].sum() > 2 * tile[-5, 5].sum()


def test_position_maps_show_each_patchs_similarity_at_its_own_position():
    model = classifier.load(train_tiny_run("run"))
    model.network.pos_embed.data[0, 1:] = torch.eye(16)[[0, 0, 1, 2]]  # the top two are equal
    [mosaic] = (
        image.get_array().filled(-9) for image in figures.plot_positions(model).axes[0].images
    )
    assert mosaic[:2, :2].tolist() == mosaic[:2, 3:].tolist() == [[1, 1], [0, 0]]
    assert mosaic[3:, :2].tolist() == [[0, 0], [1, 0]]


def test_shuffling_shows_only_with_position_embeddings():
    model = classifier.load(train_tiny_run("run"))
    model.network.pos_embed.data.normal_()
    _, as_it_is, without_positions = figures.plot_shuffled_patches(model, IMAGES[0], seed=1).axes
    for axes, is_equal in ((as_it_is, False), (without_positions, True)):
        original, shuffled = (bars.datavalues for bars in axes.containers)
        assert np.allclose(original, shuffled, atol=1e-6) == is_equal


@pytest.mark.parametrize("model_name", TINY_MODELS)
def test_the_figures_work_on_any_model_or_say_why_not(model_name):
    model = classifier.load(train_tiny_run("run", model=model_name))
    assert figures.plot_shuffled_patches(model, IMAGES[0])._repr_png_().startswith(b"\x89PNG")
    if model_name in ("resnet18", "modern"):
        with pytest.raises(console.UserError, match="no learned position"):
            figures.plot_positions(model)
    if model_name == "resnet18":
        with pytest.raises(console.UserError, match="no attention"):
            figures.plot_local_heads(model, IMAGES)
        return
    distances = torch.cat(list(attention.measure_distances(model, IMAGES).values()))
    [points] = figures.plot_attention_distance(model, IMAGES).axes[0].collections
    assert points.get_offsets()[:, 0].tolist() == pytest.approx(distances.tolist())
    _, most, least = (
        axes.get_title("left") for axes in figures.plot_local_heads(model, IMAGES).axes
    )
    assert f"{distances.min():.1f} px" in most and f"{distances.max():.1f} px" in least


def test_mistakes_are_the_most_confident_errors(saved_figures, capsys):
    run = train_tiny_run("run", "--val-size 100")
    output = run_predict(capsys, run, "--held-out", "--json", "--mistakes", "mistakes.png")
    errors = [p for p in map(json.loads, output.splitlines()) if p["label"] != p["true_label"]]
    errors.sort(key=lambda error: -error["probability"])
    assert [text.get_text() for text in saved_figures["mistakes.png"].axes[0].texts] == [
        f"true: {e['true_label']}\n{e['label']} {e['probability']:.0%}" for e in errors[:32]
    ]
    Image.new("RGB", (8, 8)).save("a.png")
    assert "--held-out" in capture_error_message(
        predict.main, [run, "a.png", "--mistakes=m.png"], capsys
    )


def test_a_model_with_no_mistakes_gets_a_figure_too(tmp_path, capsys):
    create_image_folder(tmp_path / "photos", count=30)
    train_tiny_run("run", "--data photos --epochs 6 --lr 0.01 --augment none --no-mix")
    assert "100.00%" in run_predict(capsys, "run", "--held-out", "--mistakes=m.png")
    assert Path("m.png").exists()


def test_fit_passes_each_entry_to_the_callback_and_plots_the_log():
    entries = []
    run = train.fit(**make_tiny_kwargs(), on_epoch_end=entries.append)
    assert entries == run.log and len(entries) == len(read_log(run.folder)) == 2
    curves = [list(line.get_ydata()) for axes in run.plot().axes for line in axes.lines]
    keys = ("train_loss", "test_loss", "train_acc", "test_acc")
    assert curves == [[entry[key] for entry in entries] for key in keys]


def test_the_fixes_are_drawn(saved_figures, tmp_path, capsys, monkeypatch):
    create_image_folder(tmp_path / "photos")
    fixes.main(["photos/red/0.png", "--out", "mine.png"])
    fixes.main(["--data", "shapes", "--index", "7", "--image-size", "8"])
    sections = [get_tiles(axes) for axes in saved_figures["mine.png"].axes]
    assert list(map(len, sections)) == [5, 14, 7, 6] and "fixes.png" in saved_figures
    original, _, grid, _, shuffled = sections[0]
    assert original[..., 0].mean() > original[..., 1].mean() + 50
    assert (grid != shuffled).any() and grid.mean() == pytest.approx(shuffled.mean(), rel=0.02)
    for argv, expected in [
        (["gone.png"], "gone.png"),
        (["fixes.png"], "overwrite"),
        (["fixes.png", "--out=a.b"], "suffix"),
    ]:
        assert expected in capture_error_message(fixes.main, argv, capsys)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "matplotlib" in capture_error_message(fixes.main, ["--data=shapes"], capsys)


def test_the_notebook_has_no_outputs_and_runs_at_a_tiny_size(monkeypatch):
    notebook = nbformat.read(ROOT / "tutorial.ipynb", as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code_cells)
    [parameters] = [cell for cell in code_cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source += "\ndata |= dict(data='shapes', image_size=16)"
    parameters.source += (
        "\nrecipe |= dict(width=8, epochs=2, train_size=128, val_size=50, device='cpu')"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in code_cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 10
