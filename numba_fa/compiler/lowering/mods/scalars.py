"""The operators and functions of numbers, with Python's meaning and no float wider than `real`."""

import builtins
import math
import operator
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from ....mods.intrinsics import as_bfloat16, as_float16, as_float32, detached, select, with_slope
from ..arithmetic import call_named, from_bfloat16, from_float16, to_bfloat16, to_float16
from .operations import Plan, Refusal, Rule, common, describe, ptx

_I64 = ir.IntType(64)


def _libdevice(builder: Any, name: str, *args: Any) -> Any:
    suffix = "f" if args[0].type == ir.FloatType() else ""
    return call_named(builder, f"__nv_{name}{suffix}", args[0].type, *args)


def _is_float(value: Any) -> bool:
    return not isinstance(value.type, ir.IntType)


def _integers(real: Any, *kinds: Any, least: Any = types.int32) -> Any:
    kind = common(real, *kinds, least=least)
    if kind == real:
        raise Refusal("this needs integers, not a float")
    return kind


def _arithmetic(instruction: str, least: Any, real: Any, a: Any, b: Any) -> Plan:
    kind = common(real, a, b, least=least)
    name = "f" + instruction if kind == real else instruction
    return Plan(kind, [kind] * 2, lambda _, builder, x, y: getattr(builder, name)(x, y))


def _add(real: Any, a: Any, b: Any) -> Plan:
    """Add numbers, or join tuples, which is how Numba builds one of over 30 items."""
    if not (isinstance(a, types.BaseTuple) and isinstance(b, types.BaseTuple)):
        return _arithmetic("add", types.int32, real, a, b)
    joined = types.BaseTuple.from_types([*a, *b])

    def generate(context: Any, builder: Any, *parts: Any) -> Any:
        items = [x for part in parts for x in cgutils.unpack_tuple(builder, part)]
        return context.make_tuple(builder, joined, items)

    return Plan(joined, [a, b], generate)


def _true_divide(real: Any, a: Any, b: Any) -> Plan:
    """Divide without the branch in a GPU's own division, which keeps scores from overlapping.

    If all scores share the divisor, the work that depends only on it is done once.
    """
    plan = _arithmetic("div", real, real, a, b)

    def generate(context: Any, builder: Any, x: Any, y: Any) -> Any:
        size, scale = _libdevice(builder, "fabs", y), y.type(1)
        # The divisor and its reciprocal must both be normal numbers.
        for sign, limit, factor in ("<", 2.0**-100, 2.0**32), (">", 2.0**100, 2.0**-32):
            scale = builder.select(
                _compare(builder, sign, size, y.type(limit)), y.type(factor), scale
            )
        x, y = builder.fmul(x, scale), builder.fmul(y, scale)
        return _quotient(builder, x, y, ptx(builder, "rcp.approx.ftz.f32", y))

    return plan._replace(generate=generate) if real == types.float32 else plan


def divide_by(divisor: float, real: Any, a: Any) -> Plan:
    """Divide by a constant, whose reciprocal is computed at compile time."""
    common(real, a)

    def generate(context: Any, builder: Any, x: Any) -> Any:
        return _quotient(builder, x, x.type(divisor), x.type(1 / divisor))

    return Plan(real, [real], generate)


def _quotient(builder: Any, x: Any, y: Any, inverse: Any) -> Any:
    rough = builder.fmul(x, inverse)
    # One step of Newton's method, so that 6 / 3 is exactly 2. It would make NaN of an infinity.
    error = _libdevice(builder, "fma", rough, builder.fsub(y.type(-0.0), y), x)
    is_finite = _compare(builder, "<", _libdevice(builder, "fabs", error), x.type(math.inf))
    return builder.select(is_finite, _libdevice(builder, "fma", error, inverse, rough), rough)


def _floor_divide(function: Any, real: Any, a: Any, b: Any) -> Plan:
    kind, divisor = common(real, a, b), getattr(b, "literal_value", 0)

    def generate(context: Any, builder: Any, x: Any, y: Any) -> Any:
        if kind == real or divisor <= 0:
            return context.get_function(function, kind(kind, kind))(builder, (x, y))
        quotient, remainder = _divmod_by(builder, x, divisor)
        return remainder if function is operator.mod else quotient

    def fails(builder: Any, x: Any, y: Any) -> Any:
        return _compare(builder, "==", y, y.type(0))

    return Plan(kind, [kind] * 2, generate, None if kind == real else fails)


