"""The oracle: a view made with Pillow."""

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from aatmatch_fast.augment.operations import MAGNITUDES

ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "color": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
}


def apply(image, name, magnitude):
    share = magnitude / (MAGNITUDES - 1)
    signed = 2 * share - 1
    if name in ENHANCERS:
        return ENHANCERS[name](image).enhance(round(256 * (0.05 + 0.9 * share)) / 256)
    match name:
        case "identity":
            return image
        case "autocontrast":
            return ImageOps.autocontrast(image)
        case "equalize":
            return ImageOps.equalize(image)
        case "posterize":
            return ImageOps.posterize(image, 4 + magnitude // (MAGNITUDES // 5))
        case "solarize":
            return ImageOps.solarize(image, round(256 * share))
        case "rotate":
            return image.rotate(30 * signed)
        case "shear_x":
            matrix = (1, 0.3 * signed, 0, 0, 1, 0)
        case "shear_y":
            matrix = (1, 0, 0, 0.3 * signed, 1, 0)
        case "translate_x":
            matrix = (1, 0, round(0.3 * signed * image.width), 0, 1, 0)
        case "translate_y":
            matrix = (1, 0, 0, 0, 1, round(0.3 * signed * image.height))
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def view(pixels, record, names):
    """One record of a plan whose table holds the operations `names`, as uint8 [height, width, channels]."""
    source, flip, shift_x, shift_y, rows, left, top, side = record.item()
    height, width, channels = pixels[source].shape
    array = pixels[source][:, ::-1] if flip else pixels[source]
    pad_x, pad_y = abs(shift_x), abs(shift_y)
    array = np.pad(array, ((pad_y, pad_y), (pad_x, pad_x), (0, 0)), mode="reflect")
    array = array[pad_y + shift_y :, pad_x + shift_x :][:height, :width]
    if rows.any() or side:
        image = Image.fromarray(array if channels == 3 else array[..., 0]).copy()
        for row in filter(None, rows.tolist()):
            image = apply(image, names[(row - 1) // MAGNITUDES], (row - 1) % MAGNITUDES)
        image.paste((128,) * channels, (left, top, left + side, top + side))
        array = np.array(image).reshape(height, width, channels)
    return array


def views(pixels, records, names):
    stacked = torch.from_numpy(np.stack([view(pixels, record, names) for record in records]))
    return stacked.permute(0, 3, 1, 2).float().div_(255)
