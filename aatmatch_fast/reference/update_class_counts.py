"""The count of confident predictions per class."""

import torch
from torch import Tensor


@torch.no_grad()
def update_class_counts(logits: Tensor, index: Tensor, table: Tensor, counts: Tensor, tau: float) -> None:
    """Eq. 2: each image's entry becomes its predicted class if the probability is > τ, and −1 if not."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    predicted = torch.where(logits.softmax(1).amax(1) > tau, logits.argmax(1), -1)

    # An image that is in the batch twice takes its last row, and is counted once.
    rows = torch.arange(len(index), device=index.device)
    last = torch.empty_like(table).scatter_reduce_(0, index, rows, "amax", include_self=False)[index]
    old, new = table[index], predicted[last]
    for entry, change in ((old, -1), (new, 1)):
        counts.index_add_(0, entry.clamp(min=0), change * ((entry >= 0) & (last == rows)))
    table[index] = new
