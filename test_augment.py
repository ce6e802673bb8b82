from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import InterpolationMode, RandAugment
from torchvision.transforms.autoaugment import _apply_op

import augment
import mix
from conftest import (
    make_generator,
)

ROUNDED = (*augment.BLENDS, "autocontrast")


def make_test_images(height, width):
    """Noise, and the cases that trip histograms: a narrow range, flat channels, one odd pixel."""
    images = torch.randint(256, (7, 3, height, width), dtype=torch.uint8)
    images[1] = images[1] // 8 + 90
    images[2, 1] = 77
    images[3] = 255
    images[4] = (images[4].float() ** 2 / 255).to(torch.uint8)
    images[5] = 200
    images[5, :, 0, 0] = 3
    return images


def apply_torchvision_op(images, name, magnitude, sign):
    space = RandAugment()._augmentation_space(31, images.shape[2:])
    key = next(key for key in space if key.lower() == name.replace("_", ""))
    values, signed = space[key]
    value = float(values[magnitude]) if values.ndim else 0.0
    return _apply_op(images, key, value * (sign if signed else 1), InterpolationMode.NEAREST, None)


@pytest.mark.parametrize("size", [(32, 32), (48, 48), (17, 40)])
@pytest.mark.parametrize("name", augment.OPS)
def test_operation_equals_torchvision(name, size):
    images = make_test_images(*size)
    before = images.clone()
    for magnitude in range(31):
        for sign in (1, -1):
            actual = augment.apply_op(images, name, magnitude, sign)
            error = (
                (actual.int() - apply_torchvision_op(images, name, magnitude, sign).int())
                .abs()
                .max()
            )
            assert actual.dtype == torch.uint8
            assert error <= (name in ROUNDED), (magnitude, sign)
    assert torch.equal(images, before)


def test_crop_and_flip_give_every_window_of_the_mirrored_image_alike():
    image = torch.randint(256, (1, 3, 10, 12), dtype=torch.uint8)
    padded = F.pad(image, [4] * 4, mode="reflect")[0]
    windows = [padded[:, i : i + 10, j : j + 12] for i in range(9) for j in range(9)]
    windows += [window.flip(2) for window in windows]
    views = augment.crop_flip(image.expand(16_200, -1, -1, -1), make_generator(0))
    seen = Counter(view.numpy().tobytes() for view in views)
    assert set(seen) == {window.numpy().tobytes() for window in windows}
    assert min(seen.values()) > 60 and max(seen.values()) < 140


def test_a_smaller_crop_gives_every_window_alike():
    image = torch.randint(256, (1, 3, 10, 12), dtype=torch.uint8)
    windows = [image[0, :, i : i + 8, j : j + 8] for i in range(3) for j in range(5)]
    windows += [window.flip(2) for window in windows]
    views = augment.crop_flip(image.expand(3000, -1, -1, -1), make_generator(0), pad=0, size=8)
    seen = Counter(view.numpy().tobytes() for view in views)
    assert set(seen) == {window.numpy().tobytes() for window in windows}
    assert min(seen.values()) > 60 and max(seen.values()) < 140


def test_chosen_flips_may_come_from_another_device():
    """As they do when a set that is too large for the GPU stays on the CPU."""
    images = torch.zeros(2, 3, 8, 8, dtype=torch.uint8, device="meta")
    assert augment.crop_flip(images, flip=torch.tensor([True, False])).is_meta


def test_each_image_draws_its_own_operation_and_sign():
    image = make_test_images(32, 32)[4:5] // 4 * 3 + 21
    views = augment.rand_augment(image.expand(5600, -1, -1, -1), make_generator(0), num_ops=1)
    seen = Counter(view.numpy().tobytes() for view in views)
    expected = Counter(
        augment.apply_op(image, name, 9, sign).numpy().tobytes()
        for name in augment.OPS
        for sign in (1, -1)
    )
    assert len(expected) == 23 and set(seen) == set(expected)
    for view, count in expected.items():
        assert seen[view] == pytest.approx(200 * count, rel=0.25)


