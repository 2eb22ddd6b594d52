"""What a run is made of. Each part is made when it is first needed, so a finished run makes almost none."""

import copy
import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from aatmatch_fast import data, identity, methods, models
from aatmatch_fast.augment.own import Augmentations, for_each_view
from aatmatch_fast.config.layers import IN_MEMORY
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.data.limits import MAX_LIST_BYTES, check_file
from aatmatch_fast.hardware import Machine, find_device
from aatmatch_fast.models.backbone import Backbone
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.published import local_digest
from aatmatch_fast.ops import library
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.resolver import resolve
from aatmatch_fast.runs.sources import DataFacts, Reader
from aatmatch_fast.training import generators


class Setup:
    """`config` is what was said, or settings that are decided already. `split` lists a stored run's labels."""

    def __init__(
        self,
        config: Config | Settings,
        reader: Reader | None = None,
        own: Backbone | None = None,
        split: Path | None = None,
        augment: Augmentations | None = None,
    ) -> None:
        self.augment = for_each_view(augment)
        self.config, self.reader, self.own, self.split = config, reader or Reader(), own, split
        self.device = find_device(config.train.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.ranks = Ranks.join(self.device)
        self.source_name: str = config.data.source if self.reader.given is None else IN_MEMORY

    @property
    def source(self) -> DataFacts:
        return self.reader.open(self.source_name)

    @cached_property
    def machine(self) -> Machine:
        return Machine.of(self.device, self.ranks.count, self.device.type == "cuda" and library.has_cuda())

    @cached_property
    def settings(self) -> Settings:
        if isinstance(self.config, Settings):
            return self.config.replace({"data.source": self.source_name})
        given = {"from_python": self.reader.given is not None, "augmented": bool(self.augment)}
        settings, self.backbone = resolve(self.config, self.source, self.machine, self.own, **given)
        return settings

    @cached_property
    def backbone(self) -> Backbone:
        model = self.settings.model
        return vars(self).get("backbone") or self.own or models.find(model)

    @cached_property
    def dataset(self) -> data.Dataset:
        return self.reader.decode(self.settings.data)

    @cached_property
    def labeled(self) -> NDArray[np.int64]:
        listed = {} if self.split is None else {"split": str(self.split), "labels": None}
        return data.choose_labeled(self.dataset, self.settings.data.model_copy(update=listed), self.settings.train.seed)

    @cached_property
    def pool(self) -> data.ImageSet:
        """The training images, with only the labels that the run may see."""
        return data.hide_labels(self.dataset.train, self.labeled)

    @property
    def hidden_labels(self) -> NDArray[np.int64] | None:
        """Those that `pool` lacks, if there are any."""
        labels = self.dataset.train.labels
        hidden = labels != self.pool.labels
        return np.where(hidden, labels, data.UNLABELED) if hidden.any() else None

    @property
    def held_out(self) -> data.ImageSet | None:
        """What the final error is measured on."""
        return self.dataset.test or self.dataset.val

    def classifier(self, *, pretrained: bool, bare: bool = False) -> Classifier:
        """The network behind its normalisation, on the CPU. It draws its first weights from torch's generator.

        `bare` gives a copy with the network's own head, to look at while the run's own is left alone.
        """
        backbone, images, classes = self.backbone, self.dataset.train.images, len(self.dataset.classes)
        network: nn.Module
        if self.settings.model.fits_head and not bare:
            side, int8 = self.settings.model.side, bool(self.settings.model.int8)
            network = backbone.probe(classes, images.format, side, pretrained=pretrained, int8=int8)
        else:
            network = (backbone.load if pretrained and backbone.load else backbone.build)(classes, images.format)
            network = copy.deepcopy(network) if bare else network
        classifier = Classifier(network, *backbone.normalisation or data.pixel_statistics(images)).cpu().float()
        backbone.adapt(classifier, images)
        seen = images.format.squared(self.settings.model.side if bare else None)
        classifier.examine(seen, classes)
        return classifier

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """The data as it was decoded and labeled."""
        labeled = hashlib.sha256(self.labeled.tobytes()).hexdigest()
        return data.fingerprint(self.dataset) | {"choice of labeled images": labeled}

    @cached_property
    def data_digest(self) -> str:
        """The data and the list of its labeled images as they were given, which takes no decoding."""
        digest = self.reader.digest(self.source_name)
        if self.config.data.split is not None and self.split is None:
            check_file(path := Path(self.config.data.split), MAX_LIST_BYTES)
            digest += hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        return digest

    @cached_property
    def own_parts(self) -> dict[str, str]:
        """What the user brought that no setting describes: a module, a file of weights, an augmentation, code."""
        facts: dict[str, str] = {}
        classes: list[object] = [methods.find(self.config.method.name)]
        if self.own is not None:
            with generators.forked(self.device):
                generators.seed(self.device, self.settings.train.seed)
                classifier = self.classifier(pretrained=True, bare=True)
            facts = {f"network's {name}": fact for name, fact in identity.describe(classifier.network).items()}
            classes += map(type, classifier.network.modules())
            if self.own.pretrained:  # Its head is new, and may be drawn anew each time that a script runs.
                new = {parameter for head in classifier.heads() for parameter in head.parameters()}
                facts["network's weights"] = identity.tensor_digest(p for p in classifier.parameters() if p not in new)
        elif weights := local_digest(self.config.model.name, self.config.model.weights):
            facts["network's weights"] = weights
        if self.augment:
            facts[identity.AUGMENTATION], code = identity.contents(self.augment)
            classes += code
        return facts | {identity.CODE: identity.code_digest(classes)}
