"""Reads captured arrays and tuples. An index out of range fails, and reads the last item."""

from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import models, register_model
from numba.cuda.np.numpy_support import from_dtype

from ....mods.captured_arrays import DTYPES, MOST_AXES
from ..arithmetic import from_bfloat16, from_float16
from .folding import ArraySlot
from .operations import Plan, Refusal, common, describe, is_number, ptx

_GLOBAL_MEMORY = 1  # LLVM's address space for global memory
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _View(types.Type):
    def __init__(self, dtype: str, ndim: int) -> None:
        self.element, self.ndim = DTYPES[dtype], ndim
        super().__init__(f"a {ndim}-d {dtype} array")


@register_model(_View)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, view: _View) -> None:
        members = [
            ("address", types.int64),
            ("shape", types.UniTuple(types.int32, view.ndim)),
            ("strides", types.UniTuple(types.int64, view.ndim)),
            # This is no part of the type, so a function may still choose between any two arrays.
            ("is_unchecked", types.boolean),
        ]
        super().__init__(manager, view, members)


def _pack(builder: Any, data: Any, shape: Any, strides: Any, is_unchecked: Any) -> Any:
    axes = cgutils.pack_array(builder, shape, _I32), cgutils.pack_array(builder, strides, _I64)
    return cgutils.make_anonymous_struct(builder, [data, *axes, is_unchecked])


def view_of(slot: ArraySlot, real: Any, state: Any) -> Plan:
    """Read one of the kernel's `CapturedArray` arguments."""

    def generate(context: Any, builder: Any, values: Any) -> Any:
        data, *axes = cgutils.unpack_tuple(
            builder, builder.extract_value(values, [0, 0, slot.number]), 1 + 2 * MOST_AXES
        )
        shape, strides = axes[: slot.ndim], axes[MOST_AXES:][: slot.ndim]
        is_unchecked = ir.IntType(1)(slot.is_unchecked)
        return _pack(builder, builder.ptrtoint(data, _I64), shape, strides, is_unchecked)

    return Plan(_View(slot.element, slot.ndim), [state], generate)


def float_of(number: int, real: Any, state: Any) -> Plan:
    """Read one of the kernel's `CapturedFloat` arguments."""
    return Plan(real, [state], lambda _, builder, x: builder.extract_value(x, [0, 1, number, 0]))


def attribute(name: str, real: Any, owner: Any) -> Plan:
    if not isinstance(owner, _View) or name not in ("shape", "ndim"):
        raise Refusal(f"on a GPU, {describe(owner)} has no .{name}")
    if name == "ndim":
        return Plan(types.int32, [owner], lambda *_: _I32(owner.ndim))
    shape = types.UniTuple(types.int32, owner.ndim)
    return Plan(shape, [owner], lambda _, builder, view: builder.extract_value(view, 1))


def length(real: Any, owner: Any) -> Plan:
    if isinstance(owner, types.BaseTuple):
        return Plan(types.int32, [owner], lambda *_: _I32(len(owner)))
    if not isinstance(owner, _View) or not owner.ndim:
        raise Refusal(f"{describe(owner)} has no len()")
    return Plan(types.int32, [owner], lambda _, builder, view: builder.extract_value(view, [1, 0]))


def item(real: Any, owner: Any, index: Any) -> Plan:
    if isinstance(owner, _View):
        return _array_item(real, owner, index)
    if isinstance(owner, types.BaseTuple) and len(owner):
        return _tuple_item(real, owner, index)
    raise Refusal(f"{describe(owner)} cannot be indexed")


def iterable(real: Any, items: Any) -> Plan:
    """Convert a tuple's items to one type, since Numba cannot loop over it otherwise."""
    if isinstance(items, types.BaseTuple):
        items = types.UniTuple(_alike(real, list(items)), len(items))
    elif not isinstance(items, types.IterableType):
        raise Refusal(f"a loop cannot go over {describe(items)}")
    return Plan(items, [items], lambda _, builder, value: value)


def _index_type(real: Any, index: Any) -> Any:
    if not isinstance(index, types.Integer):
        raise Refusal(f"an index must be an integer, not {describe(index)}")
    return common(real, index)


def _from_start(builder: Any, index: Any, size: Any) -> Any:
    """Apply Python's rule for negative indices, in unsigned 32-bit arithmetic."""
    index = builder.trunc(index, _I32)
    return ptx(builder, "min.u32", index, builder.add(index, size))


def _is_outside(builder: Any, index: Any, size: Any) -> Any:
    is_wide = builder.icmp_signed("!=", builder.sext(builder.trunc(index, _I32), index.type), index)
    return builder.or_(
        is_wide, builder.icmp_unsigned(">=", _from_start(builder, index, size), size)
    )


