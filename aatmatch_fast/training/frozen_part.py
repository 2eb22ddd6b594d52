"""A network's frozen part, run once for each view of a step however many passes take that view."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from aatmatch_fast import torch_private
from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.context import joined
from aatmatch_fast.models.blocks import Cut


class FrozenPart:
    """Runs the passes of one step. Images that are not rows of the batch go through the whole network.

    With `attacked`, the graphs of the labeled views and of the pool's first one are kept for one input gradient.
    """

    def __init__(self, cut: Cut, model: nn.Module, batch: Batch, attacked: bool) -> None:
        self._cut, self._model, self._images = cut, model, batch.images
        self._writes = torch_private.writes(batch.images)
        ends = list(accumulate(map(len, (*batch.labeled, *batch.unlabeled))))
        self._views = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self._with_graph = set(self._views[: len(batch.labeled) + 1] if attacked else ())
        self._made: dict[range, tuple[Tensor, Tensor]] = {}

    def __call__(self, model: nn.Module, *parts: Tensor) -> Tensor:
        found = [(images, self._views_in(images)) for images in parts]
        if not all(views and (not images.requires_grad or self._with_graph >= {*views}) for images, views in found):
            return joined(model, *parts)
        return self._cut.after(model, parts[0], torch.cat([made for pair in found for made in self._outputs(*pair)]))

    def _outputs(self, images: Tensor, views: list[range]) -> list[Tensor]:
        made = [self._make(view) for view in views]
        if not images.requires_grad:
            return [output.detach() for _, output in made]
        self._with_graph.difference_update(views)
        return [_Again.apply(rows, pair) for rows, pair in zip(images.split([*map(len, views)]), made, strict=True)]

    def _views_in(self, images: Tensor) -> list[range]:
        """The whole views that these images are, if they lie in the batch's memory and nothing has written to it."""
        whole = self._images
        if images.untyped_storage() is not whole.untyped_storage() or torch_private.writes(whole) != self._writes:
            return []
        if images.stride() != whole.stride() or images.shape[1:] != whole.shape[1:]:
            return []
        start, within = divmod(int(images.storage_offset() - whole.storage_offset()), whole.stride(0))
        views = [view for view in self._views if start <= view.start and view.stop <= start + len(images)]
        return views if not within and sum(map(len, views)) == len(images) else []

    def _make(self, view: range) -> tuple[Tensor, Tensor]:
        if view not in self._made:
            rows = self._images[view.start : view.stop].detach().requires_grad_(view in self._with_graph)
            with torch.enable_grad():
                self._made[view] = rows, self._cut.before(self._model, rows)
        return self._made[view]


class _Again(torch.autograd.Function):
    """Joins images to the graph that was made from the same pixels."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, made: tuple[Tensor, Tensor]) -> Tensor:
        ctx.rows, ctx.output = made
        return ctx.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.autograd.grad(ctx.output, ctx.rows, gradient)[0], None
