"""The results of `autotune` on disk: one JSON file for each class of problem.

The format's version is in the file and in its folder's name, so that releases with different
formats leave each other's files alone.
"""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

from ..config import KernelConfig
from ..config._kernel_config import given_fields
from ._cache import cache_folder, write_atomically

FORMAT = 1

ProblemClass = dict[str, Any]


def recall(problem: ProblemClass) -> KernelConfig | None:
    try:
        record = json.loads(_path(problem).read_bytes())
        if (record["format"], record["problem"]) == (FORMAT, problem):
            return KernelConfig(**record["config"])
    except (OSError, RuntimeError, ValueError, TypeError, KeyError):
        pass  # none, or a damaged one: it costs only a new search
    return None


def remember(problem: ProblemClass, config: KernelConfig) -> None:
    # Without the Nones, so that a new field changes no record.
    record = {"format": FORMAT, "problem": problem, "config": given_fields(config)}
    try:
        write_atomically(_path(problem), json.dumps(record, indent=1).encode() + b"\n")
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"autotune cannot save its result ({error}); set NUMBA_FA_CACHE_DIR to a folder that "
            "can be written",
            RuntimeWarning,
            stacklevel=3,
        )


def _path(problem: ProblemClass) -> Path:
    digest = hashlib.sha256(json.dumps(problem, sort_keys=True).encode()).hexdigest()
    return cache_folder() / f"autotune-{FORMAT}" / f"{digest[:40]}.json"