def _divmod_by(builder: Any, x: Any, divisor: int) -> tuple[Any, Any]:
    """Divide an integer by a positive constant. Numba's signed division takes twice the work."""
    if divisor.bit_count() == 1:
        shift = x.type(divisor.bit_length() - 1)
        return builder.ashr(x, shift), builder.and_(x, x.type(divisor - 1))
    # For a negative x, x // d is ~(~x // d). So one unsigned division serves both signs.
    sign, y = builder.ashr(x, x.type(x.type.width - 1)), x.type(divisor)
    quotient = builder.xor(builder.udiv(builder.xor(x, sign), y), sign)
    return quotient, builder.sub(x, builder.mul(quotient, y))


def _bitwise(instruction: str, real: Any, a: Any, b: Any) -> Plan:
    kind = _integers(real, a, b, least=types.boolean)
    return Plan(kind, [kind] * 2, lambda _, builder, x, y: getattr(builder, instruction)(x, y))


def _shift(is_left: bool, real: Any, a: Any, b: Any) -> Plan:
    kind = _integers(real, a, b, least=types.int64 if is_left else types.int32)

    def generate(_: Any, builder: Any, x: Any, count: Any) -> Any:
        most = x.type(kind.bitwidth - 1)  # LLVM leaves longer shifts undefined
        fits = builder.icmp_unsigned("<=", count, most)
        if is_left:
            return builder.select(fits, builder.shl(x, count), x.type(0))
        return builder.ashr(x, builder.select(fits, count, most))

    return Plan(kind, [kind] * 2, generate)


def _invert(real: Any, a: Any) -> Plan:
    if isinstance(a, types.Boolean):
        raise Refusal("in Python, ~ makes -1 or -2 of a bool; use `not`")
    kind = _integers(real, a)
    return Plan(kind, [kind], lambda _, builder, x: builder.not_(x))


def _compare(builder: Any, sign: str, a: Any, b: Any) -> Any:
    if not _is_float(a):
        return builder.icmp_signed(sign, a, b)
    return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, a, b)


def _comparison(sign: str, real: Any, a: Any, b: Any) -> Plan:
    kind = common(real, a, b)
    return Plan(types.boolean, [kind] * 2, lambda _, builder, x, y: _compare(builder, sign, x, y))


def _with_zero(sign: str, real: Any, a: Any) -> Plan:
    kind = common(real, a, least=types.boolean)
    return Plan(types.boolean, [kind], lambda _, builder, x: _compare(builder, sign, x, x.type(0)))


def _extreme(sign: str, real: Any, first: Any, *others: Any) -> Plan:
    in_tuple = isinstance(first, types.BaseTuple) and not others
    kinds = list(first) if in_tuple else [first, *others]
    kind = common(real, *kinds, least=types.boolean)

    def generate(context: Any, builder: Any, *values: Any) -> Any:
        def choose(a: Any, b: Any) -> Any:
            if kind == real:
                return builder.select(_compare(builder, sign, b, a), b, a)
            if kind == types.boolean:
                return builder.and_(a, b) if sign == "<" else builder.or_(a, b)
            return ptx(builder, f"{'min' if sign == '<' else 'max'}.s{kind.bitwidth}", a, b)

        return reduce(choose, cgutils.unpack_tuple(builder, values[0]) if in_tuple else values)

    operands = [types.UniTuple(kind, len(kinds))] if in_tuple else [kind] * len(kinds)
    return Plan(kind, operands, generate)


def _negative(real: Any, a: Any) -> Plan:
    def generate(_: Any, builder: Any, x: Any) -> Any:
        return builder.fsub(x.type(-0.0), x) if _is_float(x) else builder.neg(x)

    return Plan(common(real, a), [common(real, a)], generate)


