"""A pretrained baseline for a finished run: python -m benchmarks.pretrained RUN

It fits a linear head on a frozen ImageNet ResNet-18, which timm downloads, and scores it on the
run's own splits.
"""

import sys
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from vitladder.data.splits import load_splits
from vitladder.runs.config import read_config


@torch.no_grad()
def main() -> None:
    splits = load_splits(read_config(Path(sys.argv[1])).get_data_config())
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def compute_features(images: Tensor) -> Tensor:
        batches = (F.interpolate(x / 255, 224, mode="bicubic") for x in images.split(50))
        return F.normalize(torch.cat([network((x - mean) / std) for x in batches]))

    features, targets = (
        compute_features(splits.train.images),
        F.one_hot(splits.train.labels).float(),
    )
    center = features.mean(0)
    features -= center
    gram = features.T @ features + torch.eye(features.shape[1])  # ridge regression, penalty 1
    head = torch.linalg.solve(gram, features.T @ targets)
    predictions = ((compute_features(splits.eval.images) - center) @ head).argmax(1)
    print(f"accuracy {(predictions == splits.eval.labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
