"""All that needs Linux. The training steps count on it. What only tunes the process is skipped elsewhere."""

import os
import sys

PRESENT = sys.platform == "linux"


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0)
