"""Show what a command is busy with: on a terminal's last line, or now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO

from fewmax._app import activity
from fewmax.cli.output import printable, wrapped

if TYPE_CHECKING:
    from rich.progress import Progress

TICK, QUIET_ON_A_TERMINAL, QUIET_IN_A_LOG = 0.5, 1.0, 15.0  # seconds
BRIEF = 1.0  # seconds; a shorter part of a longer activity would only flicker
IDLE = 0.1  # a process that uses less of a core than this is waiting for input
BAR_COLUMNS = 10


class _Status:
    """The status line. It appears after a time without output, so a quick command shows none."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.is_terminal = stream, stream.isatty()
        self.lock, self.ended = threading.RLock(), threading.Event()
        self._began = self._last_output = time.monotonic()
        self._bar: Progress | None = None

    def watch(self) -> None:
        used = time.process_time()
        while not self.ended.wait(TICK):
            before, used = used, time.process_time()
            is_idle = used - before < IDLE * TICK
            quiet = QUIET_ON_A_TERMINAL if self.is_terminal else QUIET_IN_A_LOG
            with self.lock:
                if is_idle and any(work.may_wait for work in activity.current()):
                    self.clear()
                elif time.monotonic() - self._last_output > quiet:
                    self.show()

    def show(self) -> None:
        text, done = self._describe()
        with self.lock:
            if bar := self._bar or self._new_bar():
                total = None if done is None else 1
                bar.tasks[0].total = total  # `update` cannot take a total away
                bar.update(bar.task_ids[0], completed=done or 0, description=text, refresh=True)
                bar.start()
            else:
                print(wrapped(text), file=self.stream, flush=True)
                self._last_output = time.monotonic()

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._last_output = None, time.monotonic()

    def _describe(self) -> tuple[str, float | None]:
        """The text, and how far the outermost activity that knows it has come."""
        now, named = time.monotonic(), [work for work in activity.current() if work.what]
        shown = named[:1] + [work for work in named[1:] if now - work.began > BRIEF]
        parts, fractions = [], []
        for work in shown:
            done = work.fraction()
            fractions += [] if done is None else [done]
            parts.append(printable(work.what) + ("" if done is None else f"  {done:.0%}"))
        elapsed = f"({timedelta(seconds=round(now - self._began))})"
        detail = (shown and shown[-1].detail) or elapsed
        return f"{', '.join(parts) or 'working'}  {detail}", next(iter(fractions), None)

    def _new_bar(self) -> "Progress | None":
        """None unless this is a terminal that can redraw a line. Only then is rich imported."""
        if not self.is_terminal:
            return None
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        if not (console := Console(file=self.stream)).is_interactive:
            self.is_terminal = False
            return None
        one_line = Column(no_wrap=True, max_width=max(1, console.width - BAR_COLUMNS - 1))
        self._bar = progress.Progress(
            progress.BarColumn(BAR_COLUMNS),
            progress.TextColumn("{task.description}", markup=False, table_column=one_line),
            console=console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar.add_task("")
        return self._bar


class _Clearing:
    """A stream that takes the status away before it writes."""

    def __init__(self, stream: TextIO, status: _Status) -> None:
        self.stream, self._status = stream, status

    def write(self, text: str) -> int:
        with self._status.lock:
            self._status.clear()
            return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_active: list[_Status] = []


def is_on_a_terminal() -> bool:
    return any(status.stream.isatty() for status in _active)


def show_now() -> None:
    for status in _active:
        status.show()


@contextmanager
def showing() -> Iterator[None]:
    if sys.stdout is None or sys.stderr is None:  # closed by the shell
        yield
        return
    _active.append(status := _Status(sys.stderr))
    # What goes into a pipe may rwork the terminal too, as with `| head`.
    is_shared = status.is_terminal and (sys.stdout.isatty() or not sys.stdout.seekable())
    names = ("stderr", "stdout") if is_shared else ("stderr",)
    for name in names:
        setattr(sys, name, _Clearing(getattr(sys, name), status))
    (watcher := threading.Thread(target=status.watch, daemon=True)).start()
    try:
        yield
    finally:
        status.ended.set()
        watcher.join()
        status.clear()
        _active.remove(status)
        for name in names:
            if isinstance(stream := getattr(sys, name), _Clearing):  # not after a broken pipe
                setattr(sys, name, stream.stream)
