"""Muon (Jordan et al., 2024): momentum, with each matrix's update orthogonalized.

A layer's gradient is dominated by a few singular directions, so an ordinary step learns those and
little else. Muon sets all the singular values of the update to about 1, so the weak directions are
learned as fast as the strong. It is for hidden layers; the other parameters need another optimizer.

The updates are those of torch.optim.Muon. This one also takes convolutions, as a matrix with a row
for each output channel, and batches all the parameters of one shape.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on (count, rows, columns): singular values go to about 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    X = matrices.mT if is_tall else matrices  # so that X @ X.mT is the smaller square
    X = X / X.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):  # each maps a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5
        A = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(A, A, A, beta=-4.775, alpha=2.0315), X, beta=3.4445)
    return X.mT if is_tall else X


class Muon(torch.optim.Optimizer):
    """`dtype` is that of the orthogonalization, for which bf16 is precise enough."""

    def __init__(
        self,
        params: Iterable[Tensor],
        *,
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        params_by_shape: dict[torch.Size, list[Tensor]] = {}
        for parameter in params:
            params_by_shape.setdefault(parameter.shape, []).append(parameter)
        groups = [{"params": group} for group in params_by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype
        self.streams: list[torch.cuda.Stream] = []

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr = self.param_groups[0]["lr"]
        if not (isinstance(lr, Tensor) and lr.is_cuda):
            for group in self.param_groups:
                self.update_group(group)
            return
        # For a CUDA graph: the groups' kernels are tiny, so they run on parallel streams.
        self.streams = self.streams or [torch.cuda.Stream() for _ in self.param_groups]
        for group, stream in zip(self.param_groups, self.streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.update_group(group)
        for stream in self.streams:
            torch.cuda.current_stream().wait_stream(stream)

    def update_group(self, group: dict) -> None:
        params, lr, momentum = group["params"], group["lr"], group["momentum"]
        # A frozen parameter has no gradient. It keeps its row of the batch, and is not updated.
        trainable = [index for index, p in enumerate(params) if p.grad is not None]
        if not trainable:
            return
        gradients = torch.stack(
            [(torch.zeros_like(p) if p.grad is None else p.grad).flatten(1) for p in params]
        )
        state = self.state[params[0]]  # the first parameter holds the whole group's state
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradients)
        state["momentum_buffer"].lerp_(gradients, 1 - momentum)
        nesterov_update = gradients.lerp_(state["momentum_buffer"], momentum)

        _, rows, columns = nesterov_update.shape
        step_size = lr * max(1, rows / columns) ** 0.5  # an equal update norm for each output
        updates = orthogonalize(nesterov_update.to(self.dtype))
        if isinstance(step_size, Tensor):  # as in a CUDA graph; `alpha` takes only a number
            updates, step_size = updates.float().contiguous() * step_size, 1
        updates = updates.unflatten(2, params[0].shape[1:])
        params = [params[index] for index in trainable]
        torch._foreach_mul_(params, 1 - lr * group["weight_decay"])  # one kernel for the group
        torch._foreach_sub_(params, [updates[index] for index in trainable], alpha=step_size)


def get_muon_params(model: nn.Module) -> list[Tensor]:
    """The matrices that map channels to channels: not the head, nor a depthwise convolution."""
    return [
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and "head" not in name.split(".")
    ]
