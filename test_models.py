import math
import re

import pytest
import timm
import torch
import torchvision
from timm.models.crossvit import CrossVit
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import classifier
import crossvit
import modern
import resnet
import vit
from conftest import (
    MODERN_PARTS,
    resolve_flags,
)
from vitladder.training import attention_weights
from vitladder.training.flags import build_train_config


def count_parameters(model):
    return sum(p.numel() for p in model.parameters())


def perturb_parameters(model):
    """Fresh biases and norms are all 0 or 1, which would hide a mix-up between them."""
    with torch.no_grad():
        for p in model.parameters():
            p.add_(0.05 * torch.randn_like(p))
    return model


def assert_same_function(model, oracle, size, pick):
    """`pick` finds, in a dict under the oracle's names, the tensor for one of our names."""
    model, oracle = model.double(), perturb_parameters(oracle).double()
    assert count_parameters(model) == count_parameters(oracle)
    model.load_state_dict({name: pick(oracle.state_dict(), name) for name in model.state_dict()})
    images = torch.randn(3, 3, size, size, dtype=torch.double)
    actual, expected = model(images), oracle(images)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    actual.backward(direction)
    expected.backward(direction)
    gradients = {name: p.grad for name, p in oracle.named_parameters()}
    for name, p in model.named_parameters():
        torch.testing.assert_close(p.grad, pick(gradients, name), msg=name)


@pytest.mark.parametrize(
    "size, patch, width, depth, heads",
    [(32, 4, 384, 7, 6), (24, 8, 48, 1, 3), (36, 2, 16, 2, 2)],  # the last takes the fused kernel
)
def test_vit_equals_timm(size, patch, width, depth, heads):
    oracle = timm.models.VisionTransformer(
        img_size=size,
        patch_size=patch,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        num_classes=10,
    )
    assert_same_function(vit.ViT(size, patch, width, depth, heads), oracle, size, dict.__getitem__)


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2}, {"padding": 1}, {"dilation": 2}, {"kernel_size": (4, 2), "stride": (4, 2)}],
)
def test_the_patch_projection_is_a_convolution_with_any_options(options):
    layer = vit.PatchProjection(3, 5, **{"kernel_size": 4, "stride": 4} | options).double()
    images = torch.randn(2, 3, 8, 12, dtype=torch.double)
    torch.testing.assert_close(layer(images), nn.Conv2d.forward(layer, images))


def from_timm_crossvit(tensors, name):
    branch, rest = name.split(".", 1)
    b = ["small", "large"].index(branch)
    for pattern, replacement in [
        (r"(cls_token|pos_embed)", rf"\1_{b}"),
        (r"(patch_embed|norm|head)\.", rf"\1.{b}."),
        (r"stages\.(\d)", rf"blocks.\1.blocks.{b}"),
        (r"fusions\.(\d)\.proj_in", rf"blocks.\1.projs.{b}"),
        (r"fusions\.(\d)\.proj_out", rf"blocks.\1.revert_projs.{b}"),
        (r"fusions\.(\d)\.norm", rf"blocks.\1.fusion.{b}.norm1"),
        (r"fusions\.(\d)\.attn", rf"blocks.\1.fusion.{b}.attn"),
    ]:
        if re.match(pattern, rest):
            key = re.sub("^" + pattern, replacement, rest)
    if key in tensors:
        return tensors[key]
    return torch.cat([tensors[key.replace("qkv", part)] for part in ("wq", "wk", "wv")])


