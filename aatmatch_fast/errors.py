"""The errors that the command line reports without a traceback."""


class InputError(ValueError):
    """A setting, file or folder that the user can put right. The message names the cause."""


class TrainingError(RuntimeError):
    """A run that cannot go on. The message says what was kept and what to do."""
