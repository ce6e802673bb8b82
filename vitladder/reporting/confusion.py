"""Accuracy by class, and the confusion matrix, as text."""

from collections import Counter

import torch

from vitladder.training import metrics

MAX_MATRIX_CLASSES = 20  # beyond that, only each class's most frequent mistakes are listed


def format_confusion_matrix(counts: Counter[tuple[int, int]], classes: list[str]) -> str:
    """`counts` has the number of images for each (true label, predicted label)."""
    labels, total = range(len(classes)), counts.total()
    is_matrix = len(classes) <= MAX_MATRIX_CLASSES
    name_width = max(map(len, [*classes, "class"]))
    cell_width = len(str(max(total, len(classes)))) + 1
    header = "predicted as"
    if is_matrix:
        header = "".join(f"{label:{cell_width}}" for label in labels) + "  <- predicted"
    lines = [f"    {'class':{name_width}}  images  accuracy  {header}"]
    for true_label, name in enumerate(classes):
        row = [counts[true_label, label] for label in labels]
        accuracy = f"{row[true_label] / sum(row):.1%}" if sum(row) else "-"
        if is_matrix:
            cells = "".join(f"{count:{cell_width}}" for count in row)
        else:
            mistakes = Counter({classes[i]: row[i] for i in labels if i != true_label and row[i]})
            cells = ", ".join(f"{other} ({count})" for other, count in mistakes.most_common(3))
        lines.append(f"{true_label:3} {name:{name_width}}  {sum(row):6}  {accuracy:>8}  {cells}")

    true_labels, predictions = torch.tensor(list(counts.elements())).unbind(1)
    class_counts = metrics.count_by_class(true_labels, predictions, len(classes))
    if metrics.is_imbalanced(class_counts[0]):
        balance = metrics.compute_balance_metrics(class_counts, classes)
        lines.append(metrics.format_balance_metrics(balance))
    correct_count = sum(counts[label, label] for label in labels)
    accuracy_percent = round(100 * correct_count / total, 4)  # as result.json rounds it
    lines.append(f"accuracy {accuracy_percent:.2f}% ({correct_count} of {total})")
    return "\n".join(lines)
