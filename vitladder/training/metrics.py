"""An epoch's training metrics, the evaluation metrics, and the run's result."""

import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vitladder import classifier, console, settings
from vitladder.data.splits import Splits
from vitladder.files import JsonObject
from vitladder.runs.writer import RunWriter
from vitladder.runtime import devices, distributed
from vitladder.training import attention_weights
from vitladder.training.setup import BatchPlan, sum_flops_over_epochs

PROBE_PIXELS = 2**14  # the attention entropy is measured on 16 images of 32 x 32
MAX_CLASS_RATIO = 1.5  # beyond it, the classes count as imbalanced


class EpochMeter:
    """Sums (loss, accuracy) on the device, and synchronizes with it only once a second."""

    def __init__(self, epoch: int, plan: BatchPlan, device: torch.device) -> None:
        self.epoch, self.plan = epoch, plan
        self.sums = torch.zeros(2, device=device)
        self.step_count = 0
        self.start_time = self.last_sync_time = time.perf_counter()

    def update(self, loss_and_accuracy: Tensor) -> None:
        self.sums += loss_and_accuracy
        self.step_count += 1
        if time.perf_counter() - self.last_sync_time > 1:
            loss = self.sums[0].item() / self.step_count
            self.check_finite(loss)
            self.last_sync_time = time.perf_counter()
            seconds_per_step = (self.last_sync_time - self.start_time) / self.step_count
            remaining_seconds = seconds_per_step * (self.plan.steps_per_epoch - self.step_count)
            console.print_progress(
                f"epoch {self.epoch}  step {self.step_count}/{self.plan.steps_per_epoch}  "
                f"loss {loss:.3f}  {self.plan.batch_size / seconds_per_step:,.0f} images/s  "
                f"{console.format_duration(remaining_seconds)} left in this epoch"
            )

    def compute_means(self, model: classifier.Classifier) -> JsonObject:
        sums = distributed.all_reduce_sum(self.sums)
        loss, accuracy = (sums / (self.step_count * distributed.get_world_size())).tolist()
        # The last update may have made the weights non-finite, which no loss shows yet.
        weight_norm = torch.nn.utils.get_total_norm([p.detach() for p in model.parameters()])
        self.check_finite(loss + weight_norm.item())
        return {"train_loss": round(loss, 5), "train_acc": round(100 * accuracy, 3)}

    def get_elapsed_seconds(self) -> float:
        return round(time.perf_counter() - self.start_time, 4)

    def check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            kept = f"The checkpoint of epoch {self.epoch - 1} is kept. " if self.epoch > 1 else ""
            raise console.UserError(
                f"the loss is not finite in epoch {self.epoch}. {kept}"
                "Try a lower --lr or a longer --warmup"
            )


def compute_eval_metrics(logits: Tensor, labels: Tensor, splits: Splits) -> JsonObject:
    """From this process's shard of the evaluation split."""
    predictions = logits.argmax(1)
    sums = [(predictions == labels).sum(), F.cross_entropy(logits, labels, reduction="sum")]
    correct_count, loss = distributed.all_reduce_sum(torch.stack(sums)).tolist()
    metrics = {
        f"{splits.eval_name}_acc": round(100 * correct_count / len(splits.eval), 4),
        f"{splits.eval_name}_loss": round(loss / len(splits.eval), 5),
    }
    if settings.is_builtin_name(splits.config.data):
        return metrics
    classes = splits.train.classes
    counts = distributed.all_reduce_sum(count_by_class(labels, predictions, len(classes)))
    if is_imbalanced(counts[0]) or is_imbalanced(splits.train.labels.bincount()):
        metrics |= compute_balance_metrics(counts, classes)
    return metrics


def count_by_class(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """(3, classes): each class's images, its correct predictions, and all its predictions."""
    rows = (labels, labels[labels == predictions], predictions)
    return torch.stack([row.bincount(minlength=class_count) for row in rows])


def is_imbalanced(class_sizes: Tensor) -> bool:
    return bool(class_sizes.max() > MAX_CLASS_RATIO * class_sizes[class_sizes > 0].min())


def compute_balance_metrics(counts: Tensor, classes: list[str]) -> JsonObject:
    """With imbalanced classes, always predicting the majority class has a high accuracy."""
    sizes, correct, predicted = counts.cpu().double()
    is_present = sizes > 0
    return {
        "balanced_acc": round(100 * (correct / sizes)[is_present].mean().item(), 2),
        "majority_share": round(100 * (sizes.max() / sizes.sum()).item(), 2),
        "never_predicted": [classes[i] for i in (is_present & (predicted == 0)).nonzero()[:, 0]],
    }


def format_balance_metrics(metrics: JsonObject) -> str:
    text = (
        f"imbalanced classes: balanced accuracy {metrics['balanced_acc']:.2f}%; "
        f"always predicting the majority class scores {metrics['majority_share']:.2f}%"
    )
    if metrics["never_predicted"]:
        text += f"; never predicted: {console.format_list(metrics['never_predicted'])}"
    return text


def make_entropy_probe(model: classifier.Classifier, splits: Splits) -> Callable[[], Tensor] | None:
    """Measures each layer's attention entropy on a few training images. None without attention."""
    if not attention_weights.find_softmax_modules(model):
        return None
    count = max(PROBE_PIXELS // splits.config.image_size**2, 1)
    stride = max(len(splits.train) // count, 1)
    images = splits.train.images[::stride][:count].to(model.mean.device, copy=True)

    def compute_attention_entropy() -> Tensor:
        with torch.compiler.set_stance("force_eager"):  # a compiled block would skip the hooks
            layers = attention_weights.record_attention_weights(model, images).values()
        return torch.stack([attention_weights.compute_entropy(weights) for weights in layers])

    return compute_attention_entropy


def compute_costs(model: classifier.Classifier, plan: BatchPlan, run: RunWriter) -> JsonObject:
    epoch_size = plan.steps_per_epoch * plan.batch_size
    image_count = plan.total_steps * plan.batch_size
    seconds = sum(entry["seconds"] for entry in run.log)
    return {
        "params": model.count_parameters(),
        "train_seconds": round(seconds, 2),
        "compile_seconds": round(run.compile_seconds, 2),
        "images_per_second": round(image_count / seconds, 1),
        "pflops": epoch_size * sum_flops_over_epochs(model, plan.image_sizes) / 1e15,
        "peak_memory_mb": devices.get_peak_memory_mb(model.mean.device),
    }
