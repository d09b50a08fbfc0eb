"""Defer Ctrl-C and SIGTERM until a long job can stop without loss."""

import signal
import threading
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """A first signal waits for `deliver`, or for the end of the block. A second acts at once."""

    def __init__(self, enabled: bool = True) -> None:
        self.pending: int | None = None
        self._handlers: dict[int, Any] = {}
        self._enabled = enabled and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        pending, self.pending = self.pending, None
        if pending is not None and exception[0] is None:
            signal.raise_signal(pending)

    def deliver(self) -> None:
        """Pass a pending signal to its previous handler. If that returns, keep deferring."""
        if self.pending is not None:
            self.__exit__(None)
            self.__enter__()

    def _hold(self, number: int, _frame: object) -> None:
        is_second, self.pending = self.pending is not None, number
        if is_second:
            self.deliver()
