"""Keeps Ctrl-C and SIGTERM, whose handlers may raise or save, from landing in the middle of a step."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from typing import Any

_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_uint64 * 64  # more than any system's `struct sigaction`


class HeldSignals:
    """Holds back the signals that arrive within this context, and runs their handlers on the way out."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._actions: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # the only one that runs handlers
            try:
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        _sigaction(int(number), None, action := _Action())
                        self._actions[number], self._handlers[number] = action, handler
                        self._set_handler(number, self._arrived.__setitem__)
            except BaseException:  # from a handler that was not yet replaced
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        for number, handler in reversed(self._handlers.items()):
            self._set_handler(number, handler)
        for number, frame in self._arrived.items():
            self._handlers[number](number, frame)

    def _set_handler(self, number: int, handler: Any) -> None:
        """Change only Python's handler. ``signal.signal`` also drops any in C, such as ``faulthandler``'s."""
        signal.signal(number, handler)
        _sigaction(int(number), self._actions[number], None)
