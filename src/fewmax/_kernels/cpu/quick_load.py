"""Load a cached kernel without first importing all that Numba needs to compile one.

That import, with SciPy's if it is installed, takes a third of a second. Skipping it uses Numba's
private names, so any release of Numba that this was not tested with goes its usual way.
"""

from typing import Any

import numba
from numba.core.runtime import rtsys

NEWEST_TESTED = (0, 68)


def load_quickly(kernel: Any) -> None:
    """For a kernel that calls nothing else but Numba's allocator and threads, and C's maths."""
    if numba.version_info.short > NEWEST_TESTED or numba.config.DISABLE_JIT:
        return
    cache = kernel._cache

    def load(signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with cache._guard_against_spurious_io_errors():
            if (found := cache._load_overload(signature, context)) is not None:
                return found
        context.refresh()  # for the compilation that follows
        return None

    cache.load_overload = load
