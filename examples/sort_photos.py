"""From a folder of photos to a folder for each class: python examples/sort_photos.py photos/ sorted/

Put a few photos of each class into photos/labeled/CLASS/, and all the others into photos/unlabeled/.
"""

import sys
from pathlib import Path

from aatmatch_fast import Config, Trainer, find_images, predict, sort_into

photos, out = map(Path, sys.argv[1:])

trainer = Trainer(Config(photos))  # fit("some/folder") would also store the run and its report.
print(*trainer.fit().lines(), sep="\n")

paths, _ = find_images([photos / "unlabeled"])
predictions = list(predict(trainer.model, paths))  # Their features are in the cache by now.
if left := sort_into(out, predictions, trainer.model.classes).elsewhere:
    print(f"{len(left)} photos were sorted otherwise before, and stay where they are. A new folder gets all.")

print("The least sure, which are worth a look:")
for row in sorted((row for row in predictions if not row.error), key=lambda row: row.confidence)[:5]:
    print(f"  {row.path}: {row.prediction} ({row.confidence:.0%}), or {row.runner_up}")
