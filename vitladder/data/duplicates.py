"""Finds copies of images: identical pixels by their hash, re-encoded or resized ones by a sketch.

A sketch is a random projection of an 8x8 thumbnail, which approximately preserves distances. Two
images are copies if their distance is small in two ways: against the image's own contrast, and
against the distance to its other neighbors. The second test keeps apart images that are all alike,
such as digits, or photos from a fixed camera.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

THUMBNAIL_SIZE = 8
PROJECTION_DIM = 32
MAX_CONTRAST_RATIO = 0.15
MAX_NEIGHBOR_RATIO = 0.3
NEIGHBOR_RANK = 16  # an image with this many copies passes for a dense cluster
MIN_CONTRAST = 6 * (3 * THUMBNAIL_SIZE**2) ** 0.5  # so that rounding cannot hide a flat copy
CHUNK_ELEMENTS = 2**22

# Stored sketches depend on this matrix, so it comes from a hash, not from a random generator.
RANDOM_BYTES = hashlib.shake_128(b"sketch").digest(3 * THUMBNAIL_SIZE**2 * PROJECTION_DIM // 8)
RANDOM_BITS = torch.tensor(np.unpackbits(np.frombuffer(RANDOM_BYTES, np.uint8)))
PROJECTION = (2.0 * RANDOM_BITS - 1).view(-1, PROJECTION_DIM) / PROJECTION_DIM**0.5


@dataclass(frozen=True)
class ImageIndex:
    """Identifies a set of images without holding them. Older models have hashes but no sketches."""

    hashes: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    sketches: Tensor = field(default_factory=lambda: torch.zeros(0, PROJECTION_DIM + 1).half())

    def merge(self, other: "ImageIndex") -> "ImageIndex":
        sketches = torch.cat([self.sketches, other.sketches])
        if len(self.sketches) and len(other.sketches):
            sketches = sketches.unique(dim=0)
        return ImageIndex(torch.cat([self.hashes, other.hashes]).unique(), sketches)

    def contains(self, hashes: Tensor, sketches: Tensor) -> Tensor:
        """For each image: whether it, or a copy of it, is in the index."""
        is_contained = torch.isin(hashes, self.hashes)
        unmatched = (~is_contained).nonzero()[:, 0]
        query_indices, _ = find_copies(sketches[unmatched], self.sketches)
        is_contained[unmatched[query_indices]] = True
        return is_contained


def compute_sketches(images: Tensor) -> Tensor:
    """uint8 (N, 3, H, W) -> fp16 (N, PROJECTION_DIM + 1). The last column is the contrast."""
    sketches = []
    for chunk in images.split(1024):
        pixels = F.interpolate(chunk, THUMBNAIL_SIZE, mode="bicubic", antialias=True).float()
        luma = 0.299 * pixels[:, :1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:]
        pixels = (pixels + luma) / 2  # codecs preserve chroma less well than luma
        contrast = (pixels - pixels.mean((2, 3), keepdim=True)).flatten(1).norm(dim=1, keepdim=True)
        sketches.append(torch.cat([pixels.flatten(1) @ PROJECTION, contrast], dim=1).half())
    return torch.cat(sketches)


def compute_squared_distances(queries: Tensor, references: Tensor) -> Iterator[Tensor]:
    """Between sketches: the rows of the (queries, references) matrix, a chunk at a time."""
    q, r = queries[:, :-1].float(), references[:, :-1].float()
    # |q - r|^2 = -2 q . r + |q|^2 + |r|^2, which is a single product of these two matrices.
    left = torch.column_stack([-2 * q, q.square().sum(1), torch.ones(len(q))])
    right = torch.column_stack([r, torch.ones(len(r)), r.square().sum(1)])
    for chunk in left.split(max(CHUNK_ELEMENTS // len(right), 1)):
        yield chunk @ right.T


def get_contrast_limits(sketches: Tensor) -> Tensor:
    """The squared distance from each sketch under which another passes the first test."""
    return (MAX_CONTRAST_RATIO * sketches[:, -1].float().clamp(min=MIN_CONTRAST)) ** 2


def find_candidates(queries: Tensor, references: Tensor) -> Tensor:
    """The indices of the queries that pass the first test, which is the cheap one."""
    if not len(references):
        return torch.zeros(0, dtype=torch.int64)
    nearest = [distances.amin(1) for distances in compute_squared_distances(queries, references)]
    return (torch.cat(nearest) < get_contrast_limits(queries)).nonzero()[:, 0]


def find_copies(queries: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair of sketches that are copies, as indices into `queries` and into `references`."""
    candidates = find_candidates(queries, references)
    if not len(candidates):
        return candidates, candidates
    has_neighbors = len(references) >= 4
    rank = min(NEIGHBOR_RANK, len(references) // 2 + 1) if has_neighbors else len(references)
    chunks = compute_squared_distances(queries[candidates], references)
    nearest = [distances.topk(rank, largest=False) for distances in chunks]
    distances = torch.cat([chunk.values for chunk in nearest])  # (candidates, rank), ascending
    reference_indices = torch.cat([chunk.indices for chunk in nearest])

    is_copy = distances < get_contrast_limits(queries[candidates])[:, None]
    if has_neighbors:
        is_copy &= distances < MAX_NEIGHBOR_RATIO**2 * distances[:, -1:]
    return candidates[is_copy.nonzero()[:, 0]], reference_indices[is_copy]
