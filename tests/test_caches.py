"""Nothing that a call remembers may grow with the calls' shapes, values or functions."""

import re
from pathlib import Path

import numba_fa

# Each is keyed on nothing, or on something of which there are few.
UNLIMITED = {
    "arrays/_cupy.py": "dtypes",
    "language/_numba/calls.py": "numba_fa's device functions",
    "language/_numba/declarations.py": "nothing",
    "language/_numba/user_functions/compilation.py": "types, within an entry of a limited cache",
    "ptx/wgmma.py": "forms of the instruction",
    "runtime/_driver.py": "devices",
    "runtime/_tools.py": "nothing",
    "simulator/_clocks.py": "block sizes",
}


def test_every_other_cache_has_a_limit():
    package = Path(numba_fa.__file__).parent
    unlimited = re.compile(r"^\s*@(functools\.)?cache$|= cache\(|maxsize=None", re.MULTILINE)
    found = [path for path in package.rglob("*.py") if unlimited.search(path.read_text())]
    assert {path.relative_to(package).as_posix() for path in found} == set(UNLIMITED)
