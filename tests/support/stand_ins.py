"""For tests in which the CPU plays a GPU."""

import sys

from fewmax import _checks


def replace_everywhere(monkeypatch, name, replacement):
    """A function of `_checks`, in every module that has already imported it."""
    original = getattr(_checks, name)
    for module_name, module in list(sys.modules.items()):
        is_user = module_name.startswith("fewmax.") and module is not _checks
        if is_user and vars(module).get(name) is original:
            monkeypatch.setattr(module, name, replacement)
    monkeypatch.setattr(_checks, name, replacement)
