"""Turns a user's plain function, such as a score_mod, into something that a kernel can call.

`capture` takes a `Snapshot` of the function on every call. Captured arrays and floats become
arguments of the kernel. The code, and every other captured value, are compile-time constants.
"""

import hashlib
import inspect
import linecache
import os
import sysconfig
import traceback
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ..language.failures import keep_error
from .captured_arrays import DTYPES, MOST_AXES, ArrayView, CapturedFloat
from .freezing import Freezer, Frozen, is_plain_function, thaw, unbound

_INTROSPECTING_NAMES = frozenset(["locals", "vars", "eval", "exec", "breakpoint", "set_trace"])


class Snapshot(NamedTuple):
    """A function and its captured values, except arrays. It references no user object but code."""

    name: str
    function: Frozen
    floats: tuple[str, ...]  # in hex
    uses_pytorch: bool = False  # then it must be traced before it is specialised

    def specialise(
        self, arrays: tuple[tuple[str, int], ...], real: type, returns: type
    ) -> "UserFunction":
        """Return the `UserFunction` for these (dtype, ndim) pairs. `returns` is `real` or bool."""
        for dtype, ndim in arrays:
            if dtype not in DTYPES:
                raise TypeError(f"{self.name} reads a {dtype} array; use {', '.join(DTYPES)}")
            if ndim > MOST_AXES:
                raise ValueError(f"{self.name} reads an array of {ndim} axes; {MOST_AXES} at most")
        return UserFunction(self.name, self.function, arrays, len(self.floats), real, returns)


def capture(
    function: Any, name: str, parameters: tuple[str, ...], allows_pytorch: bool = False
) -> tuple[Snapshot, dict[str, Any]]:
    """Return a snapshot of the function, and its arrays in order, keyed by labels for errors."""
    if not is_plain_function(function := unbound(function)):
        raise TypeError(
            f"{name} is a {type(function).__name__}; "
            f"pass a plain def or lambda of ({', '.join(parameters)})"
        )
    _check_parameters(function, name, parameters)
    freezer = Freezer(name, allows_pytorch)
    frozen = freezer.function(function)
    return Snapshot(name, frozen, tuple(freezer.floats), freezer.uses_pytorch), freezer.arrays


def _check_parameters(function: Any, name: str, parameters: tuple[str, ...]) -> None:
    """Check the signature by hand: `inspect.signature` would double the host time of a call."""
    count, named = len(parameters), set[str]()
    if isinstance(function, partial):
        count, named, function = count + len(function.args), {*function.keywords}, function.func
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    positional = names[: code.co_argcount]
    required = positional[count : len(positional) - len(function.__defaults__ or ())]
    missing = {*required, *names[len(positional) :]}.difference(function.__kwdefaults__ or ())
    unfilled = {*positional[count:], *names[len(positional) :]}
    has_room = count <= len(positional) or code.co_flags & inspect.CO_VARARGS
    if not (has_room and missing <= named <= unfilled):
        raise TypeError(
            f"{name} takes ({', '.join(names)}), but is called with ({', '.join(parameters)})"
            + " and a partial's arguments" * (count > len(parameters) or bool(named))
        )


class _Float32(np.float32):
    """A captured float in the simulator. It rounds as on a GPU, and `isinstance` finds a float."""

    __class__ = float  # type: ignore[assignment]


