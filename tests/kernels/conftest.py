import gc

import pytest

from numba_fa.api import _call
from numba_fa.simulator import _backend


@pytest.fixture(autouse=True)
def _set_compiled_objects_aside(request):
    """Numba keeps 150,000 objects per kernel, and each full collection would search them all."""
    yield
    if request.node.get_closest_marker("compiler"):
        gc.freeze()


@pytest.fixture
def two_multiprocessors(monkeypatch):
    """So that a simulated block of "wgmma" does several tasks."""
    monkeypatch.setattr(
        _backend, "SIMULATED_GPU", _backend.SIMULATED_GPU._replace(multiprocessors=2)
    )
    _call._plan.cache_clear()
    yield
    _call._plan.cache_clear()
