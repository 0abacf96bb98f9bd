"""Ctrl-C for solvers that poll a callback."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def defer_interrupt() -> Iterator[Callable[[Any], bool]]:
    """Yield a callback that is true after Ctrl-C, and deliver the signal on leaving.

    Clarabel and Fusion both drop a KeyboardInterrupt that is raised inside a callback.
    """
    caught: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    is_handled = callable(previous) and threading.current_thread() is threading.main_thread()
    if is_handled:
        signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield lambda _: bool(caught)
    finally:
        if is_handled:
            signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)
