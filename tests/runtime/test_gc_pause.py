import gc
import weakref

import pytest

from numba_fa import KernelConfig
from numba_fa.plan.families import FAMILIES
from numba_fa.runtime.gc_pause import collector_pause
from numba_fa.spec.features import Features

from ..gpus import GPUS
from ..support.planning import specialise


class Graph:
    pass


def make_cycles():
    for _ in range(5000):
        cycle = []
        cycle.append(cycle)


@pytest.fixture
def set_threshold():
    before = gc.get_threshold()
    yield gc.set_threshold
    gc.set_threshold(*before)


def test_the_collector_restarts_when_the_last_pause_ends():
    with collector_pause:
        with collector_pause:
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.compiler
def test_a_compile_keeps_none_of_its_callers_graphs_for_a_later_capture(set_threshold):
    from numba_fa.compiler.jit import compile_cubin

    config = specialise(KernelConfig("simple"), GPUS["sm_90"], "float16", 8, 8, Features())

    def capture():
        graph = Graph()
        with collector_pause:
            compile_cubin(FAMILIES["simple"].forward, config, (9, 0))
        return weakref.ref(graph)

    set_threshold(10**8)
    assert capture()() is None


def test_a_pause_sets_off_no_collection_of_older_garbage(set_threshold):
    graph = Graph()
    graph.cycle, alive = graph, weakref.ref(graph)
    for _ in range(12):  # which ages the graph, and makes its generation due
        gc.collect(0)
    with collector_pause:
        set_threshold(700, 10)
        del graph
        make_cycles()
    _ = [Graph() for _ in range(100)]  # the rest of a capture
    assert alive()


def test_a_collector_that_its_user_stopped_stays_idle():
    graph = Graph()
    graph.cycle, alive = graph, weakref.ref(graph)
    gc.disable()
    try:
        del graph
        with collector_pause:
            make_cycles()
        assert not gc.isenabled()
        assert alive()
    finally:
        gc.enable()
