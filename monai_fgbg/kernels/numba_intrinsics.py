"""What Numba's compiler would not emit by itself. None of these checks its bounds."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_intrinsic: Any = intrinsic
_LANES = 16


@_intrinsic
def move_pair(_: Any, source: Any, place: Any, target: Any, at: Any) -> Any:
    """Two neighbors of `source` into the float32 `target`, with one load. Numba itself would take two."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pair_at(number: int) -> Any:
            data = context.make_array(signature.args[number])(context, builder, values[number]).data
            return builder.bitcast(
                builder.gep(data, [values[number + 1]]), ir.VectorType(data.type.pointee, 2).as_pointer()
            )

        pair, floats = builder.load(pair_at(0), align=1), ir.VectorType(ir.FloatType(), 2)
        if source.dtype == types.float64:
            pair = builder.fptrunc(pair, floats)
        elif source.dtype != types.float32:
            pair = (builder.sitofp if getattr(source.dtype, "signed", False) else builder.uitofp)(pair, floats)
        builder.store(pair, pair_at(2), align=4)
        return context.get_dummy_value()

    return types.void(source, types.int64, target, types.int64), generate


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
            factor = builder.insert_element(
                floats(None), builder.load(builder.gep(factors.data, [tap.index])), index(0)
            )
            factor = builder.shuffle_vector(factor, factor, ir.VectorType(index, lanes)(None))
            for total, term in zip(sums, vectors(source, builder.add(given[4], builder.mul(tap.index, given[1])))):
                product = builder.fmul(builder.load(term, align=4), factor, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for total, result in zip(sums, results):
            builder.store(builder.load(total), result, align=4)
        return context.get_dummy_value()

    return types.void(values, types.int64, weights, out, types.int64, width), generate
