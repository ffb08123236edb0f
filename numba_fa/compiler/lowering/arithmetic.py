"""`language.arithmetic` on a GPU."""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ...language import arithmetic
from .calls import compiles_to, emits

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


def call_named(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call a function of LLVM or libdevice by its name. `result` is the LLVM type it returns."""
    kind = ir.FunctionType(result, [x.type for x in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _call_by_precision(builder: Any, single: str, double: str, *operands: Any) -> Any:
    real = operands[0].type
    return call_named(builder, single if real == _F32 else double, real, *operands)


def _like_first(*kinds: Any) -> Any:
    """Return the signature in which the result and all operands have the first one's type."""
    return kinds[0](*[kinds[0]] * len(kinds))


@compiles_to(arithmetic.unroll)
@intrinsic
def _unroll(typing_context: Any, steps: Any) -> Any:
    return _loop_with_hint(steps, "llvm.loop.unroll.full")


@compiles_to(arithmetic.no_unroll)
@intrinsic
def _no_unroll(typing_context: Any, steps: Any) -> Any:
    return _loop_with_hint(steps, "llvm.loop.unroll.disable")


def _loop_with_hint(steps: Any, name: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        module = builder.module
        hint = module.add_metadata([ir.MetaDataString(module, name)])
        loop_id = ir.MDValue(module, [hint], name=str(len(module.metadata)))
        loop_id.operands = (loop_id, hint)  # LLVM wants a loop id to refer to itself

        # The hint goes on the loop's back edge, which has not been emitted yet, so watch the
        # jumps that follow. The first to a block that already exists enters the loop header;
        # any later one to the same block is a back edge.
        existing, emit, header = set(builder.function.blocks), builder.branch, None

        def branch(target: Any) -> Any:
            nonlocal header
            jump = emit(target)
            if target is header:
                jump.set_metadata("llvm.loop", loop_id)
            elif header is None and target in existing:
                header = target
            return jump

        builder.branch = branch
        return args[0]

    return steps(steps), generate


@emits(arithmetic.int32, types.int32(types.int32))
def _int32(builder: Any, value: Any) -> Any:
    return value


@emits(arithmetic.divide, types.UniTuple(types.int32, 2)(types.int32, types.int32))
def _divide(builder: Any, a: Any, b: Any) -> Any:
    return cgutils.pack_array(builder, [builder.udiv(a, b), builder.urem(a, b)])


@emits(arithmetic.lowest_bit, types.int32(types.int32))
def _lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@emits(arithmetic.fma, _like_first)
def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call_by_precision(builder, "llvm.fma.f32", "llvm.fma.f64", a, b, c)


@emits(arithmetic.multiply, _like_first)
def _multiply(builder: Any, a: Any, b: Any) -> Any:
    return _call_by_precision(builder, "__nv_fmul_rn", "__nv_dmul_rn", a, b)


@emits(arithmetic.pinned, _like_first)
def _pinned(builder: Any, x: Any) -> Any:
    kind = ir.FunctionType(x.type, [x.type])
    return builder.asm(kind, "", "=f,0" if x.type == _F32 else "=d,0", [x], side_effect=True)


@emits(arithmetic.exp2, _like_first)
def _exp2(builder: Any, x: Any) -> Any:
    return _call_by_precision(builder, "llvm.nvvm.ex2.approx.ftz.f", "__nv_exp2", x)


@emits(arithmetic.log2, _like_first)
def _log2(builder: Any, x: Any) -> Any:
    return _call_by_precision(builder, "__nv_log2f", "__nv_log2", x)


@emits(arithmetic.tanh, _like_first)
def _tanh(builder: Any, x: Any) -> Any:
    return _call_by_precision(builder, "__nv_tanhf", "__nv_tanh", x)


@emits(arithmetic.reciprocal, _like_first)
def _reciprocal(builder: Any, x: Any) -> Any:
    if x.type == _F32:
        return call_named(builder, "llvm.nvvm.div.approx.ftz.f", _F32, _F32(1), x)
    return builder.fdiv(x.type(1), x)


@emits(arithmetic.as_bits, types.uint32(types.float32))
def _as_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, _I32)


@emits(arithmetic.as_float, types.float32(types.uint32))
def _as_float(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _F32)


@emits(arithmetic.from_float16, types.float32(types.uint16))
def from_float16(builder: Any, bits: Any) -> Any:
    return call_named(builder, "__nv_half2float", _F32, bits)


@emits(arithmetic.to_float16, types.uint16(types.float32))
def to_float16(builder: Any, x: Any) -> Any:
    return call_named(builder, "__nv_float2half_rn", _I16, x)


@emits(arithmetic.from_bfloat16, types.float32(types.uint16))
def from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)


@emits(arithmetic.to_bfloat16, types.uint16(types.float32))
def to_bfloat16(builder: Any, x: Any) -> Any:
    # Round to nearest even by hand: GPUs before Ampere have no instruction for it.
    bits = builder.bitcast(x, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.select(is_nan, _I16(0x7FFF), builder.trunc(rounded, _I16))
