"""Arrays that are sharded by batch and by head, on forced host devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_no_array_is_gathered(jax, axis_type):
    result = subprocess.run(
        [sys.executable, "-m", "tests.frameworks.jax_sharding_checks", axis_type],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