def _array_item(real: Any, view: _View, index: Any, loads: bool = True) -> Plan:
    """Index an array. Unless it `loads`, the code yields the element's address."""
    is_tuple = isinstance(index, types.BaseTuple)
    kinds = [_index_type(real, kind) for kind in (index if is_tuple else [index])]
    used = len(kinds)
    if used > view.ndim:
        raise Refusal(f"{used} indices are too many for {view}")
    result = _View(view.element.name, view.ndim - used)
    if used == view.ndim:
        result = _read_as(view.element, real)
    address_type = ir.IntType(8 * view.element.itemsize).as_pointer(_GLOBAL_MEMORY)

    def unpack(builder: Any, array: Any, given: Any) -> Any:
        indices = cgutils.unpack_tuple(builder, given, used) if is_tuple else [given]
        return indices, *(
            cgutils.unpack_tuple(builder, builder.extract_value(array, i)) for i in (1, 2)
        )

    def fails(builder: Any, array: Any, given: Any) -> Any:
        indices, shape, _ = unpack(builder, array, given)
        outside = map(partial(_is_outside, builder), indices, shape)
        is_checked = builder.not_(builder.extract_value(array, 3))
        return builder.and_(is_checked, reduce(builder.or_, outside, cgutils.false_bit))

    def generate(context: Any, builder: Any, array: Any, given: Any) -> Any:
        data, is_unchecked = (builder.extract_value(array, i) for i in (0, 3))
        indices, shape, strides = unpack(builder, array, given)
        for each, size, stride in zip(indices, shape, strides, strict=False):
            last = builder.sub(size, _I32(1))  # an empty array's strides are all 0
            clamped = ptx(builder, "min.u32", _from_start(builder, each, size), last)
            steps = builder.select(is_unchecked, builder.trunc(each, _I32), clamped)
            row, data = data, ptx(builder, "mad.lo.s64", stride, builder.zext(steps, _I64), data)
        if used < view.ndim:
            return _pack(builder, data, shape[used:], strides[used:], is_unchecked)
        pointer = builder.inttoptr(data, address_type)
        if used:  # along a contiguous row, LLVM can move an index's constant into the instruction
            start, steps = builder.inttoptr(row, address_type), builder.trunc(indices[-1], _I32)
            pointer = builder.select(is_unchecked, builder.gep(start, [steps], True), pointer)
        if not loads:
            return builder.ptrtoint(pointer, _I64)
        return _load(builder, pointer, view.element, context.get_value_type(result))

    return Plan(result, [view, types.Tuple(kinds) if is_tuple else kinds[0]], generate, fails)


def add_at(real: Any, view: _View, index: Any, value: Any) -> Plan:
    element, total = _array_item(real, view, index, loads=False), from_dtype(view.element)

    def generate(context: Any, builder: Any, array: Any, given: Any, term: Any) -> Any:
        address = element.generate(context, builder, array, given)
        text, register = f"red.global.add.f{total.bitwidth} [$0], $1;", "fd"[total.bitwidth > 32]
        signature = ir.FunctionType(ir.VoidType(), [_I64, term.type])
        builder.asm(signature, text, f"l,{register}", [address, term], side_effect=True)
        return context.get_dummy_value()

    return Plan(types.none, [*element.operands, total], generate)


def _read_as(element: np.dtype[Any], real: Any) -> Any:
    if element.kind in "iu":
        return types.int32 if element.itemsize < 4 else types.int64  # so that no sum wraps around
    return types.boolean if element.kind == "b" else real


def _load(builder: Any, pointer: Any, element: np.dtype[Any], result: Any) -> Any:
    stored = ir.IntType(8 * element.itemsize)
    bits = builder.load(pointer, align=element.itemsize)
    # Lets the compiler merge equal loads, whatever the kernel stores between them.
    bits.set_metadata("invariant.load", builder.module.add_metadata([]))
    if element.kind == "b":
        return builder.icmp_unsigned("!=", bits, stored(0))
    if element.kind in "iu":
        return (builder.sext if element.kind == "i" else builder.zext)(bits, result)
    if element.name == "float16":
        return builder.fpext(from_float16(builder, bits), result)
    if element.name == "float64":
        return builder.fptrunc(builder.bitcast(bits, ir.DoubleType()), result)
    if element.name == "bfloat16":
        return builder.fpext(from_bfloat16(builder, bits), result)
    return builder.fpext(builder.bitcast(bits, ir.FloatType()), result)


def _tuple_item(real: Any, items: Any, index: Any) -> Plan:
    count, index_type = len(items), _index_type(real, index)
    if isinstance(index, types.IntegerLiteral):
        if not -count <= index.literal_value < count:
            raise Refusal(f"index {index.literal_value} is out of range for a tuple of {count}")
        place = index.literal_value % count
        return Plan(items[place], [items, index], lambda _, b, x, i: b.extract_value(x, place))

    def generate(context: Any, builder: Any, values: Any, given: Any) -> Any:
        # With no `min`: CUDA 13.0's ptxas gets a comparison of a minimum with its bound wrong.
        number = given.type
        is_negative = builder.icmp_signed("<", given, number(0))
        chosen = builder.select(is_negative, builder.add(given, number(count)), given)
        result, *others = cgutils.unpack_tuple(builder, values, count)
        for i, value in enumerate(others, 1):  # indexing would need local memory
            result = builder.select(builder.icmp_signed(">=", chosen, number(i)), value, result)
        return result

    def fails(builder: Any, values: Any, given: Any) -> Any:
        number = given.type
        return builder.icmp_unsigned(">=", builder.add(given, number(count)), number(2 * count))

    kind = _alike(real, list(items))
    return Plan(kind, [types.UniTuple(kind, count), index_type], generate, fails)


def _alike(real: Any, kinds: list[Any]) -> Any:
    if all(map(is_number, kinds)):
        return common(real, *kinds, least=types.boolean)
    if all(isinstance(x, types.BaseTuple) and len(x) == len(kinds[0]) for x in kinds):
        return types.BaseTuple.from_types([_alike(real, list(x)) for x in zip(*kinds, strict=True)])
    if len(set(kinds)) > 1:
        raise Refusal("the items of this tuple differ in kind, so index it with constants")
    return kinds[0]
