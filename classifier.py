"""A network together with its class names, image size and normalization: what model.pt holds."""

import hashlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import vitladder
from vitladder import console, settings
from vitladder.data import arrays, image_io
from vitladder.data.duplicates import ImageIndex
from vitladder.runs import checkpoint, migrate
from vitladder.runtime import attention_kernels

FLAG_TYPES = (bool, int, float, str)


@dataclass(frozen=True)
class ModelConfig:
    model: str
    model_kwargs: Mapping[str, object]
    image_size: int
    classes: list[str]
    mean: list[float]
    std: list[float]
    levels: image_io.IntensityRanges | None = None
    resize_mode: str = "squash"
    # Hashes of the images that it or a parent was trained on, and of the parents' alone.
    trained_on: Tensor | None = None
    seen: Tensor | None = None
    # Their sketches, which also identify re-encoded copies. Models of earlier formats have none.
    trained_on_sketches: Tensor = field(default_factory=lambda: ImageIndex().sketches)
    seen_sketches: Tensor = field(default_factory=lambda: ImageIndex().sketches)

    def get_training_images(self) -> ImageIndex:
        if self.trained_on is None:
            return ImageIndex()
        return ImageIndex(self.trained_on, self.trained_on_sketches)

    def get_parent_images(self) -> ImageIndex:
        return ImageIndex() if self.seen is None else ImageIndex(self.seen, self.seen_sketches)


def get_network_class(model: str) -> Callable[..., nn.Module]:
    module_name, class_name = settings.MODELS[model][0].split(".")
    return getattr(vitladder.import_module(module_name), class_name)


