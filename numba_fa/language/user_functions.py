"""A user's plain function, such as a score_mod, as something that a kernel can call.

`capture` takes a `Snapshot` of it on every call. Its code and the numbers that it captures are
compile-time constants; the arrays that it captures become arguments of the kernel.
"""

import hashlib
import inspect
import linecache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from .captured_arrays import DTYPES, MOST_AXES, ArrayView, CapturedArray, captured_array
from .freezing import Freezer, Frozen, thaw

__all__ = ["CapturedArray", "Snapshot", "UserFunction", "capture", "captured_array"]

_SEE_ALL_VARIABLES = frozenset(["locals", "vars", "eval", "exec", "breakpoint", "set_trace"])


class Snapshot(NamedTuple):
    """A function and what it captures, less its arrays. It keeps nothing of the user's but code."""

    name: str
    function: Frozen

    def uses(self, index: int) -> bool:
        """False only if the function certainly never reads this positional parameter."""
        code = self.function[1]
        raw = code.code
        place = index if index < raw.co_argcount else raw.co_argcount + raw.co_kwonlyargcount
        name = raw.co_varnames[place]
        is_read = name in code.variables or name in raw.co_cellvars
        return is_read or not _SEE_ALL_VARIABLES.isdisjoint(raw.co_names)

    def specialise(
        self, arrays: tuple[tuple[str, int], ...], real: type, returns: type
    ) -> "UserFunction":
        """`arrays` has the dtype and the number of axes of each. `returns` is `real` or bool."""
        for dtype, ndim in arrays:
            if dtype not in DTYPES:
                raise TypeError(f"{self.name} reads a {dtype} array; use {', '.join(DTYPES)}")
            if ndim > MOST_AXES:
                raise ValueError(f"{self.name} reads an array of {ndim} axes; {MOST_AXES} at most")
        return UserFunction(self, arrays, real, returns)


def capture(
    function: Any, name: str, parameters: tuple[str, ...]
) -> tuple[Snapshot, dict[str, Any]]:
    """The snapshot, and the arrays in their order, by a label for error messages."""
    if not isinstance(function, FunctionType):
        raise TypeError(
            f"{name} is a {type(function).__name__}; "
            f"pass a plain def or lambda of ({', '.join(parameters)})"
        )
    code = function.__code__
    most = len(parameters) if code.co_flags & inspect.CO_VARARGS else code.co_argcount
    least = code.co_argcount - len(function.__defaults__ or ())
    lacks_keywords = code.co_kwonlyargcount > len(function.__kwdefaults__ or ())
    if not least <= len(parameters) <= most or lacks_keywords:
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        raise TypeError(
            f"{name} takes ({', '.join(names)}), but is called with ({', '.join(parameters)})"
        )
    freezer = Freezer(name)
    return Snapshot(name, freezer.function(function)), freezer.arrays


class UserFunction:
    """A config's attribute. Kernels call it with its `CapturedArray`s and then its own arguments.

    Not a dataclass, which the compiler would take for a nested config.
    """

    def __init__(
        self, snapshot: Snapshot, arrays: tuple[tuple[str, int], ...], real: type, returns: type
    ) -> None:
        self.snapshot, self.arrays, self.real, self.returns = snapshot, arrays, real, returns
        self.array_count = len(arrays)
        self._key = snapshot, arrays, real, returns
        self._hash = hash(self._key)
        self._thawed: tuple[Any, Any] = None, None

    def __call__(self, arrays: tuple[CapturedArray, ...], *arguments: Any) -> Any:
        """In the simulator. `_numba.user_functions` is the same on a GPU."""
        thawed_for, function = self._thawed
        if thawed_for is not arrays:  # once for each launch
            pairs = zip(arrays, self.arrays, strict=True)
            views = [ArrayView.of(array, *kind, self.real) for array, kind in pairs]
            function = thaw(self.snapshot.function, views)
            self._thawed = arrays, function
        result = function(*arguments)
        if type(result) is self.returns:
            return result
        if isinstance(result, np.ndarray) and not result.ndim:  # from np.where
            result = result[()]
        is_bool = isinstance(result, bool | np.bool_)
        is_number = not is_bool and isinstance(result, int | float | np.integer | np.floating)
        if not (is_bool if self.returns is bool else is_number):
            raise TypeError(self.wrong_result("None" if result is None else repr(result)))
        return self.returns(result)

    def wrong_result(self, what: str) -> str:
        code: CodeType = self.snapshot.function[1].code
        wanted = "a number"
        if self.returns is bool:
            wanted = "a bool (compare a number with `!= 0`, and negate with `not`, not `~`)"
        place = quote_line(code.co_filename, code.co_firstlineno)
        return f"{self.snapshot.name} must return {wanted}, but returns {what}\n{place}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        facts = self.snapshot, self.arrays, self.real.__name__, self.returns.__name__
        return f"<{self.snapshot.name} {hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, self._key


def quote_line(file: str, line: int) -> str:
    """As a traceback does."""
    return f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
