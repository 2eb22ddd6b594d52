"""timm's networks: from its registry, from a hub or from a folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.models.backbone import Backbone, has_batch_norm

REGISTRY, HUB = "timm/", "hf-hub:"
DINOV2 = f"{REGISTRY}vit_small_patch14_dinov2.lvd142m"

# These arguments of `timm.create_model` would let a stranger's file read other files, or escape the meta device.
_FORBIDDEN = ("pretrained", "checkpoint_path", "cache_dir", "device")
_WEIGHT_FILES = (".safetensors", ".pth", ".pth.tar", ".bin")
"""Those that timm looks for in a folder."""


@dataclass(frozen=True)
class Architecture:
    """What builds a timm network with no file and no download."""

    name: str
    sized: bool
    """Whether it is built for one size of image."""
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(name, _registered(name)["fixed_input_size"])

    def build(self, classes: int, format: ImageFormat, weights: Mapping[str, Any] | None = None) -> nn.Module:
        """`weights` is timm's record of where the pretrained ones are."""
        _registered(self.name)
        if any(key.startswith(_FORBIDDEN) for key in self.arguments):
            raise InputError(f"The arguments of {self.name} may not start with any of {', '.join(_FORBIDDEN)}.")
        size = {"img_size": (format.height, format.width)} if self.sized else {}
        try:
            arguments = {**self.arguments, **size, "num_classes": classes}
            return _timm().create_model(self.name, weights is not None, weights, **arguments)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"Cannot build {self.name} for {format.width} × {format.height} pixels: {error}") from None

    def outline(self, classes: int, height: int, width: int) -> nn.Module:
        """The network with no memory behind its tensors."""
        with torch.device("meta"):
            return self.build(classes, ImageFormat(height, width, 3)).eval()


def published(name: str, weights: str | None, pretrained: bool) -> Backbone:
    """Reads the network's description. Its weights are read only by `load`."""
    architecture, record = _describe(name)
    side = record["input_size"][-1]
    own = architecture.outline(2, side, side)
    patch = getattr(getattr(own, "patch_embed", None), "patch_size", None)
    stride = patch[0] if isinstance(patch, tuple) else 1

    @cache
    def accepts(height: int, width: int) -> bool:
        if height % stride or width % stride or (architecture.sized and height != width):
            return False  # It would drop the border that does not fill a patch.
        try:
            outline = architecture.outline(2, height, width) if architecture.sized else own
            outline(torch.zeros(2, record["input_size"][0], height, width, device="meta"))
        except (RuntimeError, ValueError, AssertionError):
            return height == width == side
        # timm fits the weights to another size only for the networks that can change theirs.
        return hasattr(own, "set_input_size") or _shapes(outline) == _shapes(own)

    return Backbone(
        name,
        architecture.build,
        load=partial(_load, name, architecture, record, weights) if pretrained else None,
        normalisation=(record["mean"], record["std"]),
        resize="bilinear" if record["interpolation"] == "bilinear" else "bicubic",
        side=side,
        accepts=accepts,
        stride=stride if stride > 8 else 16,
        has_batch_norm=has_batch_norm(own),
        int8=name == DINOV2,
        architecture=vars(architecture),
    )


def dinov2(weights: str | None) -> Backbone:
    """What `published` finds of it, written out, so that a look at the data does not wait seconds for timm."""
    architecture = Architecture(DINOV2.removeprefix(REGISTRY), sized=True)

    def load(classes: int, format: ImageFormat) -> nn.Module:
        return _load(DINOV2, architecture, _registered(architecture.name), weights, classes, format)

    return Backbone(
        DINOV2,
        architecture.build,
        load=load,
        normalisation=((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        resize="bicubic",
        side=518,
        accepts=lambda height, width: height == width and height % 14 == 0,
        stride=14,
        has_batch_norm=False,
        int8=True,
        architecture=vars(architecture),
    )


def local_digest(name: str | None, weights: str | None) -> str | None:
    """Of the weights that are the user's own files, if they are at hand."""
    folder = Path(name or "")
    files = [Path(weights)] if weights else sorted(folder.glob("[!.]*")) if folder.is_absolute() else []
    digests = []
    for path in files:
        if path.is_file() and (weights or path.name == "config.json" or path.name.endswith(_WEIGHT_FILES)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else None


def _timm() -> Any:
    """It takes a second to import, which only its own networks should pay."""
    import timm

    return timm


def _registered(name: str) -> dict[str, Any]:
    timm = _timm()
    try:
        record = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        record = None
    if record is None:
        raise unknown("timm network", name, timm.list_pretrained())
    return vars(record)


def _describe(name: str) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and timm's record of how it was trained."""
    if name.startswith(REGISTRY):
        return Architecture.of(name.removeprefix(REGISTRY)), _registered(name.removeprefix(REGISTRY))
    models = _timm().models
    read = models.load_model_config_from_hf if name.startswith(HUB) else models._hub.load_model_config_from_path
    try:
        found, architecture, arguments = read(name.removeprefix(HUB))
        record = vars(models.PretrainedCfg(**found))
    except Exception as error:  # The hub's client and the parser each have errors of their own.
        raise InputError(
            f"Cannot read {name} as timm publishes or saves a model, with its architecture in config.json: "
            f"{type(error).__name__}: {str(error)[:300]}"
        ) from None
    return Architecture(architecture, record["fixed_input_size"], arguments), record


def _load(
    name: str, architecture: Architecture, record: dict[str, Any], file: str | None, classes: int, format: ImageFormat
) -> nn.Module:
    try:
        if file is not None or record["source"] == "local-dir":
            models = _timm().models
            read = models.load_state_dict if file else models._hub.load_state_dict_from_path
            state = read(file or name, weights_only=True)
            # With a head that fits, timm loads strictly. Otherwise it would leave any missing layer random.
            state = _with_new_head(state, architecture.outline(classes, format.height, format.width), record)
            record = record | {"source": None, "state_dict": state, "num_classes": classes, "label_offset": 0}
        return architecture.build(classes, format, record)
    except InputError:
        raise
    except Exception as error:
        local = file is not None or record["source"] == "local-dir" or record["state_dict"]
        advice = "" if local else " With no network, give --weights FILE, or train from scratch with --model swift."
        what, reason = f"{file} into {name}" if file else name, " ".join(str(error)[:300].split())
        raise InputError(f"Cannot load the weights of {what}: {reason}{advice}") from None


def _with_new_head(state: dict[str, Tensor], outline: nn.Module, record: dict[str, Any]) -> dict[str, Tensor]:
    names = record["classifier"] or []
    prefixes = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
    shapes = {key: shape for key, shape in _shapes(outline).items() if key.startswith(prefixes)}
    body = {key: tensor for key, tensor in state.items() if not key.startswith(prefixes)}
    return body | {key: 0.01 * torch.randn(shape) * (len(shape) > 1) for key, shape in shapes.items()}


def _shapes(network: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in network.state_dict().items()}
