"""Edits that put Python state into the step. Both real and fake CUDA graphs are tested on them."""

import itertools
import random

import torch

import train
import vit
from conftest import read_config, read_log, read_weights


def wrap_train_step(monkeypatch, make_wrapper):
    make_train_step = train.make_train_step

    def make_edited_step(config, runtime, state, compute_loss):
        train_step = make_train_step(config, runtime, state, compute_loss)
        return make_wrapper(train_step, state, compute_loss)

    monkeypatch.setattr(train, "make_train_step", make_edited_step)


def accumulate_gradients(monkeypatch):
    def make_wrapper(train_step, state, compute_loss):
        call_count = 0

        def accumulating_step(images, targets, lr):
            nonlocal call_count
            call_count += 1
            if call_count % 3 == 0:
                return train_step(images, targets, lr)
            loss, accuracy = compute_loss(images, targets)
            loss.backward()
            return torch.stack([loss.detach(), accuracy])

        return accumulating_step

    wrap_train_step(monkeypatch, make_wrapper)


def shrink_weights_rarely(monkeypatch):
    """A branch that none of the first steps takes."""

    def make_wrapper(train_step, state, _):
        counter = itertools.count(1)

        def shrinking_step(images, targets, lr):
            if next(counter) % 13 == 0:
                state.network.head.weight.data.mul_(0.5)
            return train_step(images, targets, lr)

        return shrinking_step

    wrap_train_step(monkeypatch, make_wrapper)


def sample_from_random(monkeypatch):
    forward = vit.MLP.forward

    def noisy_forward(self, x):
        return forward(self, x) * (3 * random.random() if self.training else 1.0)

    monkeypatch.setattr(vit.MLP, "forward", noisy_forward)


def change_between_epochs(monkeypatch, change):
    """Before epoch 4, whose first step is at no power of two."""
    iterate_batches = train.iterate_batches

    def iterate_after_change(config, plan, model, splits, epoch):
        change(model.network, is_changed=epoch >= 4)
        return iterate_batches(config, plan, model, splits, epoch)

    monkeypatch.setattr(train, "iterate_batches", iterate_after_change)


def change_an_attribute(monkeypatch):
    def set_eps(network, is_changed):
        network.norm.eps = 10.0 if is_changed else 1e-6

    change_between_epochs(monkeypatch, set_eps)


def change_a_global(monkeypatch):
    forward = vit.MLP.forward
    monkeypatch.setattr(vit, "SCALE", 1.0, raising=False)
    monkeypatch.setattr(vit.MLP, "forward", lambda self, x: vit.SCALE * forward(self, x))

    def set_scale(_, is_changed):
        vit.SCALE = 9.0 if is_changed else 1.0

    change_between_epochs(monkeypatch, set_scale)


def freeze_a_layer(monkeypatch):
    change_between_epochs(
        monkeypatch, lambda net, is_changed: net.head.requires_grad_(not is_changed)
    )


def read_a_value(monkeypatch):
    def make_wrapper(train_step, *_):
        def reading_step(*args):
            metrics = train_step(*args)
            return metrics + 0 * metrics[0].item()

        return reading_step

    wrap_train_step(monkeypatch, make_wrapper)


PYTHON_STATE_EDITS = [
    accumulate_gradients,
    shrink_weights_rarely,
    sample_from_random,
    change_an_attribute,
    change_a_global,
    freeze_a_layer,
    read_a_value,
]


def assert_trained_eagerly(run, eager_run):
    assert any("no CUDA graph" in change for change in read_config(run)["changes"])
    for actual, expected in zip(read_log(run), read_log(eager_run), strict=True):
        assert abs(actual["train_loss"] - expected["train_loss"]) < 1e-3
    for name, expected in read_weights(eager_run).items():
        if "qkv.bias" not in name:  # a key's bias has only rounding noise for a gradient
            torch.testing.assert_close(read_weights(run)[name], expected, atol=1e-3, rtol=0)
