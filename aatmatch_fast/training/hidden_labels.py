"""The labels that `data.labels` hid. They only score the pseudo-labels, after the loss has been made."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.data.image_set import UNLABELED
from aatmatch_fast.errors import InputError


class HiddenLabels:
    """Neither a batch nor a context leads here, so no method can read them."""

    def __init__(self, labels: NDArray[np.int64], device: torch.device) -> None:
        self._labels = torch.tensor(labels, device=device)

    @torch.no_grad()
    def score(self, index: Tensor, guesses: Tensor, kept: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """The numerator and the denominator of each accuracy, over the pool rows at `index`."""
        if guesses.shape != index.shape or kept.shape != index.shape:
            raise InputError(f"pseudo_labels needs a class and a weight for each of the {len(index)} pool rows.")
        truth = self._labels[index]
        rows = torch.stack([guesses == truth, truth != UNLABELED]).float()
        right, known, kept_right, kept_known = torch.cat([rows, rows * kept]).sum(1)
        return {"pseudo_label_accuracy": (right, known), "kept_pseudo_label_accuracy": (kept_right, kept_known)}