def _absolute(real: Any, a: Any) -> Plan:
    def generate(_: Any, builder: Any, x: Any) -> Any:
        if _is_float(x):
            return _libdevice(builder, "fabs", x)
        return builder.select(_compare(builder, "<", x, x.type(0)), builder.neg(x), x)

    return Plan(common(real, a), [common(real, a)], generate)


def _power(real: Any, a: Any, b: Any) -> Plan:
    """Raise to a power. Only a constant exponent can give an int, as a negative one does not."""
    exponent = b.literal_value if isinstance(b, types.IntegerLiteral) else None
    is_whole = common(real, a, b) != real
    if exponent is not None and abs(exponent) <= 64:
        kind = types.int64 if is_whole and exponent >= 0 else real

        def multiply(_: Any, builder: Any, x: Any, __: Any) -> Any:
            times = builder.fmul if kind == real else builder.mul
            product = reduce(times, [x] * abs(exponent), x.type(1))
            return product if exponent >= 0 else builder.fdiv(x.type(1), product)

        return Plan(kind, [kind, b], multiply)

    def generate(_: Any, builder: Any, x: Any, y: Any) -> Any:
        power = _libdevice(builder, "pow", x, y)
        if not is_whole:
            return power
        is_fraction = _compare(builder, "<", y, y.type(0))
        return builder.select(is_fraction, power, _libdevice(builder, "rint", power))

    return Plan(real, [real] * 2, generate)


def _real_function(name: str, count: int, real: Any, *kinds: Any) -> Plan:
    if len(kinds) != count:
        raise Refusal(f"on a GPU, {name} takes {count} argument{'s' * (count > 1)}")
    common(real, *kinds)
    return Plan(real, [real] * count, lambda _, builder, *args: _libdevice(builder, name, *args))


def _to_integer(rounding: str, real: Any, a: Any) -> Plan:
    if common(real, a) != real:
        return _convert(None, real, a)
    name = f"__nv_{'float' if real == types.float32 else 'double'}2ll_{rounding}"
    return Plan(types.int64, [real], lambda _, builder, x: call_named(builder, name, _I64, x))


def _convert(target: Any, real: Any, a: Any) -> Plan:
    kind = common(real, a)
    if target is not None:
        kind = real if target is float else target
    return Plan(kind, [kind], lambda _, builder, x: x)


def _round_through(steps: tuple[Any, ...], real: Any, a: Any) -> Plan:
    def generate(_: Any, builder: Any, x: Any) -> Any:
        narrow = builder.fptrunc(x, ir.FloatType())
        return builder.fpext(reduce(lambda y, step: step(builder, y), steps, narrow), x.type)

    return Plan(real, [real], generate)


def _identity(real: Any, a: Any, b: Any, *, same: bool) -> Plan:
    """Compile `is` for a value that is not known at compile time, and so is not None."""
    if isinstance(a, types.Optional) or isinstance(b, types.Optional) or types.none not in (a, b):
        raise Refusal(f"on a GPU, `is` cannot compare {describe(a)} with {describe(b)}")
    return Plan(types.boolean, [a, b], lambda *_: ir.IntType(1)((a == b) == same))


def _select(real: Any, condition: Any, a: Any, b: Any) -> Plan:
    kind = common(real, a, b, least=types.boolean)
    return Plan(kind, [types.boolean, kind, kind], lambda _, builder, *x: builder.select(*x))


def _first(real: Any, a: Any, *others: Any) -> Plan:
    return Plan(a, [a, *others], lambda _, builder, x, *__: x)


def _named(names: str) -> list[Any]:
    modules = builtins, operator, math, np
    return [
        vars(module)[name] for name in names.split() for module in modules if name in vars(module)
    ]


