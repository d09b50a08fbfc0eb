"""Mark some cases of a parametrized test as slow."""

import pytest


def slow_where(cases, is_slow):
    """The `cases` for `parametrize`, with the `slow` mark where `is_slow(*case)` is true."""
    tuples = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*case, marks=pytest.mark.slow if is_slow(*case) else ()) for case in tuples
    ]
