"""The strong operations at each of their magnitudes, as the table that a plan points into."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.config.augment import Operation
from aatmatch_fast.ops.views import AFFINE_ONE, BLEND_ONE, OPERATION_RECORD, Kind

MAGNITUDES = 255
"""Odd, so that one magnitude is the middle, and a multiple of posterize's five depths."""

IDENTITY_ROW = 0

Matrix = tuple[float, float, float, float, float, float]


def operation_table(operations: Sequence[Operation], height: int, width: int) -> NDArray[np.void]:
    """The identity, and then `MAGNITUDES` evenly spaced records for each operation."""
    records = [_plain(Kind.IDENTITY)]
    for name in operations:
        records += [_record(name, magnitude, height, width) for magnitude in range(MAGNITUDES)]
    return np.array(records, OPERATION_RECORD)


def _record(name: Operation, magnitude: int, height: int, width: int) -> tuple:
    share = magnitude / (MAGNITUDES - 1)
    signed = 2 * share - 1
    match name:
        case "identity" | "autocontrast" | "equalize":
            return _plain(Kind[name.upper()])
        case "brightness" | "color" | "contrast" | "sharpness":
            return _plain(Kind[name.upper()], round((0.05 + 0.9 * share) * BLEND_ONE))
        case "posterize":
            return _plain(Kind.POSTERIZE, 4 + 5 * magnitude // MAGNITUDES)
        case "solarize":
            return _plain(Kind.SOLARIZE, round(256 * share))
        case "rotate":
            return _affine(_rotation(30 * signed, width / 2, height / 2))
        case "shear_x":
            return _affine((1, 0.3 * signed, 0, 0, 1, 0))
        case "shear_y":
            return _affine((1, 0, 0, 0.3 * signed, 1, 0))
        case "translate_x":
            return _affine((1, 0, round(0.3 * signed * width), 0, 1, 0))
        case "translate_y":
            return _affine((1, 0, 0, 0, 1, round(0.3 * signed * height)))


def _plain(kind: Kind, amount: int = 0) -> tuple:
    return kind, amount, ((AFFINE_ONE, 0, AFFINE_ONE // 2), (0, AFFINE_ONE, AFFINE_ONE // 2))


def _rotation(degrees: float, centre_x: float, centre_y: float) -> Matrix:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offset_x = centre_x - cos * centre_x + sin * centre_y
    offset_y = centre_y - sin * centre_x - cos * centre_y
    return cos, -sin, offset_x, sin, cos, offset_y


def _affine(matrix: Matrix) -> tuple:
    """Pillow's output-to-input matrix in fixed point, with its offsets moved to the first pixel's centre."""
    rows = [(x, y, offset + (x + y) / 2) for x, y, offset in (matrix[:3], matrix[3:])]
    return Kind.AFFINE, 0, [[math.floor(entry * AFFINE_ONE + 0.5) for entry in row] for row in rows]
