"""Guards the registers of a `wgmma` that has started and has not been waited for."""

from typing import Any

import numpy as np

from ..language.memory import RegisterArray
from ..language.threads import SimulationError, running
from ..language.types import Registers


class InFlight:
    """Lends the first `count` of `registers` to a product, until `finish`."""

    def __init__(self, registers: Registers, count: int, may_read: bool) -> None:
        self.registers = np.asarray(registers).reshape(-1)[:count]
        self.may_read = may_read
        self.place = running.thread.place()
        self._owner = _owner(registers)
        _loans(self._owner).append(self)
        for array in self._owner, registers:
            if type(array) is RegisterArray:
                array.__class__ = _Guarded

    def finish(self) -> None:
        _loans(self._owner).remove(self)
        if not _loans(self._owner):
            self._owner.__class__ = RegisterArray  # at full speed again


class _Guarded(RegisterArray):
    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        if not isinstance(value, np.ndarray):  # a part is only a pointer
            self._check(index, writes=False)
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check(index, writes=True)
        super().__setitem__(index, _used(value, writes=False))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.get("out", ())
        if targets:
            options["out"] = tuple(_used(x, writes=True) for x in targets)
        result = getattr(ufunc, method)(*(_used(x, writes=False) for x in inputs), **options)
        return targets[0] if len(targets) == 1 else result

    def fill(self, value: Any) -> None:
        self[...] = value

    def copy(self, *args: Any, **options: Any) -> Any:
        return _used(self, writes=False).copy(*args, **options)

    def __repr__(self) -> str:
        return f"{np.asarray(self)!r} (lent to a wgmma)"

    __str__ = __repr__

    def _check(self, index: Any, writes: bool) -> None:
        if running.thread.block.at_prompt:
            return
        index = index if isinstance(index, tuple) else (index,)
        touched = np.asarray(self)[index if ... in index else (*index, ...)]
        for loan in _loans(_owner(self)):
            if (writes or not loan.may_read) and np.shares_memory(touched, loan.registers):
                part = "registers" if ... in index else f"register {list(index)}"
                raise SimulationError(
                    f"wgmma in flight: thread {running.thread.index} "
                    f"{'writes' if writes else 'reads'} {part} of a product's "
                    f"{'left operand' if loan.may_read else 'accumulator'} before its wait\n"
                    f"The product started at\n{loan.place}"
                )


def _used(value: Any, writes: bool) -> Any:
    """Check a use of all of `value`, and return it without its guard."""
    if not isinstance(value, _Guarded):
        return value
    value._check(..., writes)
    return np.asarray(value)


def _owner(array: Any) -> Any:
    while array.base is not None:
        array = array.base
    return array


def _loans(owner: Any) -> list[InFlight]:
    if not isinstance(owner, RegisterArray):
        raise TypeError("wgmma takes arrays made by `registers`")
    return vars(owner).setdefault("loans", [])