def test_two_operations_are_drawn_with_replacement(monkeypatch):
    def stamp(images, name, magnitude, sign):
        return images * 14 + augment.OPS.index(name)

    monkeypatch.setattr(augment, "apply_op", stamp)
    stamps = augment.augment(torch.zeros(20_000, 3, 2, 2, dtype=torch.uint8), make_generator(0))[
        :, 0, 0, 0
    ]
    assert set(stamps.tolist()) == set(range(14 * 14))


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (1, 3, 32, 32), (90, 3, 3, 2), (50, 3, 20, 31)])
def test_the_seed_decides_and_the_input_is_spared(shape):
    images = torch.randint(256, shape, dtype=torch.uint8)
    before, first = images.clone(), augment.augment(images, make_generator(1))
    assert first.shape == shape and first.dtype == torch.uint8
    assert torch.equal(images, before)
    with torch.autocast("cpu"):
        channels_last = images.contiguous(memory_format=torch.channels_last)
        assert torch.equal(augment.augment(channels_last, make_generator(1)), first)
    assert not len(images) or not torch.equal(augment.augment(images, make_generator(2)), first)


def test_bad_input_is_named():
    images = make_test_images(8, 8)
    with pytest.raises(ValueError, match="uint8"):
        augment.augment(images.float())
    with pytest.raises(ValueError, match="invert"):
        augment.apply_op(images, "invert")
    with pytest.raises(ValueError, match="0 to 30"):
        augment.apply_op(images, "rotate", 31)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 11])
def test_targets_follow_the_pixels(count):
    targets = torch.eye(count)
    images = targets[:, :, None, None].expand(-1, -1, 12, 17).clone()  # a channel for each class
    before = images.clone()
    for seed in range(100):
        mixed, mixed_targets = mix.mix(images, targets, make_generator(seed))
        torch.testing.assert_close(mixed.mean((2, 3)), mixed_targets)
        assert mixed_targets.diagonal().unique().numel() == 1  # one ratio, and nobody left out
    assert torch.equal(images, before) and torch.equal(targets, torch.eye(count))


def test_the_odds_are_even_and_the_ratios_are_beta(monkeypatch):
    ratios = {"mixup": [], "cutmix": []}
    for name, seen in ratios.items():
        monkeypatch.setattr(
            mix, name, lambda *_, mix_ratio, seen=seen, **__: seen.append(mix_ratio)
        )
    generator = make_generator(0)
    for _ in range(8000):
        mix.mix(torch.zeros(2, 3, 4, 4), torch.eye(2), generator)
    for name, alpha in (("mixup", 0.8), ("cutmix", 1.0)):
        drawn = torch.tensor(ratios[name])
        assert len(drawn) == pytest.approx(4000, abs=150)
        assert drawn.mean().item() == pytest.approx(0.5, abs=0.02)
        assert drawn.var().item() == pytest.approx(1 / (8 * alpha + 4), abs=0.004)


def test_a_rectangle_in_the_corner_is_clipped():
    images = torch.stack([torch.zeros(3, 32, 32), torch.ones(3, 32, 32)])
    mixed, targets = mix.cutmix(images, torch.eye(2), mix_ratio=0.25, row=0, column=0)
    assert mixed[0, :, :8, :8].all() and mixed[0, 0].sum() == 64
    assert targets[0].tolist() == [15 / 16, 1 / 16]


def test_labels_in_place_of_probabilities_are_refused():
    with pytest.raises(ValueError, match="targets"):
        mix.mix(torch.zeros(2, 3, 4, 4), torch.tensor([0, 1]))


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_a_batch_is_mixed_with_the_chance_given(probability, monkeypatch):
    calls, generator = [], make_generator(0)
    for name in ("mixup", "cutmix"):
        monkeypatch.setattr(mix, name, lambda *_, name=name, **__: calls.append(name))
    for _ in range(2000):
        mix.mix(torch.zeros(2, 3, 4, 4), torch.eye(2), generator, skip_prob=1 - probability)
    for name in ("mixup", "cutmix"):
        assert calls.count(name) / 2000 == pytest.approx(probability / 2, rel=0.15)
