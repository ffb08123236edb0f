"""`language.memory` on a GPU."""

import math
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ...language import memory, tensor_maps
from .calls import compiles_to, emits
from .tensor_maps import TENSOR_MAP

_I32 = ir.IntType(32)


@compiles_to(memory.registers)
@intrinsic
def _registers(typing_context: Any, shape: Any, value: Any) -> Any:
    if not all(isinstance(size, types.IntegerLiteral) for size in shape):
        return None
    array = types.Array(types.unliteral(value), len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        allocate = array(shape, types.NumberClass(array.dtype))
        result = context.get_function(cuda.local.array, allocate)(builder, (args[0], None))
        data = context.make_array(array)(context, builder, result).data
        for i in range(math.prod(size.literal_value for size in shape)):
            builder.store(args[1], cgutils.gep_inbounds(builder, data, i))
        return result

    return array(shape, value), generate


@compiles_to(memory.ptr)
@intrinsic
def _ptr(typing_context: Any, base: Any, *index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
        indices = [context.cast(builder, value, kind, types.intp) for value, kind in given]
        if isinstance(base, types.CPointer):
            return builder.gep(args[0], indices, inbounds=True)
        indices += [context.get_constant(types.intp, 0)] * (base.ndim - len(indices))
        fields = context.make_array(base)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, base, fields, indices, wraparound=False)

    return types.CPointer(base.dtype)(base, types.StarArgTuple.from_types(index)), generate


@compiles_to(memory.reinterpret)
@intrinsic
def _reinterpret(typing_context: Any, pointer: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(pointer, dtype), generate


@compiles_to(memory.load_vector)
@intrinsic
def _load_vector(typing_context: Any, source: Any, count: Any) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        return None
    size = count.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, alignment = _as_vector(context, builder, args[0], source.dtype, size)
        vector = builder.load(place, align=alignment)
        values = [builder.extract_element(vector, _I32(i)) for i in range(size)]
        return cgutils.pack_array(builder, values)

    return types.UniTuple(source.dtype, size)(source, count), generate


@compiles_to(memory.store_vector)
@intrinsic
def _store_vector(typing_context: Any, target: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, alignment = _as_vector(context, builder, args[0], target.dtype, len(values))
        vector = place.type.pointee(ir.Undefined)
        for i, value in enumerate(cgutils.unpack_tuple(builder, args[1])):
            value = context.cast(builder, value, values[i], target.dtype)
            vector = builder.insert_element(vector, value, _I32(i))
        builder.store(vector, place, align=alignment)

    return types.void(target, values), generate


def _as_vector(context: Any, builder: Any, pointer: Any, dtype: Any, count: int) -> tuple[Any, int]:
    """Return a pointer to a vector, and its alignment."""
    vector = ir.VectorType(context.get_value_type(dtype), count)
    return builder.bitcast(pointer, vector.as_pointer()), min(count * dtype.bitwidth // 8, 16)


@emits(tensor_maps.address_of, types.uint64(TENSOR_MAP))
def _address_of(builder: Any, tensor_map: Any) -> Any:
    return builder.ptrtoint(builder.extract_value(tensor_map, 0), ir.IntType(64))
