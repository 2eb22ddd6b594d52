"""Train an image classifier from a few labels and many unlabeled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from aatmatch_fast import data as data
    from aatmatch_fast import methods as methods
    from aatmatch_fast import ops as ops
    from aatmatch_fast import reference as reference
    from aatmatch_fast.estimator import AatMatchClassifier as AatMatchClassifier
    from aatmatch_fast.runs.config import Config as Config
    from aatmatch_fast.runs.trainer import Trainer as Trainer

# Each name is imported when it is first used, so that `aatmatch --help` does not wait for torch.
_PACKAGES = ("data", "methods", "ops", "reference")
_HOMES = {
    "AatMatchClassifier": "estimator",
    "Backbone": "models.backbone",
    "Config": "runs.config",
    "Curriculum": "methods.curriculum",
    "InputError": "errors",
    "StopTraining": "errors",
    "Trainer": "runs.trainer",
    "TrainingError": "errors",
    "check_replay": "runs.replay_check",
    "compare": "comparison.runner",
    "evaluate": "inference.evaluation",
    "export": "inference.export",
    "find_images": "data.walk",
    "inspect": "runs.inspection",
    "load_model": "inference.model_file",
    "predict": "inference.predict",
    "resume": "runs.commands",
    "sort_into": "inference.sorting",
    "suggest": "runs.suggestion",
    "train": "runs.commands",
    "train_baseline": "runs.commands",
}
__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
