"""The fused convolutions against cuDNN with the fused norm, and a sweep of their tile settings.

The unit of work is the two layers of one residual block, in one direction. With TRITON_INTERPRET=1 all of it
runs on a CPU at a tiny size, which checks this file and times nothing of interest.
"""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from aatmatch_fast.ops.conv.chain import Unfinished, continue_backward
from aatmatch_fast.ops.conv.tiles import TILES, Tile
from torch import nn
from torch.nn import functional as F

from aatmatch_fast.hardware import cudnn_tuned
from aatmatch_fast.ops.conv import check_runnable, launch
from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.norm_act import run_norm

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPE = torch.float16 if INTERPRETED else torch.bfloat16
BATCHES = [3] if INTERPRETED else [960, 512]
RACE = {"graph": not INTERPRETED, "rounds": 2 if INTERPRETED else 5, "turn_seconds": 0.01}
SLOPE = 0.1

layers = pytest.mark.parametrize(("kernel", "channels"), TILES)


@pytest.fixture(autouse=True)
def hopper(device):
    try:
        check_runnable(device, DTYPE)
    except ValueError as error:
        pytest.skip(str(error))
    with cudnn_tuned(deterministic=False):
        yield


class Block:
    """One block's tensors. For each kernel, two methods do the same work and return the same result."""

    def __init__(self, images, channels, device):
        def random(*shape, dtype=DTYPE):
            return torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last)

        width = 1024 // channels
        shape = images, channels, 2 if INTERPRETED else width, width
        self.branch, self.residual, self.grad, self.skip = (random(*shape) for _ in range(4))
        self.weight = random(channels, channels, 3, 3, dtype=torch.float32) / (3 * channels**0.5)
        self.norm = nn.BatchNorm2d(channels).to(device).requires_grad_(False)
        # What the layers before and after would hand over.
        self.rounded = self.weight.to(DTYPE)
        self.affine = run_norm(self.branch, None, None, self.norm, SLOPE, False)[2]
        self.x, self.moments = launch.forward(self.branch, self.affine, True, self.weight, self.residual, SLOPE)
        self.branch = self.x - self.residual
        self.activated, _, self.affine = run_norm(self.x, None, None, self.norm, SLOPE, True)
        self.sums = native.norm_act_backward(self.grad, self.x, None, None, self.affine, True, 1.0)[1][None]

    def forward(self):
        x, moments = self.x, self.moments
        for residual in (None, self.x):
            affine = run_norm(x, None, moments, self.norm, SLOPE, False)[2]
            x, moments = launch.forward(x, affine, True, self.weight, residual, SLOPE)
        return x

    def stock_forward(self):
        x = self.branch
        for residual in (self.residual, None):
            activated = run_norm(x, residual, None, self.norm, SLOPE, True)[0]
            x = F.conv2d(activated, self.weight.to(DTYPE), padding=1)
        return x

    def input_gradient(self):
        grad, sums = self.grad, self.sums
        for skip in (self.skip, None):
            after = Unfinished(grad, self.x, skip, sums, self.affine, True)
            grad, sums, _, _ = continue_backward(self.x, self.affine, self.weight, SLOPE, after, keep=True)
        return grad

    def stock_input_gradient(self):
        grad = self.grad
        for skip, slope in ((self.skip, 1.0), (None, SLOPE)):
            grad_out, _ = native.norm_act_backward(grad, self.x, skip, None, self.affine, True, slope)
            grad = self._cudnn_backward(grad_out, [True, False, False])[0]
        return grad

    def weight_gradient(self):
        return [launch.weight_gradient(self.x, self.affine, grad, SLOPE) for grad in (self.grad, self.skip)][-1]

    def stock_weight_gradient(self):
        return [self._cudnn_backward(grad, [False, True, False])[1].float() for grad in (self.grad, self.skip)][-1]

    def _cudnn_backward(self, grad, wanted):
        geometry = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(grad, self.activated, self.rounded, *geometry, wanted)

    def error(self, kernel):
        """The relative difference, after doing for cuDNN's result what the next fused norm would do."""
        fused, stock = getattr(self, kernel)().float(), getattr(self, f"stock_{kernel}")().float()
        if kernel == "forward":
            stock += self.x
        if kernel == "input_gradient":
            stock *= torch.where(self.activated > 0, 1, SLOPE)
        return float((fused - stock).norm() / stock.norm())

    def is_right(self, kernel):
        return self.error(kernel) <= 2 * torch.finfo(DTYPE).eps


