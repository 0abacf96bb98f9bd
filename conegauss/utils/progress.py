"""One status line on a terminal, shown only while a long computation runs."""

import sys
from contextvars import ContextVar
from time import monotonic
from typing import Self

# In seconds: the time before the first line, and between two.
DELAY, INTERVAL = 2.0, 0.2

_current: ContextVar[ProgressLine | None] = ContextVar("progress", default=None)


class ProgressLine:
    """A context in which `report_progress` writes to standard error. The line is erased on exit."""

    def __enter__(self) -> Self:
        self.stage, self._width = "", 0
        self._start_time = monotonic()
        self._next_time, self._token = self._start_time + DELAY, _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        if self._width:
            self._write("")

    def _write(self, text: str) -> None:
        sys.stderr.write(f"\r{text:<{self._width}}\r")
        sys.stderr.flush()
        self._width = len(text)

    def update(self, iteration: int, objective: float) -> None:
        if (now := monotonic()) >= self._next_time:
            self._next_time = now + INTERVAL
            import multiprocessing

            # Worker processes share their parent's terminal.
            if getattr(sys.stderr, "isatty", bool)() and multiprocessing.parent_process() is None:
                self._write(
                    f"{now - self._start_time:.0f} s: {self.stage}iteration {iteration}, objective {objective:.8g}"
                )


def report_progress(iteration: int, objective: float) -> None:
    if (line := _current.get()) is not None:
        line.update(iteration, objective)


def set_progress_stage(stage: str) -> None:
    if (line := _current.get()) is not None:
        line.stage = stage
