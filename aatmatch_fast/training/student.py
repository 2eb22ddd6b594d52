"""The network that a run starts from."""

import torch
from torch import Tensor, nn

from aatmatch_fast import data, models
from aatmatch_fast.config.config import Config
from aatmatch_fast.config.model import TIMM_PREFIX
from aatmatch_fast.errors import InputError
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.fused import fuse
from aatmatch_fast.models.pretrained import published_settings


def plain_classifier(config: Config, dataset: data.Dataset, network: nn.Module | None) -> Classifier:
    """The config's network, or else the one given, behind the normalisation that suits it."""
    name, images, classes = config.model.name, dataset.train.images, len(dataset.classes)
    assert name is not None
    if network is None:
        network = models.build(name, classes, images.format, pretrained=config.model.pretrained)
    if name.startswith(TIMM_PREFIX):
        published = published_settings(name.removeprefix(TIMM_PREFIX))
        classifier = Classifier(network, published.mean, published.std)
    else:
        classifier = Classifier(network, *data.pixel_statistics(images))
    _check_logits(classifier.cpu().float(), images.format, classes)
    return classifier


def fused(classifier: Classifier, config: Config) -> Classifier:
    """The classifier on the fused kernels, with the same state-dict keys, where the settings ask for that."""
    if config.train.backend != "fast" or config.model.fusion == "none" or config.model.name not in models.NETWORKS:
        return classifier
    fuse(classifier.network, config.model.fusion)
    return classifier


@torch.no_grad()
def _check_logits(classifier: Classifier, format: data.ImageFormat, classes: int) -> None:
    """Lazy modules get their shapes here too."""
    shape = (2, format.channels, format.height, format.width)
    try:
        logits = classifier.eval()(torch.zeros(shape))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"The network cannot take images of shape {list(shape)}: {error}") from error
    if not isinstance(logits, Tensor) or logits.shape != (2, classes):
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"For 2 images in {classes} classes the network must return [2, {classes}] logits, not {found}."
        )
