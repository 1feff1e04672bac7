"""Ctrl-C waits for the end of a step, so that no step is left half taken."""

import signal
from types import FrameType
from typing import Any

from stochapprox.optim._private_apis import plain_signals


class Deferred:
    """A second Ctrl-C does not wait, in case the step hangs on a process that has gone."""

    def __enter__(self) -> None:
        self._frames: list[FrameType | None] = []
        self._signals = plain_signals()
        self._handler: Any = self._signals.getsignal(signal.SIGINT)
        try:
            if callable(self._handler):
                self._signals.signal(signal.SIGINT, self._note)
        except ValueError:  # this is not the main thread, which alone is interrupted
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            self._signals.signal(signal.SIGINT, self._handler)
            if self._frames:
                self._handler(signal.SIGINT, self._frames[0])

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._frames:
            self._frames.clear()
            self._handler(number, frame)
        else:
            self._frames.append(frame)
