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
FLOAT32, BFLOAT16, FLOAT16 = range(3)
_I32 = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("fedaim_f32x8")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


vector = _VectorType()


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, _INTS(lanes))


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(arguments))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v8f32"), arguments)


def _lanewise(emit: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """An intrinsic's signature and code, where a number stands for eight copies of itself."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = []
        for value, kind in zip(values, signature.args, strict=True):
            if kind != vector:
                number = context.cast(builder, value, kind, types.float32)
                first = builder.insert_element(_FLOATS(ir.Undefined), number, _I32(0))
                value = _shuffle(builder, first, first, [0] * LANES)
            lanes.append(value)
        return emit(builder, *lanes)

    return vector(*arguments), generate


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
        return builder.select(builder.fcmp_ordered("<", x, _FLOATS(0.0)), then, otherwise)

    return _lanewise(emit, (x, then, otherwise))


# Adding this rounds to a whole number k and leaves k + 127, a float's exponent field, in the low bits.
ROUNDER = 1.5 * 2**23 + 127


@intrinsic
def power_of_two(_: Any, rounded: Any) -> Any:
    """2 ** k from k + ROUNDER: zero where it underflows, infinity where it overflows."""

    def emit(builder: Any, rounded: Any) -> Any:
        bits = builder.bitcast(rounded, _INTS)
        for comparison, bound in (("<", _INTS(0x4B400000)), (">", _INTS(0x4B4000FF))):
            bits = builder.select(builder.icmp_signed(comparison, bits, bound), bound, bits)
        return builder.bitcast(builder.shl(bits, _INTS(23)), _FLOATS)

    return _lanewise(emit, (rounded,))


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b), (a, b))

    overload(python_operator, strict=False)(lambda a, b: (lambda a, b: apply(a, b)) if vector in (a, b) else None)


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
        return ir.VectorType(element, LANES) if value_type == vector else element

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, kind, index = values[:3]
        result = cgutils.alloca_once(builder, shaped(ir.FloatType()))
        for code, element in enumerate((ir.FloatType(), ir.IntType(16), ir.HalfType())):
            with builder.if_then(builder.icmp_signed("==", kind, kind.type(code))):
                size = 4 if code == FLOAT32 else 2
                place = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
                place = builder.bitcast(place, shaped(element).as_pointer())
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
    return _access(vector, is_store=True)


@intrinsic
def load_one(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(types.float32, is_store=False)


@intrinsic
def store_one(_: Any, address: Any, kind: Any, index: Any, value: Any) -> Any:
    return _access(types.float32, is_store=True)
