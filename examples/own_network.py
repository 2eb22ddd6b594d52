"""Train a module of your own, on arrays of your own."""

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from aatmatch_fast import Config, Trainer, data

digits = load_digits()
images = np.uint8(digits.images * (255 / 16))
labels = np.where(np.arange(1400) < 50, digits.target[:1400], -1)  # -1 means unlabeled.
dataset = data.from_arrays(images[:1400], labels, images[1400:], digits.target[1400:], image_size=16)

network = nn.Sequential(
    nn.Conv2d(1, 16, 3, stride=2),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.LazyLinear(10),
)
config = Config(recipe="own-images", steps=300, settings={"augment.flip": False})
trainer = Trainer(config, dataset, network)
error = trainer.fit().test_error  # fit("some/folder") also stores the run.
classifier = trainer.model.classifier  # The momentum model: pixels in [0, 1] to logits.
print(f"test error {error:.1f}%")