@layers
@pytest.mark.parametrize("images", BATCHES)
def test_conv(race, record, device, kernel, channels, images):
    block = Block(images, channels, device)
    assert block.is_right(kernel), block.error(kernel)
    rivals = {"fused": getattr(block, kernel), "cudnn + norm": getattr(block, f"stock_{kernel}")}
    timings = race(rivals, yardsticks=list(rivals)[1:], **RACE)
    record(teraflops=round(2 * 18 * channels * block.x.numel() / timings["fused"].ms / 1e9, 1))


def candidates(kernel, channels):
    """The setting in use, and then others."""
    widths = [width for width in (32, 64) if width <= channels]
    if kernel == "weight_gradient":
        choices = itertools.product((64, 128), widths, ((64, 4), (128, 4), (128, 8)), (132, 264))
        tiles = [Tile(slots, width, warps, 3, False, window, most) for slots, width, (window, warps), most in choices]
    else:
        choices = itertools.product((64, 128), widths, (1, 2, 3, 4), {False, kernel == "input_gradient"})
        tiles = [Tile(slots, width, slots // 16, stages, folds) for slots, width, stages, folds in choices]
    tiles = [TILES[kernel, channels], *(tile for tile in tiles if tile != TILES[kernel, channels])]
    return [tiles[0], tiles[-1]] if INTERPRETED else tiles


def trial(kernel, channels, device, tile):
    """Compile a setting into Triton's cache on disk, and check it: "right", "wrong" or why it cannot run."""
    block = Block(17 if device.type == "cuda" else 3, channels, device)
    with mock.patch.dict(TILES, {(kernel, channels): tile}):
        try:
            return "right" if block.is_right(kernel) else "wrong"
        except Exception as error:
            return type(error).__name__


@pytest.fixture(scope="module")
def compilers():
    workers = 1 if INTERPRETED else min(os.cpu_count(), 12)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield pool


@layers
def test_conv_tiles(race, record, compilers, device, kernel, channels):
    """Each rival runs both batch sizes. The fastest goes into `ops/conv/tiles.py`."""
    tiles = candidates(kernel, channels)
    verdicts = dict(zip(tiles, compilers.map(partial(trial, kernel, channels, device), tiles), strict=True))
    blocks = [Block(images, channels, device) for images in BATCHES]

    def run(method, tile):
        with mock.patch.dict(TILES, {(kernel, channels): tile}):
            for block in blocks:
                getattr(block, method)()

    names = {tile: " ".join(str(int(field)) for field in tile) for tile in tiles}
    right = [tile for tile in tiles if verdicts[tile] == "right"]
    rivals = {names[tile]: partial(run, kernel, tile) for tile in right}
    rivals["cudnn + norm"] = partial(run, f"stock_{kernel}", tiles[0])
    timings = race(rivals, yardsticks=list(rivals)[1:], **RACE)
    best = min(right, key=lambda tile: timings[names[tile]].ms)
    record(
        best=repr(best),
        best_against_cudnn=round(timings["cudnn + norm"].ms / timings[names[best]].ms, 2),
        left_out={names[tile]: verdict for tile, verdict in verdicts.items() if verdict != "right"},
    )
    assert verdicts[tiles[0]] == "right"
    assert "wrong" not in verdicts.values()
