"""Show what a command is busy with: on a terminal's last line, or now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import Any, TextIO, cast

from fewmax._app import activity
from fewmax.cli.output import printable

TICK, QUIET_ON_A_TERMINAL, QUIET_IN_A_LOG = 0.5, 1.0, 15.0  # seconds
IDLE = 0.02  # a process that uses less of a core than this is waiting for input
BAR_COLUMNS = 10


class _Status(threading.Thread):
    """The status appears after a time without output, so a quick command shows none."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(daemon=True)
        self.lock, self.ended = threading.RLock(), threading.Event()
        self._stream, self._began = stream, time.monotonic()
        self._last_output = self._began
        self._live: Any = None  # rich's display, while it is on the terminal

    def run(self) -> None:
        used = time.process_time()
        quiet = QUIET_ON_A_TERMINAL if self._stream.isatty() else QUIET_IN_A_LOG
        while not self.ended.wait(TICK):
            before, used = used, time.process_time()
            with self.lock:
                if used - before < IDLE * TICK:
                    self.clear()
                elif time.monotonic() - self._last_output > quiet:
                    self._show()

    def clear(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._last_output = None, time.monotonic()

    def _show(self) -> None:
        shares = [(printable(work.what), work.fraction()) for work in activity.current()]
        parts = (what if done is None else f"{what}  {done:.0%}" for what, done in shares if what)
        elapsed = timedelta(seconds=round(time.monotonic() - self._began))
        text = f"{', '.join(parts) or 'working'}  ({elapsed})"
        if self._stream.isatty():
            self._draw(next((done for _, done in shares if done is not None), 0), text)
        else:
            print(text, file=self._stream, flush=True)
            self._last_output = time.monotonic()

    def _draw(self, done: float, text: str) -> None:
        from rich.console import Console  # here, since a log needs none of rich
        from rich.live import Live
        from rich.text import Text

        self._live = self._live or Live(
            console=Console(file=self._stream),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        bar = ("━" * round(done * BAR_COLUMNS)).ljust(BAR_COLUMNS, "─")
        self._live.update(Text(f"{bar} {text}", no_wrap=True, overflow="ellipsis"), refresh=True)


class _Clearing:
    """A stream that takes the status away before it writes."""

    def __init__(self, stream: TextIO, status: _Status) -> None:
        self._stream, self._status = stream, status

    def write(self, text: str) -> int:
        with self._status.lock:
            self._status.clear()
            return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def showing() -> Iterator[None]:
    if sys.stdout is None or sys.stderr is None:  # closed by the shell
        yield
        return
    status = _Status(sys.stderr)
    # What goes into a pipe may reach the terminal too, as with `| head`.
    is_shared = sys.stderr.isatty() and (sys.stdout.isatty() or not sys.stdout.seekable())
    out, err = (cast(TextIO, _Clearing(stream, status)) for stream in (sys.stdout, sys.stderr))
    status.start()
    try:
        with redirect_stderr(err), redirect_stdout(out) if is_shared else nullcontext():
            yield
    finally:
        status.ended.set()
        status.join()
        status.clear()