class UserFunction:
    """A mod as an attribute of a config. Kernels pass it its captures, then its own arguments.

    It is not a dataclass, because the compiler would take one for a nested config.
    """

    def __init__(
        self,
        name: str,
        frozen: Frozen,
        arrays: tuple[tuple[str, int], ...],
        float_count: int,
        real: type,
        returns: type,
        unchecked: tuple[int, ...] = (),
    ) -> None:
        """The `unchecked` arrays are known to be read in range, and have contiguous rows."""
        self.unchecked = unchecked
        self.name, self.frozen, self.real, self.returns = name, frozen, real, returns
        self.arrays, self.array_count, self.float_count = arrays, len(arrays), float_count
        self.code: CodeType = frozen[1].code
        self._key = name, frozen, arrays, float_count, real, returns, unchecked
        self._hash = hash(self._key)
        self._thawed: tuple[Any, Any] = None, None

    def __call__(self, captured: Any, *arguments: Any) -> tuple[Any, bool]:
        """Return the result and whether the function failed. A failed result is meaningless.

        This runs in the simulator. `compiler.lowering.mods` does the same on a GPU.
        """
        thawed_for, function = self._thawed
        if thawed_for is not captured:  # once for each launch
            pairs = zip(captured.arrays, self.arrays, strict=True)
            views = [
                ArrayView.of(array, *kind, self.real, i in self.unchecked)
                for i, (array, kind) in enumerate(pairs)
            ]
            kind = _Float32 if self.real is np.float32 else self.real
            function = thaw(self.frozen, views, [kind(x.value) for x in captured.floats])
            self._thawed = captured, function
        try:
            result = function(*arguments)
        except (IndexError, ArithmeticError, ValueError) as error:
            keep_error(error)
            return self.returns(0), True
        if type(result) is self.returns:
            return result, False
        if isinstance(result, np.ndarray) and not result.ndim:  # from np.where
            result = result[()]
        is_bool = isinstance(result, bool | np.bool_)
        is_number = not is_bool and isinstance(result, int | float | np.integer | np.floating)
        if not (is_bool if self.returns is bool else is_number):
            raise TypeError(self.wrong_result("None" if result is None else repr(result)))
        return self.returns(result), False

    def replaced(
        self,
        frozen: Frozen,
        more: tuple[tuple[str, int], ...] = (),
        unchecked: tuple[int, ...] = (),
    ) -> "UserFunction":
        """Return other code with the same captures, and perhaps more arrays or fewer checks."""
        rest = self.float_count, self.real, self.returns, self.unchecked + unchecked
        return UserFunction(self.name, frozen, self.arrays + more, *rest)

    def wrong_result(self, what: str) -> str:
        wanted = "a number"
        if self.returns is bool:
            wanted = "a bool (compare a number with `!= 0`, and negate with `not`, not `~`)"
        place = quote_line(self.code.co_filename, self.code.co_firstlineno)
        return f"{self.name} must return {wanted}, but returns {what}\n{place}"

    def float_arguments(self, floats: tuple[str, ...]) -> tuple[CapturedFloat, ...]:
        with np.errstate(over="ignore"):
            return tuple(CapturedFloat(self.real(float.fromhex(x))) for x in floats)

    def uses(self, index: int) -> bool:
        """Return False only if the function certainly never reads this positional parameter."""
        code = self.frozen[1]
        raw = code.code
        if self.frozen[0] == "partial":
            index += len(self.frozen[3])
        place = index if index < raw.co_argcount else raw.co_argcount + raw.co_kwonlyargcount
        name = raw.co_varnames[place]
        is_read = name in code.variables or name in raw.co_cellvars
        return is_read or not _INTROSPECTING_NAMES.isdisjoint(raw.co_names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        facts = self.name, self.frozen, self.arrays, self.real.__name__, self.returns.__name__
        text = repr((*facts, self.unchecked))
        return f"<{self.name} {hashlib.sha256(text.encode()).hexdigest()[:32]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, self._key


def explain_failure(error: Exception, code: CodeType, advice: str = "") -> str:
    """Describe an error from tracing `code`, with the innermost line that is the user's."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [(x.filename, x.lineno) for x in frames if not _is_librarys(x.filename)]
    own = [(x.filename, x.lineno) for x in frames if x.filename == code.co_filename]
    file, line = [(code.co_filename, code.co_firstlineno), *own, *users][-1]
    reason = str(error).partition("\n")[0] or type(error).__name__
    return f"{reason}{'; ' * bool(advice)}{advice}\n{quote_line(file, line or 0)}"


def _is_librarys(file: str) -> bool:
    folders = *map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1])
    return file.startswith((*(os.path.join(x, "") for x in folders), "<frozen", "<eval_with_key>"))


def quote_line(file: str, line: int) -> str:
    """Format a source line as a traceback does."""
    return f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
