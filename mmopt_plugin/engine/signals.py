"""Keeps Ctrl-C and SIGTERM, whose handlers may raise or save, from landing in the middle of a step."""

from __future__ import annotations

import signal
import threading
from typing import Any


class HeldSignals:
    """Holds back the signals that arrive within this context, and runs their handlers on the way out."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # the only one that runs handlers
            try:
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        signal.signal(number, self._arrived.__setitem__)
            except BaseException:  # from a handler that was not yet replaced
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        for number, handler in reversed(self._handlers.items()):
            signal.signal(number, handler)
        for number, frame in self._arrived.items():
            self._handlers[number](number, frame)