_UNARY = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc lgamma fabs"
)
_BY_NAME: dict[str, Rule] = {
    **{name: partial(_real_function, name, 1) for name in _UNARY.split()},
    **{name: partial(_real_function, name, 2) for name in ("atan2", "hypot", "copysign", "fmod")},
    "gamma": partial(_real_function, "tgamma", 1),
    "pow power": _power,
    "add": _add,
    "sub subtract": partial(_arithmetic, "sub", types.int32),
    "mul multiply": partial(_arithmetic, "mul", types.int64),
    "truediv divide": _true_divide,
    "floordiv floor_divide": partial(_floor_divide, operator.floordiv),
    "mod": partial(_floor_divide, operator.mod),
    "and_ bitwise_and": partial(_bitwise, "and_"),
    "or_ bitwise_or": partial(_bitwise, "or_"),
    "xor bitwise_xor": partial(_bitwise, "xor"),
    "lshift left_shift": partial(_shift, True),
    "rshift right_shift": partial(_shift, False),
    "invert": _invert,
    "lt less": partial(_comparison, "<"),
    "le less_equal": partial(_comparison, "<="),
    "gt greater": partial(_comparison, ">"),
    "ge greater_equal": partial(_comparison, ">="),
    "eq equal": partial(_comparison, "=="),
    "ne not_equal": partial(_comparison, "!="),
    "is_": partial(_identity, same=True),
    "is_not": partial(_identity, same=False),
    "bool truth": partial(_with_zero, "!="),
    "not_ logical_not": partial(_with_zero, "=="),
    "min": partial(_extreme, "<"),
    "max": partial(_extreme, ">"),
    "neg negative": _negative,
    "pos positive": partial(_convert, None),
    "abs": _absolute,
    "float float32 float64": partial(_convert, float),
    "int32": partial(_convert, types.int32),
    "int64": partial(_convert, types.int64),
}
RULES: dict[Any, Rule] = {
    **{function: rule for names, rule in _BY_NAME.items() for function in _named(names)},
    **{getattr(np, x): partial(_real_function, x, 1) for x in ("floor", "ceil", "trunc", "rint")},
    select: _select,
    as_float32: partial(_round_through, ()),
    as_float16: partial(_round_through, (to_float16, from_float16)),
    as_bfloat16: partial(_round_through, (to_bfloat16, from_bfloat16)),
    detached: _first,
    with_slope: _first,
    np.round: partial(_real_function, "rint", 1),
    np.fmin: partial(_real_function, "fmin", 2),
    np.fmax: partial(_real_function, "fmax", 2),
    math.pow: partial(_real_function, "pow", 2),
    math.floor: partial(_to_integer, "rd"),
    math.ceil: partial(_to_integer, "ru"),
    math.trunc: partial(_to_integer, "rz"),
    int: partial(_to_integer, "rz"),
    round: partial(_to_integer, "rn"),
}


def _contains(items: Any, x: Any) -> bool:
    found = False
    for item in items:
        found |= item == x
    return found


def _sum(items: Any, start: Any = 0) -> Any:
    for item in items:
        start += item
    return start


def _count(items: Any, truth: bool) -> int:
    count = 0
    for item in items:
        count += bool(item) == truth
    return count


IN_PYTHON: dict[Any, Any] = {
    sum: _sum,
    any: lambda items: _count(items, True) > 0,
    all: lambda items: _count(items, False) == 0,
    operator.contains: _contains,
    divmod: lambda a, b: (a // b, a % b),
    np.where: lambda condition, a, b: a if condition else b,
    np.minimum: lambda a, b: a if a < b or a != a else b,
    np.maximum: lambda a, b: a if a > b or a != a else b,
    np.clip: lambda x, a_min, a_max: min(max(x, a_min), a_max),
    np.square: lambda x: x * x,
    np.sign: lambda x: (x > 0) - (x < 0) if x == x else x,
    np.logical_and: lambda a, b: bool(a) & bool(b),
    np.logical_or: lambda a, b: bool(a) | bool(b),
    np.logical_xor: lambda a, b: bool(a) ^ bool(b),
    **dict.fromkeys(_named("isnan"), lambda x: x != x),
    **dict.fromkeys(_named("isinf"), lambda x: abs(x) == math.inf),
    **dict.fromkeys(_named("isfinite"), lambda x: abs(x) < math.inf),
    **dict.fromkeys(_named("radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(_named("degrees"), lambda x: x * (180 / math.pi)),
}
"""These functions are written in Python, and compiled like a user's own helpers."""


def log_to_base(x: Any, base: Any) -> Any:
    return math.log(x) / math.log(base)


def root_power(x: Any, half: float) -> Any:
    return math.sqrt(x) if half > 0 else 1 / math.sqrt(x)
