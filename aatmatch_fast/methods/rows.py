"""Finding one's way among the rows of a batch."""

import torch
from torch import Tensor

from aatmatch_fast.augment.batch import Batch


def by_view(outputs: Tensor, batch: Batch) -> tuple[Tensor, ...]:
    """The outputs for `batch.images`, split into one tensor for each view, the labeled ones first."""
    return outputs.split([len(view) for view in (*batch.labeled, *batch.unlabeled)])


def last_rows(index: Tensor, preferred: Tensor | bool = True) -> Tensor:
    """For each row, the last row of the same pool image: the last preferred one, if there is any.

    A batch that spans two epochs can hold an image twice. A table written from these rows gets the same value
    from both, so the order of a GPU's writes cannot matter.
    """
    keys, order = (2 * index + preferred).sort(stable=True)
    return order[torch.searchsorted(keys, 2 * index + 1, right=True) - 1]
