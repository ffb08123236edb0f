"""Lets a test give the simulator fewer cases than a GPU, where each takes next to no time."""

import pytest


def cases(names, every_case, *, not_simulated):
    """Parametrize `backend` and `names`. Each case is a tuple."""
    every_case = list(every_case)
    assert all(case in every_case for case in not_simulated)
    simulated = [("simulator", *case) for case in every_case if case not in not_simulated]
    real = [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in every_case]
    return pytest.mark.parametrize(("backend", *names), simulated + real, ids=str)
