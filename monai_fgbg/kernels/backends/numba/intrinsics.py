"""What Numba's compiler would not emit by itself. None of these checks its bounds."""

from __future__ import annotations

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_intrinsic: Any = intrinsic
_LANES = 16


@_intrinsic(prefer_literal=True)
def mix_faces(_: Any, source: Any, place: Any, steps: Any, dense: Any, share: Any, target: Any, at: Any) -> Any:
    """Write four values from `at` on: the front of the cell at `place`, a `share` of the way to its back.

    If the cell is `dense`, its last step is 1, and two corners come with one load.
    """

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        voxels, results = (context.make_array(signature.args[n])(context, builder, given[n]).data for n in (0, 5))
        sx, sy, sz = cgutils.unpack_tuple(builder, given[2])
        index, floats = ir.IntType(32), ir.VectorType(given[4].type, 4)
        pairs = ir.VectorType(voxels.type.pointee, 2)

        def pair(*moves: Any) -> Any:
            first = builder.gep(voxels, [reduce(builder.add, moves, given[1])])
            if dense.literal_value:
                return builder.load(builder.bitcast(first, pairs.as_pointer()), align=1)
            low = builder.insert_element(pairs(None), builder.load(first), index(0))
            return builder.insert_element(low, builder.load(builder.gep(first, [sz])), index(1))

        def face(*moves: Any) -> Any:
            corners = builder.shuffle_vector(pair(*moves), pair(*moves, sy), ir.VectorType(index, 4)([0, 1, 2, 3]))
            if not isinstance(source.dtype, types.Float):
                return (builder.sitofp if getattr(source.dtype, "signed", False) else builder.uitofp)(corners, floats)
            return (builder.fpext if source.dtype < share else builder.fptrunc)(corners, floats)

        front, back = face(), face(sx)
        moved = builder.fmul(builder.fsub(back, front), _repeated(builder, given[4], 4), flags=["contract"])
        mixed = builder.fadd(front, moved, flags=["contract"])
        builder.store(mixed, builder.bitcast(builder.gep(results, [given[6]]), floats.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(source, types.int64, types.UniTuple(types.int64, 3), dense, share, target, types.int64), generate


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), lanes)(None))


@_intrinsic
def prefetch(_: Any, source: Any, place: Any) -> Any:
    """A hint, which reads nothing and so may point anywhere."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        pointer, word = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind),
            [pointer, word(0), word(2), word(1)],
        )
        return context.get_dummy_value()

    return types.void(source, types.int64), generate


@_intrinsic(prefer_literal=True)
def weighted_block(_: Any, values: Any, step: Any, weights: Any, out: Any, at: Any, width: Any) -> Any:
    """From `at` on, `width` sums of float32 `values` that lie `step` apart. They stay in registers until the end."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        source, factors, target = (context.make_array(signature.args[n])(context, builder, given[n]) for n in (0, 2, 3))
        lanes = min(width.literal_value, _LANES)
        floats, index = ir.VectorType(ir.FloatType(), lanes), ir.IntType(32)

        def vectors(array: Any, place: Any) -> list[Any]:
            first = builder.bitcast(builder.gep(array.data, [place]), floats.as_pointer())
            return [builder.gep(first, [index(number)]) for number in range(width.literal_value // lanes)]

        results = vectors(target, given[4])
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in results]
        with cgutils.for_range(builder, factors.nitems) as tap:
            factor = _repeated(builder, builder.load(builder.gep(factors.data, [tap.index])), lanes)
            for total, term in zip(sums, vectors(source, builder.add(given[4], builder.mul(tap.index, given[1])))):
                product = builder.fmul(builder.load(term, align=4), factor, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for total, result in zip(sums, results):
            builder.store(builder.load(total), result, align=4)
        return context.get_dummy_value()

    return types.void(values, types.int64, weights, out, types.int64, width), generate


@intrinsic
def pointer_like(typing_context: Any, address: Any, like: Any) -> Any:
    """The whole number `address` as a pointer to items of the dtype of the array `like`."""
    pointer = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, like), generate
