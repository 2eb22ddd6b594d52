"""The errors that the command line reports without a traceback."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """A setting, file or folder that the user can put right. The message names the cause."""


class TrainingError(RuntimeError):
    """A run that cannot go on. The message says what was kept and what to do."""


class Interrupted(TrainingError):
    """A run that saved and stopped because a signal told it to."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class StopTraining(Exception):
    """A callback raises this to end the run now, with the model as it is."""


def unknown(kind: str, name: str, known: Collection[str]) -> InputError:
    """The error for a name that is not among the known ones."""
    close = get_close_matches(name[:80], known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}." * (len(known) <= 25)
    return InputError(f"Unknown {kind}: {name!r:.80}. {hint}".strip())


def missing_extra(feature: str, extra: str) -> InputError:
    return InputError(f'{feature} needs an extra. In the checkout, run: pip install ".[{extra}]"')
