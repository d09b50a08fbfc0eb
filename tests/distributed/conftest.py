import inspect
import tempfile
from pathlib import Path

import pytest
from rank_pool import Pool

pools, stores = [], tempfile.TemporaryDirectory()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_ranks"):
        return None
    if not pools:
        pools.append(Pool(Path(tempfile.mkdtemp(dir=stores.name), "store")))
    names = inspect.signature(pyfuncitem.function).parameters
    pool = pools.pop()  # after a failure, the other ranks may wait in a collective for ever
    try:
        failure = pool.run(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    except EOFError:
        failure = "a rank died"
    if failure:
        pool.close()
        pytest.fail(failure, pytrace=False)
    pools.append(pool)
    return True
