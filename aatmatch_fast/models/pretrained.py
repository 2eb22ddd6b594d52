"""timm's networks."""

from typing import Any

import torch
from torch import nn

from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.errors import InputError, missing_extra, unknown


def published_settings(name: str) -> Any:
    """timm's record of how the network was trained. Only names in its own registry are known."""
    try:
        import timm
    except ImportError:
        raise missing_extra("A timm network", "timm") from None
    try:
        settings = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        settings = None
    if settings is None:
        raise unknown("timm network", name, timm.list_pretrained())
    return settings


def has_batch_norm(name: str) -> bool:
    published_settings(name)
    import timm

    with torch.device("meta"):
        return any(isinstance(module, nn.BatchNorm2d) for module in timm.create_model(name).modules())


def timm_network(name: str, classes: int, format: ImageFormat, pretrained: bool) -> nn.Module:
    published = published_settings(name)
    import timm

    size: dict[str, Any] = {"img_size": (format.height, format.width)} if published.fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=classes, **size)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot load timm/{name}: {error}") from None
