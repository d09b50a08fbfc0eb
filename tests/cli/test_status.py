"""Long work shows what it is, and leaves a command's results whole."""

import gzip
import io
import random
import re
import sys
import threading

import pytest

from fewmax._app import activity
from fewmax.cli import progress, status


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Condition()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        with self.written:
            self.written.notify_all()
            return super().write(text)

    def shows(self, text, seconds=60):
        with self.written:
            return self.written.wait_for(lambda: text in self.getvalue(), seconds)


@pytest.fixture
def attach(monkeypatch):
    for name in ("TICK", "QUIET_ON_A_TERMINAL", "QUIET_IN_A_LOG"):
        monkeypatch.setattr(status, name, 0.01)
    monkeypatch.setattr(status, "IDLE", -1)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")

    def both_streams(is_terminal):
        monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
        monkeypatch.setattr(sys, "stdout", stream)
        return stream

    return both_streams


@pytest.mark.parametrize("is_terminal", [True, False])
def test_work_is_shown_whether_or_not_it_has_a_name(attach, is_terminal):
    stream = attach(is_terminal)
    with status.showing():
        assert stream.shows("working  (0:00:")
        with activity.doing("reading [/red]\x1b[2J", lambda: 0.5):
            for item in activity.tracked("scoring", range(4)):
                assert stream.shows(f"reading [/red]\\x1b[2J  50%, scoring  {25 * item}%")
    assert ("\x1b" in stream.getvalue()) == is_terminal
    assert ("━━━━━───── reading" in stream.getvalue()) == is_terminal
    assert sys.stderr is sys.stdout is stream
    assert not activity.current()


def test_a_result_erases_the_bar_first(attach):
    stream = attach(True)
    with status.showing(), activity.doing("a long name " * 20):
        assert stream.shows("a long name")
        sys.stdout.write("result\n")
    before = stream.getvalue().partition("result\n")[0]
    assert before.endswith("\x1b[1A\x1b[2K")  # up one line, and erase it
    assert before.count("\n") == 1


def test_waiting_for_input_is_no_news(attach, monkeypatch):
    monkeypatch.setattr(status, "IDLE", 0.02)
    monkeypatch.setattr(status.time, "process_time", lambda: 0.0)
    stream = attach(False)
    with status.showing(), activity.doing("reading -"):
        assert not stream.shows("reading", 0.2)
        monkeypatch.setattr(status.time, "process_time", status.time.monotonic)
        assert stream.shows("reading -  (0:00:")


@pytest.mark.parametrize("command", ["lm", "vectors"])
def test_training_says_its_speed_and_the_time_left(
    fewmax, topic_text, tmp_path, monkeypatch, command
):
    seen = []
    monkeypatch.setattr(progress, "note", lambda _: seen.append(activity.current()[0].what))
    fewmax(command, "train", topic_text, "--out", tmp_path / "out", "--epochs", 1, "--dim", 4)
    assert re.fullmatch(r"epoch 1/1  [\d,]+ tokens/s  0:00:00 left", seen[-1])


def test_a_compressed_file_is_measured_by_its_own_bytes(tmp_path):
    (path := tmp_path / "text.gz").write_bytes(gzip.compress(random.Random(0).randbytes(4 << 20)))
    with path.open("rb") as file, activity.reading("text", file) as reading:
        gzip.open(file).read(2 << 20)  # noqa: SIM115
        assert reading.fraction() == pytest.approx(0.5, abs=0.1)
    assert reading.fraction() is None
