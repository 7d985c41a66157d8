"""A short row of floats as one SIMD value in compiled loops. This module imports Numba.

Numba leaves a loop over a few columns scalar, since it cannot rule out that arrays overlap. With
these, a sparse product with eight vectors takes two or three times as long as one with one.

A `Vector` has +, −, × and ÷. With a number it keeps its precision, and with another `Vector` it
takes the greater. Nothing here checks an index.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import extending, types
from numba.core.cgutils import ir
from numba.extending import models, overload, register_model

# Callers leave out the first argument, which a type checker cannot tell.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


class Vector(types.Type):
    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype, self.size = dtype, size
        super().__init__(f"Vector({dtype}, {size})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        number = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(number, kind.size))


def _packed(builder: Any, numbers: list[Any]) -> Any:
    result = ir.Constant(ir.VectorType(numbers[0].type, len(numbers)), None)
    for position, number in enumerate(numbers):
        result = builder.insert_element(result, number, ir.IntType(32)(position))
    return result


def _converted(context: Any, builder: Any, value: Any, kind: Any, wanted: Vector) -> Any:
    """A vector in another precision, or a number repeated."""
    if not isinstance(kind, Vector):
        return _packed(builder, [context.cast(builder, value, kind, wanted.dtype)] * wanted.size)
    convert = builder.fpext if kind.dtype < wanted.dtype else builder.fptrunc
    return value if kind == wanted else convert(value, context.get_value_type(wanted))


def _address(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """For the arguments (array, row, vector)."""
    data = context.make_array(kinds[0])(context, builder, values[0]).data
    row = context.get_value_type(Vector(kinds[0].dtype, kinds[2].size))
    position = context.cast(builder, values[1], kinds[1], types.intp)
    return builder.gep(builder.bitcast(data, row.as_pointer()), [position])


@intrinsic
def vector(typing: Any, numbers: Any) -> Any:
    """From a tuple of floats, whose length is known when the loop is compiled."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _packed(builder, [builder.extract_value(values[0], k) for k in range(len(numbers))])

    return Vector(numbers.dtype, len(numbers))(numbers), emit


@intrinsic
def load(typing: Any, array: Any, row: Any, like: Any) -> Any:
    """array[row], for a C-ordered array whose rows are as long as `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature.args, values), align=1)

    return (Vector(array.dtype, like.size)(array, row, like), emit) if array.layout == "C" else None


@intrinsic
def store(typing: Any, array: Any, row: Any, value: Any) -> Any:
    """array[row] = value, likewise."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = _converted(context, builder, values[2], value, Vector(array.dtype, value.size))
        builder.store(stored, _address(context, builder, signature.args, values), align=1)

    return (types.void(array, row, value), emit) if array.layout == "C" else None


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        vectors = (kind for kind in (left, right) if isinstance(kind, Vector))
        result = max(vectors, key=lambda kind: kind.dtype)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            operands = [_converted(context, builder, *pair, result) for pair in pairs]
            return getattr(builder, instruction)(*operands, flags=["contract"])

        return result(left, right), emit

    @overload(operation)
    def of_vectors(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)
        return None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
