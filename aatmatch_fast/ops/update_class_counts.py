"""The count of confident predictions per class."""

from torch import Tensor

from aatmatch_fast.ops.library import fake, native, not_differentiable


def update_class_counts(logits: Tensor, index: Tensor, table: Tensor, counts: Tensor, tau: float) -> None:
    """Record a batch's predictions in `table`, and keep `counts` equal to its histogram (Eq. 2).

    Args:
        logits: [N, C].
        index: Each row's image, int64 [N]. If an image comes twice, its last row wins.
        table: One int64 entry per image of the pool, changed in place. It becomes the predicted class if
            that has a probability above `tau`, and −1 otherwise.
        counts: σ, the number of entries of each class, int64 [C], changed in place.
        tau: The fixed threshold τ.
    """
    native.update_class_counts.default(logits, index, table, counts, tau)


@fake("update_class_counts")
def _(*arguments: object) -> None:
    return None


not_differentiable("update_class_counts")
