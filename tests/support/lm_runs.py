"""Interrupt a language model's training, and read what it saved."""

import signal

from fewmax import lm
from fewmax.lm.storage.folder import FILES


def saved(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def ctrl_c_at(step):
    def report(event):
        if isinstance(event, lm.Progress) and event.step == step:
            signal.raise_signal(signal.SIGINT)

    return report
