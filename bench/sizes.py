"""Cases that are left to a GPU, so that a CPU gets through the rest in minutes."""

import pytest


def on_a_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.large)
