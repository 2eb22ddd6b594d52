"""A user's own augmentation, on top of a feed's views."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor, nn

from aatmatch_fast.augment.batch import Batch, BatchLayout, Feed, View
from aatmatch_fast.errors import InputError, unknown

Augmentation = Callable[[Tensor], Tensor]
"""From a batch of views to another of the same shape, both on the device and in [0, 1]."""
Augmentations = Augmentation | Mapping[View, Augmentation]
"""One for every view, or one for each kind."""


def for_each_view(given: Augmentations | None) -> dict[View, Augmentation]:
    kinds = get_args(View)
    functions = {} if given is None else dict(given) if isinstance(given, Mapping) else dict.fromkeys(kinds, given)
    for kind, function in functions.items():
        if kind not in kinds:
            raise unknown("kind of view", str(kind), kinds)
        if not callable(function):
            raise InputError(f"An augmentation is a function of a batch of views, not a {type(function).__name__}.")
    return {kind: functions[kind] for kind in kinds if kind in functions}


class AugmentedFeed:
    """Calls a function once for each view of its kind. Its random numbers are torch's, which checkpoints hold."""

    def __init__(
        self, feed: Feed, layout: BatchLayout, functions: Mapping[View, Augmentation], device: torch.device
    ) -> None:
        self._feed, self._functions = feed, functions
        self._kinds = (*layout.labeled_views, *layout.unlabeled_views)
        for function in functions.values():
            if isinstance(function, nn.Module):
                function.to(device)

    def prepare(self, step: int) -> None:
        self._feed.prepare(step)

    @torch.no_grad()
    def batch(self, step: Tensor) -> Batch:
        batch = self._feed.batch(step)
        images = batch.images.clone()
        views = images.split([len(view) for view in (*batch.labeled, *batch.unlabeled)])
        for kind, view in zip(self._kinds, views, strict=True):
            if kind in self._functions:
                view.copy_(_checked(self._functions[kind](view), view, kind))
        return replace(batch, images=images, labeled=views[: len(batch.labeled)], unlabeled=views[len(batch.labeled) :])

    def close(self) -> None:
        self._feed.close()


def _checked(made: object, view: Tensor, kind: View) -> Tensor:
    if isinstance(made, Tensor) and made.shape == view.shape and made.is_floating_point():
        return made
    found = f"{made.dtype} {list(made.shape)}" if isinstance(made, Tensor) else f"a {type(made).__name__}"
    raise InputError(f"The augmentation of the {kind} views must return floats shaped {list(view.shape)}, not {found}.")