@pytest.mark.parametrize("size, width, depth, heads", [(32, 256, 3, 4), (48, 24, 2, 3)])
def test_crossvit_equals_timm(size, width, depth, heads):
    oracle = CrossVit(
        img_size=size, patch_size=(4, 8), embed_dim=(width // 2, width), depth=[[1, 4, 0]] * depth,
        num_heads=(heads, heads), mlp_ratio=(4, 4, 1), num_classes=7,
    )  # fmt: skip
    actual = crossvit.CrossViT(7, image_size=size, width=width, depth=depth, heads=heads)
    assert_same_function(actual, oracle, size, from_timm_crossvit)


def from_torchvision_resnet(tensors, name):
    name = re.sub(r"blocks\.(\d)", lambda m: f"layer{int(m[1]) // 2 + 1}.{int(m[1]) % 2}", name)
    for module, n in (("stem", 1), ("conv1", 1), ("conv2", 2)):
        name = name.replace(f"{module}.0", f"conv{n}").replace(f"{module}.1", f"bn{n}")
    return tensors[name.replace("shortcut", "downsample").replace("head", "fc")]


def test_resnet_equals_torchvision():
    oracle = torchvision.models.resnet18(num_classes=10)
    oracle.conv1, oracle.maxpool = torch.nn.Conv2d(3, 64, 3, 1, 1, bias=False), torch.nn.Identity()
    assert_same_function(resnet.ResNet18(), oracle, 16, from_torchvision_resnet)


def test_parameter_counts():
    with torch.device("meta"):
        assert count_parameters(vit.ViT()) == 12_470_026
        assert count_parameters(vit.ViT(patch=8)) == 12_506_890
        assert count_parameters(resnet.ResNet18()) == 11_173_962
        assert count_parameters(crossvit.CrossViT()) == 11_535_380


def test_patches_have_no_order_but_their_position_vectors():
    model = perturb_parameters(vit.ViT(patch=8, width=32, depth=2, heads=2)).double()
    images, order = torch.randn(2, 3, 32, 32, dtype=torch.double), torch.randperm(16)
    patches = torch.nn.functional.unfold(images, 8, stride=8)
    shuffled = torch.nn.functional.fold(patches[:, :, order], 32, 8, stride=8)
    before = model(images)
    assert not torch.allclose(model(shuffled), before, atol=1e-4)
    model.pos_embed.data[:, 1:] = model.pos_embed.data[:, 1:][:, order]
    torch.testing.assert_close(model(shuffled), before)


def test_skip_rates_rise_linearly():
    model = vit.ViT(width=8, depth=5, heads=1, drop_path=0.2)
    assert [b.drop_path_rate for b in model.blocks] == pytest.approx([0, 0.05, 0.1, 0.15, 0.2])
    assert vit.get_drop_path_rates(0.3, 1) == [0]
    cross = crossvit.CrossViT(width=16, drop_path=0.2)
    for branch in (cross.small, cross.large):
        assert (
            branch.stages[0][0].drop_path_rate,
            branch.stages[-1][-1].drop_path_rate,
        ) == pytest.approx((0, 0.2))


@pytest.mark.parametrize("class_only", [False, True])
@pytest.mark.parametrize("skip", [0.1, 0.5])
def test_each_image_skips_the_whole_block_or_gets_it_scaled(skip, class_only):
    block, x, query_count = vit.Block(8, 2, skip), torch.randn(4000, 3, 8), class_only or None
    trained, whole = block(x, query_count), block.eval()(x, query_count)
    x = x[:, : trained.shape[1]]
    skipped = (trained == x).flatten(1).all(1)
    assert skipped.float().mean().item() == pytest.approx(skip, abs=0.03)
    torch.testing.assert_close((trained - x)[~skipped], (whole - x)[~skipped] / (1 - skip))
    assert not (whole == x).flatten(1).all(1).any()


def test_impossible_shapes_are_refused():
    with pytest.raises(ValueError, match="patch 5"):
        vit.ViT(patch=5)
    with pytest.raises(ValueError, match="5 heads"):
        vit.ViT(heads=5)


BARE = dict.fromkeys(MODERN_PARTS, False)


def randomize_parameters(model):
    """With no weight at zero, so that every branch counts."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def build_network(values):
    config = build_train_config(values)
    return classifier.build_network(config.model, config.model_kwargs, 32, 10)


def count_steps(values):
    return values["epochs"] * (50_000 // values["batch_size"])


def count_pflops(values):
    sizes = build_train_config(values).get_image_sizes(32)
    network = build_network(values)
    flops = sum(sizes.count(size) * classifier.count_flops(network, size) for size in set(sizes))
    return count_steps(values) / values["epochs"] * values["batch_size"] * flops / 1e15


def get_attention_weights(layer, x):
    [weights] = attention_weights.record_attention_weights(layer, x).values()
    return weights


def test_with_every_part_left_out_it_is_timms_vit_with_mean_pooling():
    timm = pytest.importorskip("timm")
    actual = randomize_parameters(modern.ModernViT(16, 4, 24, 3, 2, **BARE))
    expected = timm.models.VisionTransformer(
        16, 4, num_classes=10, embed_dim=24, depth=3, num_heads=2, class_token=False,
        global_pool="avg",
    )  # fmt: skip
    names = {"stem": "patch_embed.proj", "norm": "fc_norm"}
    weights = {}
    for name, tensor in actual.state_dict().items():
        first, dot, rest = name.partition(".")
        weights[names.get(first, first) + dot + rest] = tensor
    expected.load_state_dict(weights | {"pos_embed": actual.pos_embed.flatten(1, 2)})
    images = torch.randn(5, 3, 16, 16)
    torch.testing.assert_close(actual(images), expected(images))


def test_rope_scores_depend_on_the_step_between_tokens_and_on_nothing_else():
    rope, (q, k) = modern.Rope(5, 16), torch.randn(2, 1, 16).expand(2, 25, 16)
    torch.testing.assert_close(rope(q).norm(dim=1), q.norm(dim=1))
    scores = (rope(q) @ rope(k).T).view(5, 5, 5, 5)  # the query's row and column, then the key's
    torch.testing.assert_close(scores[1:, :, 1:], scores[:-1, :, :-1])
    torch.testing.assert_close(scores[:, 1:, :, 1:], scores[:, :-1, :, :-1])
    torch.testing.assert_close(scores[2, 2, 2, 2], q[0] @ k[0])
    assert len(scores[2, 2].round(decimals=3).unique()) == 25


def test_normalized_scores_ignore_the_size_of_the_weights():
    layer, x = (
        randomize_parameters(modern.Attention(3, 16, 2, rope=True, qk_norm=True)),
        torch.randn(2, 9, 16),
    )
    before = get_attention_weights(layer, x)
    for parameter in layer.qkv.parameters():
        parameter.data *= 50
    torch.testing.assert_close(get_attention_weights(layer, x), before, atol=1e-4, rtol=0)


def test_the_drawn_weights_are_those_that_the_layer_uses():
    layer = randomize_parameters(modern.Attention(18, 16, 2, rope=True, qk_norm=True))
    x = torch.randn(2, 18 * 18, 16)  # enough tokens for the fused kernel
    mixed = get_attention_weights(layer, x) @ layer.split_qkv(layer.qkv(x))[2]
    torch.testing.assert_close(layer(x), layer.proj(mixed.transpose(1, 2).flatten(2)))


def test_whitening_makes_the_filters_of_a_photograph_like_image_about_equally_loud():
    torch.manual_seed(0)
    line = 0.9 ** (torch.arange(32.0)[:, None] - torch.arange(32)).abs()
    smooth = torch.linalg.cholesky(line)
    noise = 0.85**0.5 * torch.randn(64, 1, 32, 32) + 0.15**0.5 * torch.randn(64, 3, 32, 32)
    images = smooth @ noise @ smooth.T

    def spread(conv):
        """The loudest direction's variance over the median one's."""
        nn.init.eye_(conv.weight.data.view(27, 27))
        outputs = conv(images)[..., 1:-1, 1:-1].movedim(1, 0).flatten(1)
        variances = torch.linalg.eigvalsh(outputs.cov())
        return variances.max() / variances.median()

    assert spread(modern.WhiteningConv(27)) < 10 and spread(nn.Conv2d(3, 27, 3, padding=1)) > 100


def test_a_slim_block_moves_weights_from_attention_to_the_mlp():
    def matrices(module):
        return sum(p.numel() for p in module.parameters() if p.ndim == 2)

    usual, slim = (modern.ModernViT(width=32, slim=slim).blocks[0] for slim in (False, True))
    assert matrices(slim) == matrices(usual) and 2 * matrices(slim.attn) == matrices(usual.attn)


def test_a_new_block_mixes_only_neighbors_and_only_within_a_channel():
    block = modern.ModernViT(width=8, depth=2, heads=2).blocks[0]
    for layer in (block.attn.proj, block.mlp.fc2):
        nn.init.zeros_(layer.bias)
    x, reached = torch.zeros(1, 8, 8, 8), torch.zeros(1, 8, 8, 8, dtype=torch.bool)
    x[0, 2, 5, 3], reached[0, 1:4, 4:7, 3] = 1, True
    assert torch.equal(block(x) != 0, reached)


@pytest.mark.parametrize(
    "size, patch, depth, tokens",
    [(32, 4, 5, [64, 64, 16, 16, 16]), (40, 8, 2, [25, 9]), (8, 1, 1, [16]), (16, 16, 2, [1, 1])],
)
def test_any_grid_merges_and_every_weight_learns(size, patch, depth, tokens):
    model, images = (
        randomize_parameters(modern.ModernViT(size, patch, 8, depth, 2, 7)),
        torch.randn(3, 3, size, size),
    )
    layers = attention_weights.record_attention_weights(model, images).values()
    assert [weights.shape[-1] for weights in layers] == tokens
    assert all(0 <= attention_weights.compute_entropy(weights) <= 1 for weights in layers)
    logits = model(images)
    logits.square().sum().backward()
    assert logits.shape == (3, 7) and all(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize(
    "shape", [dict(patch=5), dict(image_size=24, patch=6), dict(heads=3), dict(width=12)]
)
def test_a_shape_that_cannot_work_is_refused(shape):
    with pytest.raises(ValueError, match=r"patch|head"):
        modern.ModernViT(**shape)


def test_a_depthwise_convolution_is_counted_by_its_multiply_adds():
    network = nn.Sequential(nn.Conv2d(3, 12, 3, 2, 1), nn.Conv2d(12, 12, 3, padding=1, groups=12))
    first, second = 4 * 4 * 12 * 27, 4 * 4 * 12 * 9
    assert classifier.count_flops(network, 8) == 2 * (2 * first + 3 * second)


@pytest.mark.parametrize("name, budget", [("cpu", 0.1), ("fast", 1.0), ("best", 6.1)])
def test_a_preset_is_a_transformer_within_its_budget(name, budget):
    values = resolve_flags(["--preset", name])
    network, image = build_network(values).eval(), torch.zeros(1, 3, 32, 32)
    with FlopCounterMode(display=False) as forward, torch.no_grad():
        network(image)
    parts = forward.get_flop_counts().items()
    own = sum(sum(counts.values()) for part, counts in parts if part.endswith((".attn", ".mlp")))
    assert 2 / 3 <= own / forward.get_total_flops() < 1
    assert math.isclose(
        classifier.count_flops(network, 32), 3 * forward.get_total_flops(), rel_tol=0.02
    )
    assert count_pflops(values) <= budget and count_steps(values) <= 10_000


@pytest.mark.parametrize(
    "batch, dtype, fused",
    [(1, torch.bfloat16, False), (512, torch.bfloat16, True), (1, torch.float32, True)],
)
def test_long_attention_on_a_cpu_stores_its_weights_only_where_that_pays(batch, dtype, fused):
    q, k, v = torch.randn(3, batch, 1, 400, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    layer = vit.Attention(4, 1)
    layer.qkv = layer.proj = nn.Identity()
    softmax_calls = []
    layer.softmax.register_forward_hook(lambda *_: softmax_calls.append(1))
    actual = layer(torch.cat([q, k, v], dim=-1)[:, 0])[:, None]
    assert bool(softmax_calls) != fused
    exact = torch.softmax(q[:1].double() @ k[:1].double().mT / 2, -1) @ v[:1].double()
    torch.testing.assert_close(actual[:1].double(), exact, atol=0.03, rtol=0)


@pytest.mark.parametrize("width", [2, 7, 8])
def test_a_narrow_resnets_gradients_equal_float64s(width):
    network, images = resnet.ResNet18(width=width), torch.randn(16, 3, 16, 16)
    gradients = []
    for dtype in (torch.float32, torch.float64):
        loss = network.to(dtype)(images.to(dtype)).square().sum()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    for actual, exact in zip(*gradients, strict=True):
        assert (actual - exact).norm() < 0.05 * exact.norm()


def test_every_block_runs_the_forward_of_block_and_of_attention(monkeypatch):
    calls = []
    for cls in (vit.Block, vit.Attention):

        def record_call(self, *args, forward=cls.forward, **kwargs):
            calls.append(self)
            return forward(self, *args, **kwargs)

        monkeypatch.setattr(cls, "forward", record_call)
    model = vit.ViT(8, 4, 8, 3, 2)
    model(torch.randn(1, 3, 8, 8))
    assert calls == [module for block in model.blocks for module in (block, block.attn)]
