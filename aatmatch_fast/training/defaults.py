"""The settings that follow from the data and the device."""

from typing import Any

import torch

from aatmatch_fast import data
from aatmatch_fast.config.config import Config
from aatmatch_fast.config.layers import IN_MEMORY
from aatmatch_fast.config.model import CUSTOM, TIMM_PREFIX
from aatmatch_fast.errors import InputError
from aatmatch_fast.hardware import has_bfloat16
from aatmatch_fast.models.pretrained import published_settings


def load_data(config: Config, device: torch.device) -> data.Dataset:
    if config.data.source == IN_MEMORY:
        raise InputError("This run trains on data from Python. Pass the data to Trainer again.")
    return data.load(config.replace(_image_sizes(config, device)).data)


def _image_sizes(config: Config, device: torch.device) -> dict[str, Any]:
    """The largest size that this network trains on in reasonable time on this device."""
    name, gpu, size = config.model.name or "", device.type == "cuda", config.data.image_size
    largest = 64 if gpu else 32
    if name.startswith(TIMM_PREFIX):
        published = published_settings(name.removeprefix(TIMM_PREFIX))
        side = published.input_size[-1]
        largest, size = side if gpu else 64, size or (side if published.fixed_input_size else None)
    return {"data.largest_side": config.data.largest_side or largest, "data.image_size": size}


def complete(config: Config, dataset: data.Dataset, device: torch.device, own_network: bool) -> Config:
    """The config with every automatic setting decided, except the steps of a run that is given in minutes."""
    train, gpu, fast = config.train, device.type == "cuda", config.train.backend == "fast"
    if train.precision == "fp64" and gpu:
        raise InputError("Precision fp64 is for checks on the CPU. Add --device cpu.")
    if config.model.name == CUSTOM and not own_network:
        raise InputError("This run trains a module of your own. In Python, pass one to Trainer.")

    format = dataset.train.images.format
    network = "tiny" if max(format.height, format.width) < 24 else "wrn-28-2" if gpu else "small"
    name = CUSTOM if own_network else config.model.name or network
    pretrained = name.startswith(TIMM_PREFIX) and config.model.pretrained
    batch_size = train.batch_size or (8 if not gpu else 32 if pretrained else 64)

    decided: dict[str, Any] = {"model.name": name, "train.batch_size": batch_size}
    if config.data.source != IN_MEMORY:
        decided |= _image_sizes(config, device)
    if train.steps is None and train.minutes is None:
        epochs, least, most = _LENGTHS[pretrained, gpu]
        steps = min(max(epochs * len(dataset.train) // (batch_size * train.mu), least), most)
        decided["train.steps"] = round(steps, -2)
    if train.precision == "auto":
        decided["train.precision"] = "bf16" if fast and has_bfloat16(device) else "fp32"
    if config.model.channels_last is None:
        decided["model.channels_last"] = fast and not own_network
    return config.replace(decided)


# By (pretrained, on a GPU): passes over the pool, and the least and the most steps.
_LENGTHS = {
    (False, False): (100, 1_000, 6_000),
    (False, True): (300, 2_000, 50_000),
    (True, False): (15, 300, 1_000),
    (True, True): (20, 500, 5_000),
}
