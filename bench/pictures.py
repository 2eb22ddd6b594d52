"""Made-up images in classes."""

import numpy as np
from PIL import Image


def pictures(count, side, classes):
    """Smooth noise, which compresses about as photos do, around a pattern and a tint for each class in turn."""
    generator = np.random.default_rng(0)
    centres = generator.integers(0, 48, (classes, 8, 8, 3), np.uint8)
    centres += 80 * (np.arange(classes)[:, None, None, None] >> np.arange(3) & 1).astype(np.uint8)
    for number in range(count):
        coarse = centres[number % classes] + generator.integers(0, 128, (8, 8, 3), np.uint8)
        yield Image.fromarray(coarse).resize((side, side))