def get_default_kwargs(model: str) -> settings.FlagValues:
    """The constructor's keywords that a flag can set, with their defaults. None means unset."""
    parameters = inspect.signature(get_network_class(model)).parameters.values()
    defaults = {
        parameter.name: parameter.default if isinstance(parameter.default, FLAG_TYPES) else None
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    return settings.omit_keys(defaults, "image_size", "num_classes")


def build_network(
    model: str, model_kwargs: Mapping[str, object], image_size: int, num_classes: int
) -> nn.Module:
    """The constructor gets `image_size` and `num_classes` if it names them."""
    network_class, kwargs = get_network_class(model), settings.drop_none(model_kwargs)
    for name, value in (("image_size", image_size), ("num_classes", num_classes)):
        if name in inspect.signature(network_class).parameters:
            kwargs[name] = value
    return network_class(**kwargs)


class Classifier(nn.Module):
    """uint8 images (B, 3, size, size) -> logits (B, classes)."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.classes = config.classes
        self.network = build_network(
            config.model, config.model_kwargs, config.image_size, len(config.classes)
        )
        attention_kernels.disable_if_edited(self.network)
        self.register_buffer("mean", 255 * torch.tensor(config.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(config.std).view(3, 1, 1))

    @property
    def spec(self) -> checkpoint.StateDict:
        """The config as model.pt stores it, with the constructor's keywords at the top level."""
        return settings.omit_keys(vars(self.config), "model_kwargs") | dict(
            self.config.model_kwargs
        )

    def normalize(self, images: Tensor) -> Tensor:
        """Each channel to zero mean and unit standard deviation over the training images."""
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8:  # floats may range to 1 or to 255, or be normalized
            raise TypeError(
                f"expected uint8 pixels from 0 to 255, got {images.dtype}. "
                "For floats from 0 to 1, pass (255 * images).round().byte()"
            )
        return self.network(self.normalize(images))

    def predict(self, images: object, batch_size: int = 128) -> Tensor:
        """Probabilities (N, classes), on the CPU. The images are resized as in training.

        `images` is a path, a Pillow image, a uint8 array or tensor, a batch, or a list of those.
        """
        sources = arrays.to_image_sources(images, is_gray_model=len(set(self.config.mean)) == 1)
        outputs = [torch.zeros(0, len(self.classes))]
        for pixels, _ in self.load_batches(sources, batch_size):
            outputs.append(compute_logits(self.eval(), pixels, self.mean.device, batch_size).cpu())
        return torch.cat(outputs).softmax(1)

    def load_batches(
        self,
        sources: Sequence[image_io.ImageSource],
        batch_size: int,
        on_error: Callable[[int, str], None] | None = None,
    ) -> Iterator[tuple[Tensor, dict[int, image_io.DecodedImage]]]:
        """Batches of pixels, each with its decoded images by their index in `sources`."""
        config, batch = self.config, {}
        decoded = image_io.decode_images(sources, config.image_size, config.resize_mode)
        for index, image in enumerate(decoded):
            if not isinstance(image, str):
                batch[index] = image
                if image.is_blank:
                    print(f"note: {sources[index]} is {image_io.BLANK_REASON}", file=sys.stderr)
            elif on_error:
                on_error(index, image)
            else:
                raise console.UserError(f"{sources[index]}: {image}")
            if len(batch) == batch_size or (batch and index == len(sources) - 1):
                yield image_io.stack_images(list(batch.values()), config.levels), batch
                batch = {}

    @torch.no_grad()
    def recalibrate_batch_norm(self, batches: list[Tensor]) -> None:
        """Set the running statistics to their mean over `batches`, with no stochastic depth."""
        norms = [module for module in self.eval().modules() if isinstance(module, nn.BatchNorm2d)]
        if not norms:
            return
        momenta = [norm.momentum for norm in norms]
        for count, images in enumerate(batches, 1):
            for norm in norms:
                norm.train().momentum = 1 / count
            self(images)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def count_training_flops(self, image_size: int | None = None) -> int:
        config = self.config
        network = build_network(
            config.model, config.model_kwargs, config.image_size, len(config.classes)
        )
        return count_flops(network, image_size or config.image_size)

    def hash_weights(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:12]

    def serialize(self) -> checkpoint.StateDict:
        """The content of model.pt."""
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        return self.spec | {"weights": weights}


def deserialize(stored: checkpoint.StateDict) -> Classifier:
    """A keyword that is newer than the stored model gets its default."""
    defaults = get_default_kwargs(stored["model"])
    model_kwargs = {name: stored.get(name, default) for name, default in defaults.items()}
    fields = {
        name: stored[name] for name in settings.get_field_names(ModelConfig) if name in stored
    }
    model = Classifier(ModelConfig(model_kwargs=model_kwargs, **fields))
    model.network.load_state_dict(stored["weights"])
    return model.eval()


def load(run: str | Path) -> Classifier:
    """From a finished run's directory, or from its model.pt alone. On the CPU, in eval mode."""
    path = Path(run) if Path(run).is_file() else Path(run, "model.pt")
    if not path.exists() and path.with_name("config.json").exists():
        raise console.UserError(f"{run} has no model.pt: if it is unfinished, train.py --resume it")
    stored = checkpoint.load_tensors(path)
    try:
        return deserialize(migrate.migrate_model(stored))
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise console.UserError(f"{path} holds no model that fits this code") from None


@torch.no_grad()
def compute_logits(
    model: Callable[[Tensor], Tensor], images: Tensor, device: torch.device, batch_size: int
) -> Tensor:
    """The last batch is padded to the others' shape, so that a compiled model compiles once."""
    outputs: list[Tensor] = []
    for batch in images.split(batch_size):
        batch, count = batch.to(device), len(batch)
        if outputs and count < batch_size:
            batch = torch.cat([batch, batch.new_zeros(batch_size - count, *batch.shape[1:])])
        outputs.append(model(batch)[:count].float())
    return torch.cat(outputs)


def count_convolution_backward_flops(
    output: torch.Size, _input: torch.Size, weight: torch.Size, *options: Any, **_: Any
) -> int:
    """Each gradient costs what the convolution did. torch's own rule ignores the groups."""
    needs_input_grad, needs_weight_grad, _needs_bias_grad = options[-1]
    return 2 * math.prod(output) * math.prod(weight[1:]) * (needs_input_grad + needs_weight_grad)


def count_flops(network: nn.Module, image_size: int) -> int:
    """For one image, forward and backward, by torch's counter."""
    rules = {torch.ops.aten.convolution_backward: count_convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=rules)
    with sdpa_kernel(SDPBackend.MATH), counter:  # it cannot see inside a CPU's fused attention
        network.eval()(torch.zeros(1, 3, image_size, image_size)).sum().backward()
    return counter.get_total_flops()
