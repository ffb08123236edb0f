"""What a public call would launch, found without running it."""

import pytest

from numba_fa.engine.program import forget_programs
from numba_fa.plan import passes, tiles
from numba_fa.plan.families.family import Problem
from numba_fa.simulator import launcher as simulator
from numba_fa.spec.element import Elements


class _PlannedError(Exception):
    """Ends a call before it runs."""


def plan_of(call, gpu):
    """Return the launches of `call(backend=...)` on a GPU, and the bytes of each scratch array."""

    def stop(launches, spans, names):
        raise _PlannedError(launches, [len(span) for span in spans[len(names) :]])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator, "SIMULATED_GPU", gpu)
        patch.setattr(simulator, "prepare", stop)
        forget_programs()
        with pytest.raises(_PlannedError) as stopped:
            call(backend="simulator")
    return stopped.value.args


def launches_of(call, gpu):
    return plan_of(call, gpu)[0]


def specialise(config, gpu, dtype, *dims_and_features):
    return tiles.specialise(config, gpu, Problem(Elements(dtype), *dims_and_features))


def plan_passes(config, gpu, dtype, dims, features, may_add_dq):
    return passes.plan_passes(config, gpu, Problem(Elements(dtype), *dims, features), may_add_dq)
