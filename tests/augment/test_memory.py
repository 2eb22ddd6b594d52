"""The process's own memory does not grow with a streamed data set."""

import io
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aatmatch_fast.augment import BatchLayout
from aatmatch_fast.data.files import FileImages
from aatmatch_fast.data.image_set import ImageFormat, Subset
from tests.augment.samples import batch_at, feed_of, pictures, pool_of

SIDE, ROWS, SMALL = 96, 64, 640
GROWTH = 9 * SMALL * SIDE * SIDE * 3


class Jpegs:
    def __init__(self):
        self.files = [io.BytesIO() for _ in range(16)]
        for file, pixels in zip(self.files, pictures(16, SIDE, SIDE), strict=True):
            Image.fromarray(pixels).save(file, "JPEG")

    def __len__(self):
        return len(self.files)

    def data(self, index):
        return self.files[index].getvalue()


def peak_after_an_epoch(count, **settings):
    images = FileImages(Jpegs(), ImageFormat(SIDE, SIDE, 3), keep=True)
    images.scan()
    pool = pool_of(Subset(images, np.arange(count) % len(images)))
    with closing(feed_of(pool, BatchLayout(1, ("strong",), ROWS, ("weak",)), **settings)) as feed:
        for step in range(count // ROWS):
            batch_at(feed, step)
    status = Path("/proc/self/status").read_text().split()  # getrusage would count the parent's peak too.
    return 1024 * int(status[status.index("VmHWM:") + 1])


@pytest.mark.parametrize(
    ("setting", "flat"), [("storage=disk", True), ("pipeline=dali", True), ("storage=memory", False)]
)
def test_memory_when_the_set_grows_tenfold(setting, flat):
    if "dali" in setting:
        pytest.importorskip("nvidia.dali")
    command = [sys.executable, "-m", "tests.augment.test_memory", *setting.split("=")]
    # Left to itself, glibc keeps up to 20 MB of freed buffers, by the timing of DALI's threads.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    small, large = map(int, subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment).split())
    assert large - small < 0.2 * GROWTH if flat else large - small > 0.8 * GROWTH


if __name__ == "__main__":
    print(*(peak_after_an_epoch(count, **{sys.argv[1]: sys.argv[2]}) for count in (SMALL, 10 * SMALL)))
