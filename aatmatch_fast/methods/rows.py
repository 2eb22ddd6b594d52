"""Finding one's way among the rows of a batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.context import Context


def by_view(outputs: Tensor, batch: Batch) -> tuple[Tensor, ...]:
    """The outputs for `batch.images`, split into one tensor for each view, the labeled ones first."""
    return outputs.split([len(view) for view in (*batch.labeled, *batch.unlabeled)])


def student_views(
    batch: Batch, context: Context, weak: Callable[[], Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The student's logits for the labeled view, those of the pool's weak view, detached, and its strong view's.

    `weak` gives that view's logits, if its pass has been started. A pass of the student on it updates the running
    statistics, since its images are the most like those that the model will be asked about.
    """
    if context.weak_pass == "joint":
        labeled, joint, strong = by_view(context.student(batch.images), batch)
        return labeled, joint.detach(), strong
    own = context.weak_pass == "own"
    if weak is None:
        with torch.no_grad():
            weak = context.beside(partial(context.student if own else context.momentum_model, batch.unlabeled[0]))
    logits = context.student(batch.labeled[0], batch.unlabeled[1], update_statistics=not own)
    return logits[: len(batch.labels)], weak(), logits[len(batch.labels) :]


def last_rows(index: Tensor, preferred: Tensor | bool = True) -> Tensor:
    """For each row, the last row of the same pool image: the last preferred one, if there is any.

    A batch that spans two epochs can hold an image twice. A table written from these rows gets the same value
    from both, so the order of a GPU's writes cannot matter.
    """
    keys, order = (2 * index + preferred).sort(stable=True)
    return order[torch.searchsorted(keys, 2 * index + 1, right=True) - 1]
