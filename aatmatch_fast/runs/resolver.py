"""Decides all that the user left open. Every automatic value is here, or in a recipe that is picked here."""

from aatmatch_fast import models
from aatmatch_fast.config import layers
from aatmatch_fast.config.data import LARGEST_SIDE
from aatmatch_fast.config.layers import IN_MEMORY, Layer
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.errors import InputError
from aatmatch_fast.hardware import Machine
from aatmatch_fast.models.backbone import Backbone
from aatmatch_fast.models.published import DINOV2
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.sources import DataFacts, Prepared

DEFAULT_NETWORK = DINOV2
_LEAST_SIDE = 24
"""Smaller images are not what any network was pretrained on."""

# By what is trained, and whether on a GPU: B, the passes over the pool, and the least and the most steps.
_SCHEDULES = {
    ("scratch", False): (8, 100, 1_000, 6_000),
    ("scratch", True): (64, 300, 2_000, 50_000),
    ("swift", False): (32, 40, 500, 6_000),
    ("swift", True): (128, 200, 2_000, 30_000),
    ("whole", False): (8, 15, 300, 1_000),
    ("whole", True): (32, 20, 500, 5_000),
    ("stages", False): (4, 1, 100, 300),
    ("stages", True): (16, 10, 300, 2_000),
}
_ABOUT_THE_STEPS = ("method.", "optimizer.", "model.tuned_blocks", "train.batch_size", "train.mu")
_STEP_SHARE = 0.6
"""Of a GPU's memory. The pool may take a quarter, and the rest is for CUDA itself and its workspaces."""


