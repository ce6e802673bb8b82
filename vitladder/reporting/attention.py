"""Attention weights laid out on the image: what a token attends to, and how far away.

The mean attention distance shows whether early heads have learned to attend locally, as a
convolution must (Dosovitskiy et al., 2021).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitladder import classifier, console
from vitladder.runtime.attention_kernels import find_token_layout
from vitladder.training import attention_weights
from vitladder.training.finetune import get_position_grid_size


@dataclass(frozen=True)
class AttentionLayer:
    title: str
    weights: Tensor  # (B, heads, queries, keys)
    num_prefix_tokens: int
    grid_size: int

    @property
    def has_patch_queries(self) -> bool:
        return self.weights.shape[2] == self.weights.shape[3]

    def get_patch_weights(self) -> Tensor:
        """(B, heads, patches, patches)"""
        return self.weights[:, :, self.num_prefix_tokens :, self.num_prefix_tokens :]

    def get_readout_maps(self) -> Tensor:
        """(B, heads, grid, grid) for what the head reads: the class token, or the mean token."""
        weights = self.weights[:, :, 0] if self.num_prefix_tokens else self.weights.mean(2)
        return weights[..., self.num_prefix_tokens :].unflatten(-1, (self.grid_size, -1))


def has_attention(model: classifier.Classifier) -> bool:
    return bool(attention_weights.find_softmax_modules(model))


def format_layer_title(name: str) -> str:
    """network.small.stages.1.0.attn -> small stage 1 0"""
    return " ".join(part.removesuffix("s") for part in name.split(".")[1:-1])


def record_layers(model: classifier.Classifier, images: Tensor) -> list[AttentionLayer]:
    """For uint8 images (B, 3, size, size), in the order of execution."""
    if not has_attention(model):
        raise console.UserError(f"a {model.config.model} has no attention")
    layers = []
    recorded = attention_weights.record_attention_weights(
        model.eval(), images.to(model.mean.device)
    )
    for name, weights in recorded.items():
        layout = find_token_layout(model, name)
        if layout is None or layout[0] + layout[1] ** 2 != weights.shape[-1]:
            raise console.UserError(
                f"{name} attends to {weights.shape[-1]} tokens, which must be num_prefix_tokens + "
                f"grid_size ** 2. Declare both on the model; it has {layout or 'neither'}"
            )
        layers.append(AttentionLayer(format_layer_title(name), weights.cpu(), *layout))
    return layers


def compute_distances(layers: list[AttentionLayer], image_size: int) -> dict[str, Tensor]:
    """For each layer in which patches attend: each head's mean attention distance, in pixels."""
    distances = {}
    for layer in layers:
        if layer.has_patch_queries:
            coordinates = torch.arange(layer.grid_size) * (image_size / layer.grid_size)
            centers = torch.cartesian_prod(coordinates, coordinates)  # (patches, 2)
            pair_distances = (centers[:, None] - centers).norm(dim=-1)
            weights = layer.get_patch_weights()
            distances[layer.title] = (weights * pair_distances).sum((0, 2, 3)) / weights.sum(
                (0, 2, 3)
            )
    return distances


def measure_distances(model: classifier.Classifier, images: Tensor) -> dict[str, Tensor]:
    """Averaged over the images, one at a time: the weights of a batch can take gigabytes."""
    size = model.config.image_size
    rows = [compute_distances(record_layers(model, image[None]), size) for image in images]
    return {title: torch.stack([row[title] for row in rows]).mean(0) for title in rows[0]}


def get_position_grids(model: classifier.Classifier) -> dict[str, Tensor]:
    """The patches' learned position embeddings (grid, grid, D), by the name of their branch."""
    grids = {}
    for name, parameter in model.network.named_parameters():
        module_name, _, attribute = name.rpartition(".")
        if attribute == "pos_embed":
            size = get_position_grid_size(model.network, name)
            embeddings = parameter.detach().cpu().flatten(0, -2)
            grids[module_name] = embeddings[-size * size :].view(size, size, -1)
    return grids


def compute_position_similarity(grid: Tensor) -> Tensor:
    """(S, S, D) -> (S, S, S, S): the cosine between each pair of positions."""
    unit_vectors = F.normalize(grid, dim=-1)
    return torch.einsum("abd,ijd->abij", unit_vectors, unit_vectors)


def compute_occlusion_map(model: classifier.Classifier, image: Tensor) -> tuple[int, float, Tensor]:
    """The predicted label, its probability, and a (9, 9) map.

    The map is how far that label's logit margin falls when a square a quarter wide is hidden there.
    """
    coordinates = (torch.arange(image.shape[-1]) + 0.5) / image.shape[-1]
    is_near = (coordinates - torch.linspace(0, 1, 9)[:, None]).abs() < 1 / 8  # (9, size)
    masks = (is_near[:, None, :, None] & is_near[None, :, None, :]).flatten(0, 1)[:, None]
    views = torch.where(masks, image.flatten(1).median(1).values.view(3, 1, 1), image)
    batch = torch.cat([image[None], views])
    logits = classifier.compute_logits(model.eval(), batch, model.mean.device, len(batch)).cpu()
    probability, label = logits[0].softmax(0).max(0)
    logit_margin = logits[:, label] - logits.mean(1)
    drop = (logit_margin[0] - logit_margin[1:]).clamp(min=0)
    return int(label), float(probability), drop.view(9, 9)
