"""Eight float32 lanes as a Numba type.

Numba's own vectoriser gives up on a recurrence fed through strides. These intrinsics emit LLVM's portable
vector operations instead, which become AVX2, AVX-512 or NEON on the machine at hand. Nothing is marked
fast-math, so the arithmetic is exactly what the kernels spell out.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 8
# A long chain of dependent operations leaves the processor waiting, so those work on four vectors at once.
WIDE = 4
FLOAT32, BFLOAT16, FLOAT16 = range(3)
_I32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"fedaim_f32x{lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.lanes))


vector, wide_vector = _VectorType(LANES), _VectorType(WIDE * LANES)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    floats = arguments[0].type
    kind, full_name = ir.FunctionType(floats, [floats] * len(arguments)), f"llvm.{name}.v{floats.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), arguments)


def _lanewise(emit: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """An intrinsic's signature and code. A number or a narrower vector is repeated to fit the widest."""
    result = wide_vector if wide_vector in arguments else vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fitted = []
        for value, kind in zip(values, signature.args, strict=True):
            if not isinstance(kind, _VectorType):
                number = context.cast(builder, value, kind, types.float32)
                value = builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, _I32(0))
            fitted.append(_shuffle(builder, value, value, [i % value.type.count for i in range(result.lanes)]))
        return emit(builder, *fitted)

    return result(*arguments), generate


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lanewise(lambda builder, x: x, (number,))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, *abc: _call(builder, "fmuladd", *abc), (a, b, c))


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _lanewise(lambda builder, x: _call(builder, "fabs", x), (x,))


@intrinsic
def if_negative(_: Any, x: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, x.type(0.0)), then, otherwise)

    return _lanewise(emit, (x, then, otherwise))


# Adding this rounds to a whole number k and leaves k + 127, a float's exponent field, in the low bits.
ROUNDER = 1.5 * 2**23 + 127


@intrinsic
def power_of_two(_: Any, rounded: Any) -> Any:
    """2 ** k from k + ROUNDER: zero where it underflows, infinity where it overflows."""

    def emit(builder: Any, rounded: Any) -> Any:
        ints = ir.VectorType(_I32, rounded.type.count)
        bits = builder.bitcast(rounded, ints)
        for comparison, bound in (("<", ints(0x4B400000)), (">", ints(0x4B4000FF))):
            bits = builder.select(builder.icmp_signed(comparison, bits, bound), bound, bits)
        return builder.bitcast(builder.shl(bits, ints(23)), rounded.type)

    return _lanewise(emit, (rounded,))


@intrinsic
def times_power_of_two(_: Any, x: Any, rounded: Any) -> Any:
    """x * 2 ** k from k + 1.5 * 2 ** 23, by adding to the exponent field. The result must be a normal float."""

    def emit(builder: Any, x: Any, rounded: Any) -> Any:
        ints = ir.VectorType(_I32, x.type.count)
        return builder.bitcast(
            builder.add(builder.bitcast(x, ints), builder.shl(builder.bitcast(rounded, ints), ints(23))), x.type
        )

    return _lanewise(emit, (x, rounded))


@intrinsic
def all_below(_: Any, x: Any, bound: Any) -> Any:
    """False if any lane is NaN."""
    signature, compare = _lanewise(lambda builder, x, bound: builder.fcmp_ordered("<", x, bound), (x, bound))

    def generate(context: Any, builder: Any, *arguments: Any) -> Any:
        bits = builder.bitcast(compare(context, builder, *arguments), ir.IntType(signature.return_type.lanes))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(x, bound), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """A hint, harmless at any address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(2), _I32(1)])  # for reading, into L2, data

    return types.void(types.int64), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b), (a, b))

    overload(python_operator, strict=False)(
        lambda a, b: (lambda a, b: apply(a, b)) if {vector, wide_vector} & {a, b} else None
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)


@intrinsic
def transpose(_: Any, rows: Any) -> Any:
    """Eight vectors, as an 8 x 8 matrix."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x = cgutils.unpack_tuple(builder, values[0])
        for block in (1, 2, 4):  # swap the off-diagonal blocks of each size
            low = [i if not i & block else LANES + i - block for i in range(LANES)]
            high = [lane + block for lane in low]
            x = [_shuffle(builder, x[i & ~block], x[i | block], high if i & block else low) for i in range(LANES)]
        return context.make_tuple(builder, rows, x)

    return rows(rows), generate


def _widen(builder: Any, stored: Any, kind: int, shaped: Callable[[Any], Any]) -> Any:
    if kind == BFLOAT16:
        bits = builder.shl(builder.zext(stored, shaped(_I32)), shaped(_I32)(16))
        return builder.bitcast(bits, shaped(ir.FloatType()))
    return builder.fpext(stored, shaped(ir.FloatType())) if kind == FLOAT16 else stored


def _narrow(builder: Any, value: Any, kind: int, shaped: Callable[[Any], Any]) -> Any:
    if kind == BFLOAT16:  # to nearest, ties to even; NaN stays NaN
        ints = shaped(_I32)
        bits = builder.bitcast(value, ints)
        bias = builder.add(builder.and_(builder.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
        rounded = builder.lshr(builder.add(bits, bias), ints(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, ints(0x7FC0), rounded), shaped(ir.IntType(16)))
    return builder.fptrunc(value, shaped(ir.HalfType())) if kind == FLOAT16 else value


def _access(value_type: Any, is_store: bool) -> Any:
    """Code that loads or stores at (address, kind, index), converting from or to the kind's type."""

    def shaped(element: Any) -> Any:
        return ir.VectorType(element, value_type.lanes) if isinstance(value_type, _VectorType) else element

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, kind, index = values[:3]
        result = cgutils.alloca_once(builder, shaped(ir.FloatType()))
        for code, element in enumerate((ir.FloatType(), ir.IntType(16), ir.HalfType())):
            with builder.if_then(builder.icmp_signed("==", kind, kind.type(code))):
                size = 4 if code == FLOAT32 else 2
                # Summed as integers: LLVM then reaches all of a loop's rows from one register.
                byte = builder.add(address, builder.mul(index, index.type(size)))
                place = builder.inttoptr(byte, shaped(element).as_pointer())
                if is_store:
                    builder.store(_narrow(builder, values[3], code, shaped), place, align=size)
                else:
                    stored = builder.load(place, align=size, typ=shaped(element))
                    builder.store(_widen(builder, stored, code, shaped), result)
        return None if is_store else builder.load(result)

    place = (types.int64,) * 3
    return types.void(*place, value_type) if is_store else value_type(*place), generate


@intrinsic
def load(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(vector, is_store=False)


@intrinsic
def store(_: Any, address: Any, kind: Any, index: Any, value: Any) -> Any:
    return _access(value, is_store=True)


@intrinsic
def load_wide(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(wide_vector, is_store=False)


@intrinsic
def load_one(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(types.float32, is_store=False)


@intrinsic
def store_one(_: Any, address: Any, kind: Any, index: Any, value: Any) -> Any:
    return _access(types.float32, is_store=True)
