"""TIFF files, whose pages and bands may be colours, thumbnails, slices or measurements."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.data.limits import check_pixels, check_samples
from aatmatch_fast.data.picture import Picture, TwoReadings, from_samples, full_scale, pick_bands, upright
from aatmatch_fast.errors import InputError

_MEASUREMENTS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_MOST_BANDS_AS_WIDTH = 16


@dataclass(frozen=True)
class Page:
    """The picture in a TIFF file that the format asks for."""

    series: Any
    axes: str
    """A letter for each of the series' axes: Y, X, S for the file's samples, C for channels, and P for pages."""
    number: int
    """Its place along the axes P."""
    format: ImageFormat

    @property
    def shape(self) -> tuple[int, int, int]:
        """The upright height, width and channels."""
        height, width = self._count("Y"), self._count("X")
        if self._orientation in (5, 6, 7, 8):
            height, width = width, height
        return height, width, 3 if self._count("SC") >= 3 else 1

    @property
    def frame(self) -> int | None:
        """Where Pillow finds it, if it is made of inks, a palette or the like, which Pillow turns into colours."""
        tags = self.series.keyframe
        if self._count("C") > 1 or (tags.photometric in _MEASUREMENTS and tags.bitspersample >= 8):
            return None
        page = self.series[self.number]
        if page.is_subifd:
            raise InputError("its picture is in a sub-directory, in a kind of colour that is not supported there")
        return int(page.index)

    def read(self) -> Picture:
        tags, samples = self.series.keyframe, upright(self._samples(), self._orientation)
        marks = [*tags.extrasamples]
        alpha = bool(marks) and marks[-1] != EXTRASAMPLE.UNSPECIFIED
        colours = samples.shape[2] - alpha
        if tags.photometric == PHOTOMETRIC.RGB and self._count("C") == 1:
            colours, alpha = 3, samples.shape[2] > 3 and marks[:1] != [EXTRASAMPLE.UNSPECIFIED]
        samples = pick_bands(samples, self.format, colours, alpha=alpha)
        shown = samples[..., : 1 if samples.shape[2] < 3 else 3]
        if EXTRASAMPLE.ASSOCALPHA in marks and samples.shape[2] in (2, 4):
            white, opacity = full_scale(samples), samples[..., -1:]
            shown[:] = np.minimum(shown * white / np.where(opacity > 0, opacity, np.inf), white)
        no_data = float(tags.nodata) if "GDAL_NODATA" in tags.tags else None
        if tags.photometric == PHOTOMETRIC.MINISWHITE:
            white = 2**tags.bitspersample - 1 if samples.dtype.kind == "u" else 1 if samples.dtype.kind == "f" else -1
            shown[:] = white - shown
            no_data = None if no_data is None else white - no_data
        return from_samples(samples, no_data)

    @property
    def _orientation(self) -> int:
        return int(self.series.keyframe.tags.valueof("Orientation", 1))

    def _count(self, letters: str) -> int:
        return _count(self.series, self.axes, letters)

    def _samples(self) -> NDArray[Any]:
        check_samples(self.series.nbytes)
        if self.series.kind == "ome" and any(page is None for page in self.series):
            raise InputError("some of its planes are in other files")  # tifffile would fill them with zeros.
        order = sorted(range(len(self.axes)), key=lambda axis: "PYXCS".index(self.axes[axis]))
        samples = self.series.asarray(maxworkers=1).reshape(self.series.shape).transpose(order)
        return samples.reshape(-1, self._count("Y"), self._count("X"), self._count("CS"))[self.number]


def find_page(data: bytes, format: ImageFormat) -> Page:
    # An OME file may name other files, which must not be opened.
    stacks = _without_previews(list(TiffFile(io.BytesIO(data), _multifile=False).series))
    pages = []
    for series in stacks:
        axes = _axes(series)
        if format.bands and not format.page and len(stacks) == 1 and _count(series, axes, "SC") == 1:
            axes = axes.replace("P", "C")
        check_pixels(_count(series, axes, "Y"), _count(series, axes, "X"))
        pages.append((series, axes, _count(series, axes, "P")))
    total = sum(count for _, _, count in pages)
    if total > 1 and not (format.page or format.legacy):
        raise TwoReadings(
            f"it has {total:,} pages. Pick one with --set data.page=1. "
            "If they are the bands of one picture, pick those, as in --set 'data.bands=[1, 2, 3]'"
        )
    number = (format.page or 1) - 1
    for series, axes, count in pages:
        if number < count:
            tags = series.keyframe
            if max(map(sum, zip(tags.dataoffsets, tags.databytecounts, strict=False))) > len(data):
                raise InputError("the file is cut short")
            return Page(series, axes, number, format)
        number -= count
    raise InputError(f"data.page is {format.page}, and the last page is {total}")


def _without_previews(stacks: list[Any]) -> list[Any]:
    """Thumbnails, overviews and masks are marked as such, or else are at most half the size."""
    if not stacks:
        raise InputError("it holds no image")
    stacks = [series for series in stacks if not (series.keyframe.is_reduced or series.keyframe.is_mask)] or stacks
    sizes = np.array([(series.keyframe.imagelength, series.keyframe.imagewidth) for series in stacks])
    half = (sizes[sizes.prod(axis=1).argmax()] + 1) // 2
    return [series for series, size in zip(stacks, sizes, strict=True) if (size > half).any()] or stacks


def _axes(series: Any) -> str:
    shape = series.shape
    if series.kind == "shaped" and series.axes == "QYX" and shape[2] <= _MOST_BANDS_AS_WIDTH < min(shape[:2]):
        return "YXC"  # Unless told otherwise, tifffile writes an array of height × width × bands as a page per row.
    return "".join(letter if letter in "YXSC" else "P" for letter in series.axes)


def _count(series: Any, axes: str, letters: str) -> int:
    return math.prod(size for size, letter in zip(series.shape, axes, strict=True) if letter in letters)
