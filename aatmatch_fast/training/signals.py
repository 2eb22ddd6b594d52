"""SIGTERM and Ctrl-C, held until the step is whole."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class StopRequest:
    """Notes the first signal. Later ones change nothing, since `torchrun` repeats a Ctrl-C to its ranks."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or number
