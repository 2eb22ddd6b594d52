"""Which images each step uses, and every random choice in their views."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.augment.batch import BatchLayout, View
from aatmatch_fast.augment.draws import Words, endless_shuffle, named_key, random_below, random_words
from aatmatch_fast.augment.operations import IDENTITY_ROW, operation_table
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.data.image_set import UNLABELED, ImageSet
from aatmatch_fast.errors import InputError
from aatmatch_fast.ops.views import OPERATIONS_PER_VIEW, VIEW_RECORD


@dataclass(frozen=True)
class Steps:
    """The plan of consecutive steps for one rank. Each array has a row per step."""

    views: NDArray[np.void]
    """A `VIEW_RECORD` for each row of `Batch.images`."""
    labels: NDArray[np.int64]
    index: NDArray[np.int64]
    pool_labels: NDArray[np.int64]


class Plan:
    """A pure function from a step's number to its images and their views.

    Row r of step t is position `t * rows + r` of its stream, and every draw is keyed by that position. So the
    plan is the same for any number of ranks, and a stream is the same whatever other views a method asks for.
    """

    def __init__(
        self,
        pool: ImageSet,
        layout: BatchLayout,
        settings: AugmentSettings,
        *,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.layout = layout
        self.labeled_rows = layout.labeled // ranks if layout.labeled_views else 0
        self.unlabeled_rows = layout.unlabeled // ranks if layout.unlabeled_views else 0
        self.view_rows = [self.labeled_rows] * len(layout.labeled_views)
        self.view_rows += [self.unlabeled_rows] * len(layout.unlabeled_views)
        if not any(self.view_rows):
            raise InputError("A step needs at least one view of one image.")

        self._format = pool.images.format
        self.image_shape = (self._format.height, self._format.width, self._format.channels)
        self.operations = operation_table(settings.operations, self._format.height, self._format.width)
        self._settings = settings
        self._seed = seed
        self._rank = rank
        self._labels = pool.labels
        self._labeled = np.flatnonzero(pool.labels != UNLABELED)
        if self.labeled_rows and not len(self._labeled):
            raise InputError("No training image has a label. Label at least one image of each class.")
        if not len(pool):
            raise InputError("There are no training images.")
        self._by_class = self._labeled[np.argsort(pool.labels[self._labeled], kind="stable")]
        _, self._class_starts, self._class_sizes = np.unique(
            pool.labels[self._by_class], return_index=True, return_counts=True
        )

    def draw(self, first: int, count: int) -> Steps:
        """The plan of `count` steps from `first` on."""
        step = np.arange(first, first + count)[:, None]
        labeled_at = step * self.layout.labeled + self._share(self.labeled_rows)
        unlabeled_at = step * self.layout.unlabeled + self._share(self.unlabeled_rows)
        labeled = self._labeled_images(labeled_at.ravel()).reshape(labeled_at.shape)
        order = named_key(self._seed, "unlabeled", "order")
        index = endless_shuffle(order, unlabeled_at.ravel(), len(self._labels)).reshape(unlabeled_at.shape)
        views = [
            *self._views("labeled", self.layout.labeled_views, labeled, labeled_at),
            *self._views("unlabeled", self.layout.unlabeled_views, index, unlabeled_at),
        ]
        words = np.concatenate([view.view(np.int32) for view in views], axis=1)  # Records copy field by field.
        return Steps(words.view(VIEW_RECORD), self._labels[labeled], index, self._labels[index])

    def shared_images(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where a step's images first appear among its views, and which of those images each view shows."""
        labeled, unlabeled = np.split(np.arange(self.labeled_rows + self.unlabeled_rows), [self.labeled_rows])
        shown = np.concatenate(
            [labeled] * len(self.layout.labeled_views) + [unlabeled] * len(self.layout.unlabeled_views)
        )
        return np.unique(shown, return_index=True)[1], shown

    def _share(self, rows: int) -> NDArray[np.int64]:
        return np.arange(self._rank * rows, (self._rank + 1) * rows)

    def _labeled_images(self, position: NDArray[np.int64]) -> NDArray[np.int64]:
        order = named_key(self._seed, "labeled", "order")
        if not self._settings.balance_classes:
            return self._labeled[endless_shuffle(order, position, len(self._labeled))]
        # Every lap visits each class once, and takes the next image of that class's own endless shuffle.
        classes = len(self._class_sizes)
        group = endless_shuffle(order, position, classes)
        class_order = random_words(named_key(self._seed, "labeled", "class order"), group)
        member = endless_shuffle(class_order, position // classes, self._class_sizes[group])
        return self._by_class[self._class_starts[group] + member]

    def _views(
        self, stream: str, kinds: tuple[View, ...], images: NDArray[np.int64], position: NDArray[np.int64]
    ) -> Iterator[NDArray[np.void]]:
        for number, kind in enumerate(kinds):
            name = (self._seed, stream, kind, kinds[:number].count(kind))
            views = np.zeros(position.shape, VIEW_RECORD)
            views["image"] = images
            views["operations"] = IDENTITY_ROW
            self._draw_weak(views, named_key(*name, "weak"), position)
            if kind == "strong":
                self._draw_strong(views, named_key(*name, "strong"), position)
            yield views

    def _draw_weak(self, views: NDArray[np.void], key: Words, position: NDArray[np.int64]) -> None:
        flip_key, x_key, y_key = random_words(key, range(3))
        if self._settings.flip:
            views["flip"] = random_below(flip_key, position, 2)
        reach_x = int(self._settings.shift * self._format.width)
        reach_y = int(self._settings.shift * self._format.height)
        views["shift_x"] = random_below(x_key, position, 2 * reach_x + 1) - reach_x
        views["shift_y"] = random_below(y_key, position, 2 * reach_y + 1) - reach_y

    def _draw_strong(self, views: NDArray[np.void], key: Words, position: NDArray[np.int64]) -> None:
        side_key, x_key, y_key, *operation_keys = random_words(key, range(3 + OPERATIONS_PER_VIEW))
        if self._settings.operations:
            for turn, operation_key in enumerate(operation_keys):
                row = 1 + random_below(operation_key, position, len(self.operations) - 1)
                views["operations"][..., turn] = row
        height, width = self._format.height, self._format.width
        side = random_below(side_key, position, int(self._settings.cutout * min(height, width)) + 1)
        views["cutout_side"] = side
        views["cutout_x"] = random_below(x_key, position, width) - side // 2
        views["cutout_y"] = random_below(y_key, position, height) - side // 2