def resolve(
    config: Config,
    data: DataFacts,
    machine: Machine,
    own: Backbone | None = None,
    *,
    from_python: bool = False,
    augmented: bool = False,
) -> tuple[Settings, Backbone]:
    """Settings with nothing left open, but for the steps of a run that is given in minutes, and their network."""
    recipes = config.beneath(IN_MEMORY if from_python else "digits")
    settings = config.over(recipes)
    if own is not None and settings.model.weights is not None:
        raise InputError("model.weights are for a named network. Load them into your module yourself.")
    if config.recipe in ("fine-tune", "fine-tune-gently") and own is None and settings.model.name is None:
        raise InputError(f"The recipe {config.recipe} needs a pretrained network. Name one, as --model timm/NAME.")
    name = settings.model.name or _network(config, recipes, settings, data.format(settings.data), machine)
    backbone = own or models.find(settings.model.model_copy(update={"name": name}))
    settings = config.over((_fine_tuning if backbone.pretrained else _from_scratch)(config, recipes, backbone))
    _check_stages(settings, backbone)

    train, fast = settings.train, settings.train.backend == "fast"
    decided: Layer = {"model.name": backbone.name} | ({"data.source": IN_MEMORY} if from_python else {})
    staged = settings.model.fits_head
    decided |= _sides(settings, data, backbone) if staged else _images(settings, data, backbone, machine, from_python)
    if train.precision == "auto":
        decided["train.precision"] = "bf16" if fast and machine.bfloat16 else "fp32"
    if config.said().keys() & {"optimizer.lr", "optimizer.rated_steps"} == {"optimizer.lr"}:
        decided["optimizer.rated_steps"] = None
    if settings.model.int8 is None and staged:
        decided["model.int8"] = backbone.int8 and fast and train.precision in ("auto", "bf16")
    if settings.model.channels_last is None:
        decided["model.channels_last"] = fast and backbone.channels_last
    settings = settings.replace(decided)

    usual, passes, least, most = _SCHEDULES[
        "stages" if staged else "whole" if backbone.pretrained else backbone.recipe or "scratch", machine.gpu
    ]
    batch_size = train.batch_size or _batch_that_fits(usual, settings, data, backbone, machine)
    decided = {"train.batch_size": batch_size}
    if train.steps is None and train.minutes is None:
        asked = augmented or any(key.startswith(_ABOUT_THE_STEPS) for key in config.said())
        steps = round(min(max(passes * data.pool_size // (batch_size * train.mu), least), most), -2)
        decided["train.steps"] = steps if asked or (machine.gpu and machine.kernels) or not staged else 0
    return settings.replace(decided), backbone


def check_machine(settings: Settings, machine: Machine) -> None:
    """Refuse settings that this machine cannot follow. Stored ones may come from another."""
    if machine.gpu and settings.train.precision == "fp64":
        raise InputError("Precision fp64 is for checks on the CPU. Add --device cpu.")
    if machine.gpu and settings.train.precision == "bf16" and not machine.bfloat16:
        raise InputError(
            "This GPU has no bfloat16, which needs compute capability 8.0. Train with --precision fp32. "
            "A run that began in bfloat16 goes on with a newer GPU, or with --device cpu."
        )


def _check_stages(settings: Settings, backbone: Backbone) -> None:
    model = settings.model
    if backbone.side is None and (model.fits_head or model.tuned_blocks != "all"):
        raise InputError(f"A fitted head and model.tuned_blocks need a pretrained network, not {backbone.name}.")
    if not model.fits_head and settings.train.steps == 0:
        raise InputError("train.steps = 0 would learn nothing. It is for a pretrained network with a fitted head.")
    if not model.fits_head and model.int8:
        raise InputError("model.int8 is for a pretrained network with a fitted head.")
    if not model.fits_head and model.side is not None:
        raise InputError("model.side is for a pretrained network with a fitted head. Use --image-size.")


def _network(config: Config, recipes: list[Layer], settings: Settings, format: ImageFormat, machine: Machine) -> str:
    small = max(format.height, format.width) < _LEAST_SIDE
    own_images = config.recipe is None and recipes == layers.read_recipe("own-images")
    if ((own_images and not small) or config.recipe == "pretrained") and settings.model.pretrained:
        return DEFAULT_NETWORK
    return "swift-2" if machine.gpu and not small else "swift"


def _fine_tuning(config: Config, recipes: list[Layer], backbone: Backbone) -> list[Layer]:
    """A recipe that was named keeps all but what fine-tuning changes. Of any other, only the data counts."""
    own_images = layers.read_recipe("own-images")
    tuning = layers.read_recipe("fine-tune" if backbone.has_batch_norm else "fine-tune-gently")[len(own_images) :]
    if tuning[0] in recipes:
        return recipes
    stages = layers.read_recipe("pretrained")[-1]
    if config.recipe is not None:
        about_the_length = ("train.", "optimizer.rated_steps")
        stages = {key: value for key, value in stages.items() if not key.startswith(about_the_length)}
        return [*_without_muon(recipes), *tuning, stages]
    return [*own_images, *tuning, stages, _about_the_data(recipes)]


def _from_scratch(config: Config, recipes: list[Layer], backbone: Backbone) -> list[Layer]:
    """A network's own recipe is treated as fine-tuning's is. Muon's rate and decay come and go with Muon."""
    if backbone.recipe is not None:
        own, own_images = layers.read_recipe(backbone.recipe), layers.read_recipe("own-images")
        if config.recipe is None:
            recipes = [*own, _about_the_data(recipes)]
        elif recipes == own[: len(recipes)]:
            recipes = own
        elif own[-1] not in recipes:
            kept = {"train.mu": config.over(recipes).train.mu}
            recipes = [*layers.with_layers(recipes, layers.read_recipe("short-run")), *own[len(own_images) :], kept]
    if config.over(recipes).optimizer.name != "muon":
        return _without_muon(recipes)
    return layers.with_layers(recipes, layers.read_recipe("muon")[-1:])


def _without_muon(recipes: list[Layer]) -> list[Layer]:
    return [layer for layer in recipes if layer.get("optimizer.name") != "muon"]


def _about_the_data(recipes: list[Layer]) -> Layer:
    return {key: value for key, value in layers.stack(recipes).items() if key.startswith(("data.", "augment."))}


def _usual_side(backbone: Backbone) -> int:
    return backbone.side if backbone.side and backbone.side <= 384 else 224


def _sides(settings: Settings, data: DataFacts, backbone: Backbone) -> Layer:
    """Larger images are decoded to the square that the network sees. Smaller ones stay, and it enlarges them."""
    said, format = settings.data, data.format(settings.data)
    longer, usual = max(format.height, format.width), _usual_side(backbone)
    usual = min(max(usual, said.smallest_side or 0), said.largest_side or LARGEST_SIDE)
    wanted = settings.model.side or said.image_size or usual
    side = wanted if backbone.accepts(wanted, wanted) else backbone.nearest_side(wanted)
    if isinstance(data, Prepared):
        return {"model.side": side, "data.resize": said.resize or format.resize}
    size = said.image_size or (side if side <= longer else None)
    return {"model.side": side, "data.image_size": size, "data.resize": said.resize or backbone.resize}


def _images(settings: Settings, data: DataFacts, backbone: Backbone, machine: Machine, from_python: bool) -> Layer:
    """The largest size that this network accepts, and trains on in reasonable time on this machine."""
    said = settings.data
    if isinstance(data, Prepared):
        return {"data.resize": said.resize or data.format(said).resize}
    if from_python:
        largest = LARGEST_SIDE
    elif backbone.side is None:
        largest = 64 if machine.gpu else 32
    else:
        largest = _usual_side(backbone) if machine.gpu else 64
    decided = {"data.largest_side": said.largest_side or largest, "data.resize": said.resize or backbone.resize}
    format = data.format(settings.replace(decided).data)
    if said.image_size is None and not backbone.accepts(format.height, format.width):
        decided["data.image_size"] = backbone.nearest_side(max(format.height, format.width))
    return decided


def _batch_that_fits(usual: int, settings: Settings, data: DataFacts, backbone: Backbone, machine: Machine) -> int:
    """Halve B until a rank's share of the step fits its GPU."""
    if machine.memory is None:
        return usual
    format = data.format(settings.data)
    weights, per_image = backbone.training_bytes(format.squared(settings.model.side))
    # AatMatch keeps the most rows for its backward pass: three views of the pool and two of the labeled images.
    per_labeled = per_image * max(2 + 3 * settings.train.mu, 6) * (0.6 if settings.train.precision == "bf16" else 1)
    # The student, its gradients, two moments, the momentum model and the result.
    room, batch_size = _STEP_SHARE * machine.memory - 6 * weights, usual
    while batch_size % (2 * machine.ranks) == 0 and batch_size // machine.ranks * per_labeled > room:
        batch_size //= 2
    return batch_size
