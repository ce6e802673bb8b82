"""CrossViT (Chen, Fan and Panda, 2021, "Cross-Attention Multi-Scale Vision Transformer").

Small patches resolve detail but make many tokens; large ones are cheap but coarse. So run two
ViTs side by side, a narrow one on small patches and a wide one on large patches. After each stage,
each class token attends to the other branch's patches, which costs one query.

Shapes: B images, N tokens, D channels, H heads of E channels.
"""

import torch
from torch import Tensor, nn

from vitladder import vit


class CrossAttention(nn.Module):
    """(B, N, D) -> (B, 1, D): the first token is the only query. Independent of vit.Attention.

    One query needs no keys or values computed: q . (W_k x) is (q W_k) . x, and the mean of the
    values is the value of the mean. The key's bias shifts all scores alike, which softmax ignores.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.softmax = nn.Softmax(dim=-1)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q_weight, k_weight, v_weight = self.qkv.weight.unflatten(0, (3, self.heads, -1))
        q_bias, _, v_bias = self.qkv.bias.view(3, self.heads, -1)
        q = torch.einsum("bd,hed->bhe", x[:, 0], q_weight) + q_bias
        scores = torch.einsum("bhe,hed->bhd", q / q.shape[-1] ** 0.5, k_weight) @ x.mT
        weights = self.softmax(scores[:, :, None])  # (B, H, 1, N)
        output = torch.einsum("bhd,hed->bhe", weights[:, :, 0] @ x, v_weight) + v_bias
        return self.proj(output.flatten(1))[:, None]


def make_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    norm = vit.make_layer_norm(in_channels)
    return nn.Sequential(norm, nn.GELU(), nn.Linear(in_channels, out_channels))


class Fusion(nn.Module):
    """Updates the class token of `tokens` by attending to the patches of `context`."""

    def __init__(self, width: int, context_width: int, context_grid_size: int, heads: int) -> None:
        super().__init__()
        self.num_prefix_tokens = 1  # the layout of the tokens that `attn` sees
        self.grid_size = context_grid_size
        self.proj_in = make_projection(width, context_width)
        self.norm = vit.make_layer_norm(context_width)
        self.attn = CrossAttention(context_width, heads)
        self.proj_out = make_projection(context_width, width)

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        cls_token = self.proj_in(tokens[:, :1])  # (B, 1, context_width)
        cls_token = cls_token + self.attn(self.norm(torch.cat([cls_token, context[:, 1:]], dim=1)))
        return torch.cat([self.proj_out(cls_token), tokens[:, 1:]], dim=1)


class Branch(nn.Module):
    """A ViT split into stages. `CrossViT.forward` runs them."""

    def __init__(
        self,
        image_size: int,
        stage_count: int,
        heads: int,
        num_classes: int,
        drop_path: float,
        *,
        patch: int,
        width: int,
        context_patch: int,
        context_width: int,
        blocks_per_stage: int,
    ) -> None:
        super().__init__()
        self.patch_embed = vit.PatchEmbed(image_size, patch, width)
        self.num_prefix_tokens = 1
        self.grid_size = self.patch_embed.grid_size
        self.cls_token = vit.make_normal_parameter(1, 1, width)
        self.pos_embed = vit.make_normal_parameter(1, 1 + self.grid_size**2, width)
        rates = vit.get_drop_path_rates(drop_path, stage_count * blocks_per_stage)
        blocks = [vit.Block(width, heads, rate) for rate in rates]
        self.stages = nn.ModuleList(
            nn.Sequential(*blocks[start : start + blocks_per_stage])
            for start in range(0, len(blocks), blocks_per_stage)
        )
        self.fusions = nn.ModuleList(
            Fusion(width, context_width, image_size // context_patch, heads)
            for _ in range(stage_count)
        )
        self.norm = vit.make_layer_norm(width)
        self.head = nn.Linear(width, num_classes)

    def embed_images(self, images: Tensor) -> Tensor:
        return vit.add_cls_and_pos_embed(self.patch_embed(images), self.cls_token, self.pos_embed)

    def compute_logits(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(tokens[:, 0]))


class CrossViT(nn.Module):
    """Float images (B, 3, image_size, image_size) -> logits (B, num_classes).

    `patch` is the small patch and `width` the large branch's; `depth` counts stages.
    """

    def __init__(
        self,
        num_classes: int = 10,
        *,
        image_size: int = 32,
        patch: int = 4,
        width: int = 256,
        depth: int = 3,
        heads: int = 4,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        if width % 2:
            raise ValueError(f"the small branch has half of the width, so {width} must be even")
        self.depth = depth
        shared_args = (image_size, depth, heads, num_classes, drop_path)
        self.small = Branch(
            *shared_args,
            patch=patch,
            width=width // 2,
            context_patch=2 * patch,
            context_width=width,
            blocks_per_stage=1,
        )
        self.large = Branch(
            *shared_args,
            patch=2 * patch,
            width=width,
            context_patch=patch,
            context_width=width // 2,
            blocks_per_stage=4,
        )

    def forward(self, images: Tensor) -> Tensor:
        small, large = self.small.embed_images(images), self.large.embed_images(images)
        for i in range(self.depth):
            small, large = self.small.stages[i](small), self.large.stages[i](large)
            # Both directions read the tokens as they were before the fusion.
            small, large = self.small.fusions[i](small, large), self.large.fusions[i](large, small)
        return (self.small.compute_logits(small) + self.large.compute_logits(large)) / 2
